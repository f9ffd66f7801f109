"""Which serving settings to try next, and which of those tried wins."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from boxwright.manifest import Layout, Manifest, Serving
from boxwright.wiring import stages
from boxwright_tools.measuring.perf_analyzer import Measurement

# A smaller gain is within the noise of short measurements.
WORTHWHILE_GAIN = 1.05
_QUEUE_DELAYS_US = (0, 500, 2000)


@dataclass(frozen=True)
class TuningTrial:
    serving: Serving
    points: Sequence[Measurement] = ()
    failure: str | None = None

    def best(self, max_p99_ms: float | None) -> Measurement | None:
        """The fastest point that keeps to the limit."""
        allowed = (point for point in self.points if max_p99_ms is None or point.p99_ms <= max_p99_ms)
        return max(allowed, key=lambda point: point.images_per_second, default=None)


@dataclass(frozen=True)
class Space:
    """The settings that one model may have on this machine."""

    manifest: Manifest
    defaults: Callable[[Layout], Serving]
    most_batch: int
    most_instances: int

    def spelled_out(self, serving: Serving) -> Serving:
        """Give every stage its count, so that equal settings compare equal."""
        used = stages(replace(self.manifest, serving=serving))
        return replace(serving, instances={stage: serving.instances.get(stage, 1) for stage in used})

    def neighbours(self, serving: Serving) -> Iterator[Serving]:
        """Settings one change away, the changes that usually matter most first."""
        other: Layout = "fused" if serving.layout == "ensemble" else "ensemble"
        if other == "fused" or serving.target != "jetson":
            usual = self.defaults(other)
            yield self.spelled_out(replace(serving, layout=other, instances=usual.instances))
        yield from self._other_instances(serving, 1)
        if serving.max_batch > 1:
            yield _with_batch(serving, serving.max_batch // 2)
        if serving.max_batch < self.most_batch:
            yield _with_batch(serving, min(2 * serving.max_batch, self.most_batch))
        yield from self._other_instances(serving, -1)
        if serving.max_batch > 1:
            delays = (delay for delay in _QUEUE_DELAYS_US if delay != serving.queue_delay_us)
            yield from (replace(serving, queue_delay_us=delay) for delay in delays)

    def _other_instances(self, serving: Serving, change: int) -> Iterator[Serving]:
        for stage, count in serving.instances.items():
            if 1 <= count + change <= max(count, self.most_instances):
                yield replace(serving, instances={**serving.instances, stage: count + change})


def _with_batch(serving: Serving, batch: int) -> Serving:
    """As `build --max-batch`, which the runner keeps to."""
    return replace(serving, max_batch=batch, lane_batch=batch)


def winner(trials: Sequence[TuningTrial], max_p99_ms: float | None) -> TuningTrial:
    """A later trial must clearly beat the one before. While none keeps to the limit, the nearest leads."""
    leader = trials[0]
    for trial in trials[1:]:
        held, rival = leader.best(max_p99_ms), trial.best(max_p99_ms)
        if held is None:
            better = lowest_p99_ms(trial) < lowest_p99_ms(leader)
        else:
            better = rival is not None and rival.images_per_second > WORTHWHILE_GAIN * held.images_per_second
        leader = trial if better else leader
    return leader


def lowest_p99_ms(trial: TuningTrial) -> float:
    return min((point.p99_ms for point in trial.points), default=float("inf"))


def next_serving(space: Space, trials: Sequence[TuningTrial], max_p99_ms: float | None) -> Serving | None:
    """Climb from the winner so far. None: all of its neighbours have been tried."""
    tried = [trial.serving for trial in trials]
    neighbours = space.neighbours(winner(trials, max_p99_ms).serving)
    return next((serving for serving in neighbours if serving not in tried), None)
