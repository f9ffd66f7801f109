import itertools
import pickle

import lap
import numpy as np
import pytest

from boxwright_client import InvalidInputError, Masks, Tracker
from boxwright_client.tracking import TrackingThresholds
from boxwright_client.tracking.pairing import cheapest_pairs
from tests.clients.scenes import objects


def ids(tracker, found, time=None):
    return tracker.update(found, time).track_ids.tolist()


@pytest.mark.parametrize("size", [(8, 8), (40, 80), (300, 60)])
@pytest.mark.parametrize("frame_rate", [2, 30, 120])
@pytest.mark.parametrize("step", [(0, 0), (0.6, 0), (0, -0.6), (0.4, 0.4)])
def test_an_object_keeps_its_id_at_any_size_rate_and_direction(size, frame_rate, step):
    tracker, pixels = Tracker(frame_rate), np.multiply(step, np.sqrt(np.prod(size)))
    assert [ids(tracker, objects(number * pixels, size=size)) for number in range(20)] == [[1]] * 20


@pytest.mark.parametrize("speed", [2, 6, 12])
def test_an_object_that_turns_back_or_stops_at_once_keeps_its_id(speed):
    tracker = Tracker()
    places = np.cumsum([0] * 40 + [speed] * 40 + [-speed] * 40 + [0] * 20)
    assert {ids(tracker, objects([x, 0], size=(40, 40)))[0] for x in places} == {1}


def test_objects_that_pass_each_other_keep_their_ids_in_any_order():
    tracker, random = Tracker(), np.random.default_rng(0)
    for number in range(60):
        order = random.permutation(2)
        found = objects(np.array([[5 * number, 100], [300 - 5 * number, 104]]) + random.normal(0, 1, (2, 2)))
        assert number == 0 or ids(tracker, found[order]) == (order + 1).tolist()
        if number == 0:
            assert ids(tracker, found) == [1, 2]


def test_timestamps_carry_a_queue_over_dropped_frames():
    """Over each gap, one object moves to just where the one before it was."""
    tracker = Tracker()
    for number in [*range(15), 35, 36, 56, 57]:
        queue = objects([[5 * number - 100 * place, 0] for place in range(2)])
        assert ids(tracker, queue, number / 30) == [1, 2]


def test_a_hidden_object_gets_its_id_back_but_not_for_ever():
    tracker = Tracker()
    for number in range(100):
        assert ids(tracker, objects([] if 30 < number < 70 else [2 * number, 0])) in ([], [1])
    for _ in range(160):
        tracker.update(objects([]))
    assert ids(tracker, objects([200, 0])) == [2]


@pytest.mark.parametrize(("outage_s", "after"), [(15, [1, 3]), (100, [3, 4])])
def test_what_stood_still_outlasts_an_outage(outage_s, after):
    tracker = Tracker()
    for number in range(60):
        tracker.update(objects([[900, 0], [4 * number, 0]]))
    assert ids(tracker, objects([[900, 0], [240, 0]]), 2 + outage_s) == after


@pytest.mark.parametrize("frame_rate", [2, 10, 30])
@pytest.mark.parametrize(
    ("still_s", "covered_s", "after"), [(2, 3.5, 1), (2, 4.5, 1), (2, 6, 2), (40, 15, 1), (40, 25, 2)]
)
def test_a_still_object_is_waited_for_longer_the_longer_it_has_stood(frame_rate, still_s, covered_s, after):
    tracker, random = Tracker(frame_rate), np.random.default_rng(0)
    for _ in range(still_s * frame_rate):
        tracker.update(objects(random.normal(0, 1, 2)))
    for _ in range(int(covered_s * frame_rate)):
        tracker.update(objects([]))
    assert ids(tracker, objects(random.normal(0, 1, 2))) == [after]


def test_a_parked_car_keeps_its_id_as_a_bus_slides_past():
    tracker = Tracker(10)
    covering, uncovering = [(x, 200) for x in range(0, 170, 10)], [(0, x) for x in range(40, 201, 10)]
    given = []
    for edges in [*[(0, 200)] * 300, *covering, *[None] * 80, *uncovering]:
        found = objects([np.mean(edges), 0], size=(np.ptp(edges), 80)) if edges else objects([])
        given += ids(tracker, found)
    assert set(given) == {1}


def test_tracks_end_when_frames_only_come_far_apart():
    tracker = Tracker()
    for number in range(12):
        last = ids(tracker, objects([0, 0] if number in (0, 11) else []), 10 * number)
    assert last == [2]


def test_a_lesser_box_on_a_tracked_object_starts_no_rival_but_a_strong_one_is_an_object():
    tracker = Tracker()
    tracker.update(objects([0, 0]))
    for _ in range(10):
        assert ids(tracker, objects([[0, 0], [2, 10]], [0.9, 0.45])) == [1, 0]
    assert ids(tracker, objects([[0, 0], [2, 10]])) == [1, 2]


