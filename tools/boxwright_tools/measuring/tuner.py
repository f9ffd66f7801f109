"""Try serving settings on private servers, and write the best as a new version."""

import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from boxwright.manifest import Serving
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.measuring import search, workload
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, write_input
from boxwright_tools.measuring.search import Space, TuningTrial
from boxwright_tools.repository import current_version, default_serving, publish
from boxwright_tools.repository.prepared_model import Prepared
from boxwright_tools.server.settings import ANY_PORTS, ServerPorts
from boxwright_tools.server.supervisor import running_server

_TRIAL_NAME = "trial"
_MOST_BATCH = 128


@dataclass(frozen=True)
class Goal:
    max_p99_ms: float | None
    budget_seconds: float
    seconds: float  # of each measurement
    ports: ServerPorts = ANY_PORTS  # of the trials' servers


def run_trials(prepared: Prepared, pictures: Sequence[bytes], goal: Goal) -> list[TuningTrial]:
    """The first trial is the model as it stands, and always runs to its end."""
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
            serving = search.next_serving(space, trials, goal.max_p99_ms)
            if serving is not None and time.monotonic() >= deadline:
                log.print("the time is up, with settings left untried; --budget-seconds allows more")
                break
    return trials


def write_winner(repo: Path, name: str, tuned_version: int, prepared: Prepared, serving: Serving) -> int:
    if current_version(repo, name) != tuned_version:
        raise BoxwrightError(f"{name} moved to another version during the search, so nothing was written")
    return publish(repo, name, _with_serving(prepared, serving))


def space_of(prepared: Prepared) -> Space:
    serving = prepared.manifest.serving
    return Space(
        prepared.manifest,
        defaults=lambda layout: default_serving(
            layout, serving.device, "server", serving.max_batch, prepared
        ),
        # A ready engine cannot be built again for a larger batch.
        most_batch=serving.max_batch if prepared.plans else _MOST_BATCH,
        most_instances=len(os.sched_getaffinity(0)),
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
    prepared: Prepared, picture: bytes, input_file: Path, goal: Goal, deadline: float
) -> list[Measurement]:
    points = []
    with tempfile.TemporaryDirectory(dir=input_file.parent) as folder:
        publish(Path(folder), _TRIAL_NAME, prepared)
        with running_server(Path(folder), drain=False, ports=goal.ports) as server:
            rate = workload.probe_rate(server.grpc_url, _TRIAL_NAME, picture)
            load = Load(server.grpc_url, _TRIAL_NAME, input_file, seconds=goal.seconds)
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
