"""Searches for a model's fastest serving settings, by trying them on private servers."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from boxwright.manifest import Layout, Manifest, Serving
from boxwright.sizing import cores
from boxwright.wiring import stages
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.measuring import workload
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, write_input
from boxwright_tools.repository import current_version, default_serving, publish
from boxwright_tools.repository.prepared_model import Prepared
from boxwright_tools.server.settings import ANY_PORTS, ServerPorts
from boxwright_tools.server.supervisor import running_server

_QUEUE_DELAYS_US = (0, 500, 2000)
_TRIAL_NAME = "trial"
_MOST_BATCH = 128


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
class SearchSpace:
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
    """Sets the batch size as `build --max-batch` does: for requests, and for the runner's lanes."""
    return replace(serving, max_batch=batch, lane_batch=batch)


def winner(trials: Sequence[TuningTrial], max_p99_ms: float | None) -> TuningTrial:
    """The best trial. A later one must be clearly faster. If none keeps to the limit, the nearest wins."""
    leader = trials[0]
    for trial in trials[1:]:
        held, rival = leader.best(max_p99_ms), trial.best(max_p99_ms)
        if held is None:
            better = lowest_p99_ms(trial) < lowest_p99_ms(leader)
        else:
            needed = workload.WORTHWHILE_GAIN * held.images_per_second
            better = rival is not None and rival.images_per_second > needed
        leader = trial if better else leader
    return leader


def lowest_p99_ms(trial: TuningTrial) -> float:
    return min((point.p99_ms for point in trial.points), default=float("inf"))


def next_serving(
    space: SearchSpace, trials: Sequence[TuningTrial], max_p99_ms: float | None
) -> Serving | None:
    """An untried neighbour of the winner so far, or None if all have been tried."""
    tried = [trial.serving for trial in trials]
    neighbours = space.neighbours(winner(trials, max_p99_ms).serving)
    return next((serving for serving in neighbours if serving not in tried), None)


@dataclass(frozen=True)
class TuningGoal:
    max_p99_ms: float | None
    budget_seconds: float
    seconds: float  # of each measurement
    ports: ServerPorts = ANY_PORTS  # of the trials' servers


def run_trials(prepared: Prepared, pictures: Sequence[bytes], goal: TuningGoal) -> list[TuningTrial]:
    """Tries settings until time is up. The first trial, of the present settings, always runs to its end."""
    deadline = time.monotonic() + goal.budget_seconds
    space = space_of(prepared)
    trials: list[TuningTrial] = []
    serving: Serving | None = space.spelled_out(prepared.manifest.serving)
    with tempfile.TemporaryDirectory(prefix="boxwright-tune-") as scratch:
        input_file = write_input(pictures, Path(scratch, "input.json"))
        while serving is not None:
            log.print(f"trying {describe(serving)}")
            candidate = _with_serving(prepared, serving)
            try:
                points = _try(candidate, pictures[0], input_file, goal, deadline if trials else float("inf"))
                trials.append(TuningTrial(serving, points))
            except BoxwrightError as error:
                if not trials:
                    raise
                log.print(f"  that failed: {error}")
                trials.append(TuningTrial(serving, failure=str(error)))
            serving = next_serving(space, trials, goal.max_p99_ms)
            if serving is not None and time.monotonic() >= deadline:
                log.print("the time is up, with settings left untried; --budget-seconds allows more")
                break
    return trials


def write_winner(repo: Path, name: str, tuned_version: int, prepared: Prepared, serving: Serving) -> int:
    if current_version(repo, name) != tuned_version:
        raise BoxwrightError(f"{name} moved to another version during the search, so nothing was written")
    return publish(repo, name, _with_serving(prepared, serving))


def space_of(prepared: Prepared) -> SearchSpace:
    serving = prepared.manifest.serving
    return SearchSpace(
        prepared.manifest,
        defaults=lambda layout: default_serving(
            layout, serving.device, "server", serving.max_batch, prepared
        ),
        # A ready engine cannot be built again for a larger batch.
        most_batch=serving.max_batch if prepared.plans else _MOST_BATCH,
        most_instances=cores(),
    )


def describe(serving: Serving) -> str:
    return (
        f"{serving.layout}, instances {instance_counts(serving)}, batch {serving.max_batch}, "
        f"queue delay {serving.queue_delay_us} us"
    )


def instance_counts(serving: Serving) -> str:
    return "+".join(map(str, serving.instances.values()))


def _with_serving(prepared: Prepared, serving: Serving) -> Prepared:
    return dataclasses.replace(prepared, manifest=replace(prepared.manifest, serving=serving))


def _try(
    prepared: Prepared, picture: bytes, input_file: Path, goal: TuningGoal, deadline: float
) -> list[Measurement]:
    points = []
    with tempfile.TemporaryDirectory(dir=input_file.parent) as folder:
        publish(Path(folder), _TRIAL_NAME, prepared)
        with running_server(Path(folder), drain=False, ports=goal.ports) as server:
            load = Load(server.grpc_url, _TRIAL_NAME, input_file, seconds=goal.seconds)
            load, rate = workload.probe(load, picture)
            for point in _climb(load, rate, goal.max_p99_ms):
                points.append(point)
                if time.monotonic() >= deadline:
                    break
    return sorted(points, key=lambda point: point.concurrency)


def _climb(load: Load, rate: float, max_p99_ms: float | None) -> Iterator[Measurement]:
    """Raise the concurrency until throughput levels off or latency passes the limit."""
    points: list[Measurement] = []

    def measure_at(concurrency: int) -> Measurement:
        known_rate = points[-1].images_per_second if points else rate
        return measure(workload.long_enough(dataclasses.replace(load, concurrency=concurrency), known_rate))

    while concurrency := workload.next_concurrency(points):
        points.append(measure_at(concurrency))
        yield points[-1]
        if max_p99_ms is not None and points[-1].p99_ms > max_p99_ms:
            # The limit lies between the last two, and a doubling is a coarse step.
            if concurrency >= 4:
                yield measure_at(3 * concurrency // 4)
            return
