import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwright_client import InvalidInputError, Tracker
from boxwright_client.counting import Line, Places, TrackCounter, Zone
from tests.clients.scenes import objects

GATE = {"gate": Line([0, -100, 0, 100])}
BAY = {"bay": Zone([0, -100, 200, -100, 200, 100, 0, 100])}


def at(x, y=0, track_id=1, label=0):
    """An object 40 by 80 whose foot is there."""
    return objects([x, y - 40], classes=label, track_ids=np.int64([track_id]))


def nobody():
    return objects([], track_ids=np.int64([]))


def play(counter, frames, start=0):
    """At ten frames a second. A frame may be an x, or an x and a y."""
    frames = [each if hasattr(each, "boxes") else at(*np.atleast_1d(each)) for each in frames]
    return [event for n, each in enumerate(frames) for event in counter.update(each, start + n / 10)]


def kinds(events):
    return [event.kind for event in events]


@pytest.mark.parametrize("degrees", [0, 30, 90, 180, 270])
def test_forward_turns_with_the_line(degrees):
    x, y = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    counter = TrackCounter({"gate": Line([100 * y, -100 * x, -100 * y, 100 * x])})
    path = [(step * x, step * y) for step in (-50, 50, -50)]
    assert kinds(play(counter, path)) == ["forward", "backward"]
    assert counter.summary()["lines"] == {"gate": {"forward": {"c0": 1}, "backward": {"c0": 1}}}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ([-50, *[-6, 6] * 20, 50], ["forward"]),
        ([-50, *[-6, 6] * 20], ["forward"]),
        ([-50, *[-6, 6] * 20, -50], ["forward", "backward"]),
        ([-6, 6] * 20, []),
        ([-50, 0, 0, -50], []),
        ([-50, 0, 0, 50], ["forward"]),
        ([0, 50], []),
        ([-500, 500], ["forward"]),
        ([(-50, 150), (50, 150)], []),
        ([(-50, 0), (50, 0), (50, 150), (-50, 150), (-50, 0), (50, 0)], ["forward"] * 2),
    ],
)
def test_crossings(path, expected):
    assert kinds(play(TrackCounter(GATE), path)) == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(-30, 30), max_size=30))
