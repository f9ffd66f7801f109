from msgspec.structs import replace

from boxwright.manifest import Serving
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.measuring.tuner import SearchSpace, TuningTrial, next_serving, winner
from boxwright_tools.measuring.workload import next_concurrency
from tests.support.graphs import blob_detector

SPACE = SearchSpace(
    blob_detector().manifest, lambda layout: Serving(layout=layout), most_batch=24, most_instances=4
)


def point(rate, p99_ms=10, concurrency=1):
    return Measurement(concurrency, rate, p99_ms / 2, p99_ms, 1)


def search(start, points_of, max_p99_ms=None):
    trials, serving = [], SPACE.spelled_out(start)
    while serving:
        trials.append(TuningTrial(serving, points_of(serving)))
        serving = next_serving(SPACE, trials, max_p99_ms)
    return winner(trials, max_p99_ms).serving, [trial.serving for trial in trials]


def peaked(serving):
    """Fastest when fused, with 3 instances, the largest batch and a delay of 500. p99 follows the batch."""
    rate = 100 * (2 if serving.layout == "fused" else 1) * serving.max_batch**0.5
    rate *= (1.2 if serving.queue_delay_us == 500 else 1) / (1 + abs(sum(serving.instances.values()) - 3) / 5)
    return [point(rate, p99_ms=serving.max_batch)]


def test_the_search_climbs_along_all_four_axes_and_tries_nothing_twice():
    best, tried = search(Serving(max_batch=4), peaked)
    assert best == Serving(
        layout="fused", instances={"fused": 3}, max_batch=24, lane_batch=24, queue_delay_us=500
    )
    assert all(tried.count(serving) == 1 for serving in tried)


def test_the_search_finds_its_way_under_a_limit_that_the_start_misses():
    best, _ = search(Serving(max_batch=16), peaked, max_p99_ms=5)
    assert best == Serving(
        layout="fused", instances={"fused": 3}, max_batch=4, lane_batch=4, queue_delay_us=500
    )


def test_jetson_stays_fused_and_other_settings_are_kept():
    _, tried = search(Serving(layout="fused", target="jetson", max_batch=4, max_queue=9), peaked)
    assert {(serving.layout, serving.target, serving.max_queue) for serving in tried} == {
        ("fused", "jetson", 9)
    }


def test_a_gain_within_the_noise_or_a_failure_does_not_win():
    present = TuningTrial(Serving(), [point(100)])
    others = [
        TuningTrial(replace(Serving(), max_batch=1), [point(104)]),
        TuningTrial(Serving(), failure="out of memory"),
    ]
    assert winner([present, *others], None) is present


def test_a_trials_best_point_keeps_to_the_limit():
    trial = TuningTrial(Serving(), [point(100, 5), point(200, 10), point(300, 20)])
    assert [trial.best(limit) for limit in (None, 10, 1)] == [point(300, 20), point(200, 10), None]


def test_a_sweep_passes_one_flat_step_and_stops_after_two():
    rates, points = {1: 100, 2: 99, 4: 200, 8: 400, 16: 410, 32: 405}, []
    while concurrency := next_concurrency(points):
        points.append(point(rates[concurrency], concurrency=concurrency))
    assert [each.concurrency for each in points] == list(rates)
