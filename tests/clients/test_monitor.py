import pickle
from dataclasses import replace

import numpy as np
import pytest

from boxwright_client.counting import Line, Monitor, Places, TrackCounter, Zone, boxes
from boxwright_client.tracking import TrackingThresholds
from tests.clients.scenes import objects

PLACES = Places({"gate": Line([500, 0, 500, 1080])}, {"bay": Zone([600, 0, 1200, 0, 1200, 1080, 600, 1080])})
THRESHOLDS = TrackingThresholds(0.25, None, ["c0", "c1"])
PARKED = objects([900, 500])


def monitor_of(*names, places=PLACES, **options):
    monitor = Monitor()
    for name in names:
        monitor.add(name, places, thresholds=THRESHOLDS, frame_rate=10, **options)
    return monitor


def play(monitor, frames, start=0.0):
    """Camera `a`, at ten frames a second."""
    seen = monitor.update([("a", each, round(start + n / 10, 3)) for n, each in enumerate(frames)])
    return [event for each in seen for event in each.events]


def brief(events):
    return [(each.kind, each.track_id, each.time) for each in events]


def street(seed):
    """Objects that walk or stand, come and go, and flicker, before a camera that shakes."""
    random = np.random.default_rng(seed)
    count = 4 * seed
    places, classes = random.uniform(300, 800, (count, 2)), random.integers(2, size=count)
    steps = random.normal(0, 5, (count, 2)) * random.integers(2, size=(count, 1))
    for number in range(90):
        shown = places + number * steps + random.normal(0, 1, (count, 2)) + random.normal(0, 1.5, 2)
        yield objects(shown, random.uniform(0.1, 1, count), classes)[random.random(count) < 0.8]


def test_a_camera_gets_the_same_results_in_any_company():
    streets = {str(seed): list(street(seed)) for seed in range(5)}
    frames = [(name, each, n / 10) for name in streets for n, each in enumerate(streets[name])]
    alone, shared = monitor_of(*streets), monitor_of(*streets)
    expected = [alone.update([frame])[0] for frame in frames]
    assert sum(len(each.events) for each in expected) > 20
    for one, other in zip(expected, shared.update(frames), strict=True):
        assert one.events == other.events
        assert one.detections.track_ids.tolist() == other.detections.track_ids.tolist()


def test_a_counter_of_the_shown_objects_counts_weak_sightings_too():
    monitor, counter = monitor_of("a"), TrackCounter(PLACES.lines, PLACES.zones)
    for number, x in enumerate(range(400, 700, 5)):
        (seen,) = monitor.update([("a", objects([x, 500], 0.9 if x < 450 else 0.15), number / 10)])
        assert len(seen.detections) == (x < 450)
        assert counter.update(seen.detections, number / 10) == seen.events
    assert counter.summary()["lines"]["gate"]["forward"] == {"c0": 1}


@pytest.mark.parametrize("size", [None, (3840, 2160)])
def test_places_and_tracks_scale_with_the_picture(size):
    places = replace(PLACES, ignore={"sky": Zone([0, 0, 1920, 0, 1920, 200, 0, 200])})
    monitor = monitor_of("a", places=places.scaled((1920, 1080)).scaled(size) if size else places)
    frames = [objects([[x, 500], [x, 100]]) for x in range(401, 700, 10)]
    frames[5:] = [replace(each, boxes=each.boxes / 3, image_size=(360, 640)) for each in frames[5:]]
    assert brief(play(monitor, frames)) == [("forward", 1, 1), ("enter", 1, 2)]
    assert monitor.counter("a").summary()["tracks"] == {"c0": 1}


@pytest.mark.parametrize("later", [600, -600])
def test_a_long_gap_parts_two_visits(later):
    monitor = monitor_of("a")
    events = play(monitor, [PARKED] * 31) + play(monitor, [PARKED] * 31, later) + monitor.end("a")
    assert brief(events) == [("enter", 1, 0), ("exit", 1, 3), ("enter", 2, later), ("exit", 2, later + 3)]
    assert monitor.counter("a").summary()["zones"]["bay"]["mean_seconds"] == 3