def test_any_way_across_counts_one_more_forward_than_backward(path):
    counted = kinds(play(TrackCounter(GATE), [-99, *path, 99]))
    assert counted == ["forward", "backward"] * (len(counted) // 2) + ["forward"]


def test_a_visit_is_timed_from_border_to_border_however_it_trembles():
    counter = TrackCounter(zones=BAY)
    events = play(counter, [-50, 3, -3, 3, -3, 50, 100, 203, 197, 203, 300])
    assert [(each.kind, each.time, each.seconds) for each in events] == [
        ("enter", 0.1, None),
        ("exit", 0.7, 0.6),
    ]
    assert counter.summary()["zones"] == {"bay": {"entered": {"c0": 1}, "mean_seconds": 0.6, "inside": {}}}


def test_a_zone_narrower_than_the_object_and_its_notch_and_border():
    thin = TrackCounter(zones={"thin": Zone([0, -100, 10, -100, 10, 100, 0, 100])})
    assert play(thin, [-50, 5, 12, 20, 90])[1][4:6] == (0.2, 0.1)
    notched = TrackCounter(zones={"u": Zone([0, 0, 90, 0, 90, 90, 60, 90, 60, 30, 30, 30, 30, 90, 0, 90])})
    assert play(notched, [(45, 80)]) == [] and kinds(play(notched, [(15, 90)], 1)) == ["enter"]


def test_one_who_is_hidden_stays_and_one_who_vanishes_leaves_when_last_seen():
    counter = TrackCounter(zones=BAY)
    assert kinds(play(counter, [50, *[nobody()] * 29, 50])) == ["enter"]
    assert counter.summary()["zones"]["bay"] == {"entered": {"c0": 1}, "mean_seconds": 3, "inside": {"c0": 1}}
    assert play(counter, [nobody()] * 60, 3.1) == [
        ("exit", "bay", 1, "c0", 3, 3, (30, -80, 70, 0), 0.9, None, 3, None, (1,))
    ]


def test_at_the_end_only_those_out_of_view_have_left():
    counter = TrackCounter(zones=BAY)
    play(counter, [at(20), at(150, track_id=2)])
    assert [(each.kind, each.track_id) for each in counter.finish()] == [("exit", 1)]


def test_a_parked_car_enters_once_though_its_camera_is_away():
    tracker, counter = Tracker(), TrackCounter(zones=BAY)
    for time in [*np.arange(0, 2, 0.1), 14, 14.1]:
        counter.update(tracker.update(objects([50, 0]), time), time)
    assert counter.summary()["zones"]["bay"] == {
        "entered": {"c0": 1},
        "mean_seconds": 14.1,
        "inside": {"c0": 1},
    }


@pytest.mark.parametrize(
    ("labels_at", "count"),
    [
        (lambda x: [0, 1], 1),
        (lambda x: [x > -3], 1),
        (lambda x: [x // 4 % 2], 1),
        (lambda x: [0] if x > -6 else [], 1),  # it crosses before it has an id
        (lambda x: [0, 0], 2),
    ],
)
def test_an_object_counts_once_whatever_it_is_called(labels_at, count):
    tracker, counter = Tracker(), TrackCounter(GATE)
    for x in range(-40, 40, 4):
        labels = labels_at(x)
        counter.update(tracker.update(objects([[x + 1, 0]] * len(labels), 0.4, labels)), x / 100)
    assert sum(counter.summary()["lines"]["gate"]["forward"].values()) == count


def test_two_that_start_in_one_place_and_part_count_apart():
    tracker, counter = Tracker(), TrackCounter(GATE)
    for step in range(40):
        found = objects([[-90 + 4 * step, -40 + step], [-90 + 4 * step, -40 - 2 * step]], classes=[0, 1])
        counter.update(tracker.update(found), step / 30)
    assert counter.summary()["lines"]["gate"]["forward"] == {"c0": 1, "c1": 1}


def test_counts_carry_on_when_shapes_change_and_a_moved_line_crosses_nobody():
    counter = TrackCounter(GATE, BAY)
    play(counter, [-50, 50, 50])
    assert kinds(counter.reshape(Places({"gate": Line([90, -100, 90, 100])}))) == ["exit"]
    assert kinds(play(counter, [50, 50, 150], 1)) == ["forward"]
    assert counter.summary()["lines"]["gate"] == {"forward": {"c0": 2}, "backward": {}}
    assert counter.summary()["tracks"] == counter.summary()["zones"]["bay"]["entered"] == {"c0": 1}


def together(*xs):
    return objects([[x, -40] for x in xs], track_ids=np.arange(1, len(xs) + 1))


def test_one_who_lingers_raises_one_alert_while_still_there():
    counter = TrackCounter(zones={"bay": Zone(BAY["bay"].coordinates, linger_seconds=2)})
    assert kinds(play(counter, [50] * 15 + [nobody()] * 10)) == ["enter"]
    (alert,) = play(counter, [50] * 50, 2.5)
    assert (alert.kind, alert.time, alert.seconds, alert.box) == ("linger", 2.5, 2.5, (30, -80, 70, 0))


def test_a_crowd_raises_one_alert_until_it_is_over():
    counter = TrackCounter(zones={"bay": Zone(BAY["bay"].coordinates, crowd=1)})
    two, one = [together(100, 170)] * 10, [together(100, 260)] * 10
    alerts = [each for each in play(counter, (one + two) * 4 + one * 6 + two) if each.kind == "crowd"]
    assert [(each.time, each.count, each.track_id) for each in alerts] == [(1, 2, 2), (14, 2, 2)]


def test_those_who_have_vanished_are_no_crowd():
    counter = TrackCounter(zones={"bay": Zone(BAY["bay"].coordinates, crowd=1)})
    assert kinds(play(counter, [at(20), at(150, track_id=2)])) == ["enter", "enter"]


def test_an_object_appears_and_leaves_when_it_was_last_seen():
    events = play(TrackCounter(appearances=True), [0, 5, 10, *[nobody()] * 60])
    assert [(each.kind, each.time, each.seconds) for each in events] == [
        ("appear", 0, None),
        ("leave", 0.2, 0.2),
    ]


@pytest.mark.parametrize(("classes", "expected"), [("c0", 2), ("c1", 0), ("c0=0.95", 0), (["c1", "c0"], 2)])
def test_a_place_counts_only_its_own_classes(classes, expected):
    line, zone = (
        Line(GATE["gate"].coordinates, classes=classes),
        Zone(BAY["bay"].coordinates, classes=classes),
    )
    assert len(play(TrackCounter({"gate": line}, {"bay": zone}), [-50, 50])) == expected


@pytest.mark.parametrize("options", [{"crowd": -1}, {"crowd": 1.5}, {"crowd": True}, {"linger_seconds": "9"}])
def test_bad_alerts_are_refused(options):
    with pytest.raises(InvalidInputError, match=next(iter(options))):
        Zone(BAY["bay"].coordinates, **options)


@pytest.mark.parametrize(
    ("kind", "numbers", "cause"),
    [
        (Line, [1, 2, 3], "4 numbers"),
        (Line, [1, 2, 1, 2], "must differ"),
        (Line, [1, 2, "nan", 4], "number 3"),
        (Zone, [0, 0, 9, 9], "3 or more"),
        (Zone, [0, 0, 5, 5, 9, 9], "on one line"),
        (Zone, [0, 0, 9, 0, 0, 9, 9, 9], "in order"),
        (Zone, range(10**9), "1,000 points"),
    ],
)
def test_bad_shapes_are_refused(kind, numbers, cause):
    with pytest.raises(InvalidInputError, match=cause):
        kind(numbers)