def test_a_near_object_gets_its_id_though_a_distant_one_lies_in_its_box():
    tracker, found = Tracker(), objects([[0, 0], [0, 0]], [0.9, 0.4], size=(40, 20))
    found.boxes[1] = -500, -50, 50, 300
    assert [ids(tracker, found) for _ in range(3)][-1] == [1, 2]


def test_a_weak_box_takes_no_track_from_a_confident_one():
    tracker = Tracker()
    tracker.update(objects([0, 0]))
    assert ids(tracker, objects([[6, 0], [0, 0]], [0.4, 0.15])) == [1, 0]


def test_a_hidden_object_follows_the_camera():
    tracker, crowd = Tracker(), np.array([[150.0 * place, 0] for place in range(9)])
    for number in range(70):
        shown = np.add(crowd, [0, 6 * np.clip(number - 30, 0, 30)])
        last = ids(tracker, objects(shown[:-1] if 25 < number < 69 else shown))
    assert last == list(range(1, 10))


def test_classes_do_not_share_tracks():
    tracker = Tracker()
    assert [ids(tracker, objects([0, 0], classes=each)) for each in (0, 1, 0)] == [[1], [2], [1]]


def test_weak_boxes_continue_tracks_but_start_none_and_take_none_from_strong_ones():
    tracker = Tracker()
    tracker.update(objects([0, 0]))
    for _ in range(30):
        assert ids(tracker, objects([[0, 0], [500, 0]], 0.15)) == [1, 0]
    assert ids(tracker, objects([[0, 0], [6, 0]], [0.15, 0.8])) == [0, 1]


@pytest.mark.parametrize(("score", "frames"), [(0.9, 1), (0.7, 2), (0.3, 3)])
def test_a_less_sure_object_waits_longer_for_its_id(score, frames):
    tracker = Tracker()
    assert [ids(tracker, objects([0, 0], score))[0] for _ in range(frames)] == [0] * (frames - 1) + [1]


def test_everything_else_about_the_objects_is_kept():
    keypoints = np.ones((2, 3, 3), np.float32)
    found = objects([[0, 0], [200, 0]], masks=Masks([b"1", b"2"], (1080, 1920)), keypoints=keypoints)
    tracked = Tracker().update(found)
    assert found.track_ids is None
    assert tracked.to_dicts() == [{**each, "track_id": n + 1} for n, each in enumerate(found.to_dicts())]


def test_bad_input_is_refused_and_costs_no_track():
    tracker = Tracker()
    tracker.update(objects([0, 0]), 5)
    for found, time, cause in [([np.nan, 0], 5.1, "finite"), ([0, 0], np.nan, "time"), ([0, 0], 4, "back")]:
        with pytest.raises(InvalidInputError, match=cause):
            tracker.update(objects(found), time)
    assert ids(tracker, objects([0, 0]), 5) == [1]
    assert ids(tracker, objects([700, 0], size=(0, 0))) == [2]
    with pytest.raises(InvalidInputError, match="frame_rate"):
        Tracker(0)


def test_no_id_is_given_twice_and_old_tracks_are_forgotten():
    tracker, random, last_seen = Tracker(10), np.random.default_rng(0), {}
    for number in range(500):
        count = random.integers(8)
        given = ids(tracker, objects(random.uniform(0, 2000, (count, 2)), random.uniform(0.1, 1, count)))
        for each in filter(None, given):
            assert given.count(each) == 1
            assert number - last_seen.get(each, number) <= 51
            last_seen[each] = number
    assert len(last_seen) > 100 and len(pickle.dumps(tracker)) < 10_000


def test_the_server_is_asked_for_weak_objects_and_the_caller_sees_its_own():
    thresholds = TrackingThresholds(0.4, "c0,c1=0.7,c2=0.05", ["c0", "c1", "c2"])
    assert (thresholds.score_threshold, thresholds.classes) == (0.1, "c0,c1=0.1,c2=0.05")
    found = objects([[0, 0]] * 4, [0.4, 0.5, 0.6, 0.06], [0, 0, 1, 2])
    assert thresholds.wanted(found).tolist() == [False, True, False, True]


def test_many_pairs_cost_no_more_than_the_solver_alone_makes_them():
    random = np.random.default_rng(0)
    table = -random.random((200, 200)) * (random.random((200, 200)) < 0.012)
    tracks, rows = table.nonzero()
    assert table[cheapest_pairs(tracks, rows, table[tracks, rows])].sum() == pytest.approx(
        lap.lapjv(table)[0]
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_cheapest_pairs_are_those_of_trying_every_choice(seed):
    random = np.random.default_rng(seed)
    table = -random.random((6, 5)) * (random.random((6, 5)) < 0.3)
    tracks, rows = table.nonzero()
    chosen = cheapest_pairs(tracks, rows, table[tracks, rows])
    assert all(len(set(each.tolist())) == len(each) for each in chosen)
    least = min(table[order, range(5)].sum() for order in itertools.permutations(range(6), 5))
    assert table[chosen].sum() == pytest.approx(least)
