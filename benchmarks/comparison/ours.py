"""Boxwright's two layouts, served as `build` wrote them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from boxwright.manifest import Serving, read_manifest
from boxwright.wiring import stages
from boxwright_client import Client
from boxwright_tools import evaluation
from boxwright_tools.measuring import server_metrics
from boxwright_tools.measuring.perf_analyzer import Load, measure, write_input
from boxwright_tools.server import Server
from comparison.builds import folder_of
from comparison.client_processes import AtThreshold, client_processes
from comparison.memory import gpu_gb
from comparison.study import REPEATS, Contender, Setting, Study

# Each sends about 2,000 requests a second.
_CLIENT_PROCESSES = 4


def ensemble(study: Study) -> None:
    with _served(study, "ensemble") as server:
        load = _best_load(study, server, "ensemble", "ensemble", study.input_file)
        study.compare(Contender("ensemble", partial(measure, load), study.one_client(server, "ensemble")))


def fused(study: Study, compare: Callable[[Contender], None] | None, large: bool, low_score: bool) -> None:
    """`compare` makes the main measurements, with a rival or without. `low_score` needs them."""
    with _served(study, "fused") as server:
        if compare:
            load = _best_load(study, server, "fused", "fused", study.input_file)
            compare(Contender("fused", partial(measure, load), study.one_client(server, "fused")))
        if low_score:
            _low_score(study, server, load.concurrency)
        if large:
            input_file = write_input(study.pictures_1080p, study.scratch / "1080p.json")
            load = _best_load(study, server, "fused_1080p", "fused", input_file)
            study.in_turns({"fused_1080p": partial(measure, load)})


@contextmanager
def _served(study: Study, name: str) -> Iterator[Server]:
    """The caches were filled after the build, so this start is as a restart would be."""
    started = time.monotonic()
    with study.serving(study.scratch / name) as server:
        ready_seconds = round(time.monotonic() - started, 1)
        manifest = read_manifest(folder_of(study, name))
        instances = {stage: manifest.serving.instances.get(stage, 1) for stage in stages(manifest)}
        study.record(
            name, ready_seconds=ready_seconds, instances=instances, max_batch=manifest.serving.max_batch
        )
        study.record(name, detections=study.count_detections(server, name))
        yield server
        if study.on_gpu:
            study.record(name, card_gb=round(gpu_gb(), 2))


def _serving(study: Study, name: str) -> Serving:
    return read_manifest(folder_of(study, name)).serving


def _best_load(study: Study, server: Server, entry: str, model: str, input_file: Path) -> Load:
    """Only the number of requests in flight is searched."""

    def load(setting: Setting, seconds: float) -> Load:
        return Load(server.grpc_url, model, input_file, setting["concurrency"], seconds)

    serving = _serving(study, model)
    full = serving.max_batch * max(serving.instances.values(), default=1) if study.on_gpu else 1
    before = server_metrics.read_metrics(server.metrics_url, model)
    best = study.search(
        entry, {"concurrency": [full, 2 * full, 3 * full]}, lambda *trial: measure(load(*trial))
    )
    spent = server_metrics.stage_ms_per_image(before, server_metrics.read_metrics(server.metrics_url, model))
    study.record(entry, stage_ms={stage: round(ms, 4) for stage, ms in spent.items()})
    return load(best, study.seconds)


def _low_score(study: Study, server: Server, concurrency: int) -> None:
    """perf_analyzer cannot send a fraction, so Python clients do. Their CPU use counts against us."""
    processes = min(_CLIENT_PROCESSES, concurrency)
    job = AtThreshold(server.grpc_url, "fused", evaluation.SCORE_THRESHOLD, concurrency // processes)
    with client_processes(study.pictures, processes) as run:
        study.record_runs("fused_low_score", [run(job, processes, study.seconds) for _ in range(REPEATS)])
    if study.annotations:
        ap = _average_precision(study, server, study.annotations)
        distance = None if study.reference_ap is None else round(abs(ap - study.reference_ap), 4)
        study.record("fused_low_score", ap=round(ap, 4), ap_distance=distance)


def _average_precision(study: Study, server: Server, annotations_file: Path) -> float:
    annotations = evaluation.read_annotations(annotations_file)
    paths = {image.id: study.images / image.file_name for image in annotations.images}
    paths = {image_id: path for image_id, path in paths.items() if path.exists()}
    with Client(server.grpc_url) as client:
        found = client.detect_many("fused", paths.values(), score_threshold=evaluation.SCORE_THRESHOLD)
        by_id = dict(zip(paths, found, strict=True))
    labels = read_manifest(folder_of(study, "fused")).detector.labels
    return evaluation.score(annotations, by_id, labels).box.ap
