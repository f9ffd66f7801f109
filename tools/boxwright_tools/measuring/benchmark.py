"""Measure a running model over a range of concurrencies."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from boxwright.cache import cache_entry, digest
from boxwright_client import Client
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.measuring import perf_analyzer, server_metrics, workload
from boxwright_tools.measuring.perf_analyzer import Load, Measurement, measure, split_url

_THIS_MACHINE = ("localhost", "127.0.0.1", "[::1]")
_USUAL_PORTS = {"http": "8000", "grpc": "8001"}


@dataclass(frozen=True)
class BenchmarkPoint:
    measurement: Measurement
    stage_ms: dict[str, float]  # for each image; empty without the server's metrics
    gpu_memory_mib: float | None
    command: str


@dataclass(frozen=True)
class Benchmark:
    model: str
    images: int
    points: list[BenchmarkPoint]

    @property
    def fastest(self) -> BenchmarkPoint:
        return max(self.points, key=lambda point: point.measurement.images_per_second)

    def as_json(self) -> dict[str, Any]:
        points = [asdict(point) for point in self.points]
        flat = [{**point.pop("measurement"), **point} for point in points]
        return {"model": self.model, "images": self.images, "command": self.fastest.command, "points": flat}


def run_benchmark(
    model: str, images: Path, url: str, metrics_url: str | None, concurrencies: Sequence[int], seconds: float
) -> Benchmark:
    """Measures each concurrency. If none are given, it doubles from one until throughput levels off."""
    protocol, address = split_url(url)
    host, _, port = address.rpartition(":")
    with Client(url) as client:
        pictures = workload.read_pictures(images, client.describe(model).value_range)
    # The input outlives the run, because the printed command reads it.
    with cache_entry("bench", digest(bytes(images.resolve()))) as folder:
        load = Load(url, model, perf_analyzer.write_input(pictures, folder / "input.json"), seconds=seconds)
    load, rate = workload.probe(load, pictures[0])
    metrics_url = _usable_metrics_url(model, metrics_url, host if port == _USUAL_PORTS[protocol] else None)
    points: list[BenchmarkPoint] = []
    chosen = iter(concurrencies)
    while concurrency := (
        next(chosen, None) if concurrencies else workload.next_concurrency([p.measurement for p in points])
    ):
        points.append(
            _measure_point(workload.long_enough(replace(load, concurrency=concurrency), rate), metrics_url)
        )
        rate = points[-1].measurement.images_per_second
        log.print(f"concurrency {concurrency}: {rate:,.1f} images/s")
    return Benchmark(model, len(pictures), points)


def _usable_metrics_url(model: str, given: str | None, usual_host: str | None) -> str | None:
    """The given address, which must work. Otherwise Triton's usual metrics port, if that answers."""
    if given:
        server_metrics.read_metrics(given, model)
        return given
    cause = ""
    if usual_host:
        try:
            server_metrics.read_metrics(url := f"{usual_host}:8002", model)
            return url
        except BoxwrightError as error:
            cause = f"{error}; "
    log.print(f"{cause}give --metrics-url to see the time of each stage")
    return None


def _measure_point(load: Load, metrics_url: str | None) -> BenchmarkPoint:
    stage_ms: dict[str, float] = {}
    memory = None
    before = server_metrics.read_metrics(metrics_url, load.model) if metrics_url else None
    measurement = measure(load)
    if metrics_url and before:
        after = server_metrics.read_metrics(metrics_url, load.model)
        stage_ms, memory = server_metrics.stage_ms_per_image(before, after), after.gpu_memory_mib
        mean_batch = server_metrics.mean_batch(before, after) or measurement.mean_batch
        server_ms = server_metrics.with_queued_time(measurement.server_ms, before, after)
        measurement = replace(measurement, mean_batch=mean_batch, server_ms=server_ms)
    if memory is None and split_url(load.url)[1].rpartition(":")[0] in _THIS_MACHINE:
        memory = server_metrics.local_gpu_memory_mib()
    return BenchmarkPoint(measurement, stage_ms, memory, shlex.join(perf_analyzer.command_line(load)))