def test_in_an_outage_what_moved_exits_first():
    monitor = monitor_of("a")
    play(monitor, [objects([[900, 500], [700 + 5 * n, 100]]) for n in range(31)])
    exits = [brief(monitor.note_outage("a", seconds)) for seconds in (4, 6, 29, 31)]
    assert exits == [[], [("exit", 2, 3)], [], [("exit", 1, 3)]]


@pytest.mark.parametrize(("still_s", "covered_s"), [(5, 3.5), (40, 15)])
def test_a_covered_object_makes_one_visit(still_s, covered_s):
    frames = [PARKED] * 10 * still_s + [objects([])] * int(10 * covered_s) + [PARKED] * 10
    assert brief(play(monitor_of("a"), frames)) == [("enter", 1, 0)]


def test_another_monitor_carries_on_with_ids_that_were_never_given():
    monitor = monitor_of("a")
    play(monitor, [PARKED] * 30)
    state = monitor.state("a")
    assert brief(play(monitor, [objects([[900, 500], [700, 100]])], 3)) == [("enter", 2, 3)]
    successor = monitor_of("a", state=pickle.loads(pickle.dumps(state)).after_crash())
    (entry,) = play(successor, [objects([[900, 500], [700, 900]])] * 70, 10)
    assert entry.track_id > 2
    assert successor.counter("a").summary()["zones"]["bay"]["entered"] == {"c0": 2}


def test_a_box_that_is_not_finite_is_left_out():
    assert brief(play(monitor_of("a"), [objects([[np.nan, 0], [900, 500]])] * 3)) == [("enter", 1, 0)]


def test_state_does_not_grow_and_goes_with_its_camera():
    monitor, sizes = monitor_of("a", appearances=True), []
    for lap in range(8):
        play(monitor, [*street(2), *[objects([])] * 60], 15 * lap)
        sizes.append(len(pickle.dumps(monitor.state("a"))))
    assert sizes[-1] < sizes[1] + 200
    monitor.remove("a")
    assert pickle.dumps(monitor) == pickle.dumps(Monitor())


def test_thousands_of_new_objects_are_each_compared_with_few_others(monkeypatch):
    compared, overlap = [], boxes.overlap
    monkeypatch.setattr(boxes, "overlap", lambda *pair: compared.append(pair) or overlap(*pair))
    crowd = objects(np.mgrid[:80, :50].reshape(2, -1).T * 20, 0.7, np.arange(4000) % 2, size=(10, 10))
    monitor = monitor_of("a")
    play(monitor, [crowd] * 3)
    assert monitor.counter("a").summary()["tracks"] == {"c0": 2000, "c1": 2000}
    assert len(compared) < 5 * 4000


@pytest.mark.parametrize("part_size", [(10, 10), (40, 80)], ids=["small", "as large as its thing"])
def test_a_part_is_not_counted_even_while_its_thing_is_missing(part_size):
    frames = []
    for x in range(400, 700, 5):
        both = objects([[x, 500]] * 2, [0.9, 0.99], [0, 1], [(40, 80), part_size], first_part_class=1)
        frames.append(both if x < 480 else both[1:] if x < 520 else both)
    crowded = Zone(PLACES.zones["bay"].coordinates, crowd=1)
    events = play(monitor_of("a", places=replace(PLACES, zones={"bay": crowded})), frames)
    assert [(each.kind, each.label) for each in events] == [("forward", "c0"), ("enter", "c0")]


def test_a_part_leaves_a_zone_that_no_longer_names_it():
    named = Zone(PLACES.zones["bay"].coordinates, classes="c1")
    monitor = monitor_of("a", places=Places(zones={"bay": named}))
    assert brief(play(monitor, [objects([900, 500], classes=1, first_part_class=1)] * 3)) == [("enter", 1, 0)]
    assert brief(monitor.change("a", PLACES, THRESHOLDS)) == [("exit", 1, 0.2)]
