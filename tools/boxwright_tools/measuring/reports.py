"""What `bench` and `tune` found, as tables."""

from collections.abc import Sequence

from boxwright_tools.console.tables import markdown_table
from boxwright_tools.measuring.benchmark import Benchmark
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.measuring.search import Trial
from boxwright_tools.measuring.tuner import instance_counts

_STEPS = ("queue", "preprocess", "engine", "postprocess", "decode", "letterbox", "network", "select", "masks")


def rate_text(images_per_second: float) -> str:
    return f"{images_per_second:,.0f}" if images_per_second >= 100 else f"{images_per_second:.1f}"


def measurement_cells(point: Measurement) -> dict[str, str]:
    return {
        "Concurrency": str(point.concurrency),
        "Images/s": rate_text(point.images_per_second),
        "p50 ms": f"{point.p50_ms:,.1f}",
        "p99 ms": f"{point.p99_ms:,.1f}",
        "Mean batch": f"{point.mean_batch:.1f}",
    }


def benchmark_tables(result: Benchmark) -> str:
    speeds, requests, stages = [], [], []
    for point in result.points:
        memory = "-" if point.gpu_memory_mib is None else f"{point.gpu_memory_mib:,.0f}"
        speeds.append({**measurement_cells(point.measurement), "GPU MiB": memory})
        first = {"Concurrency": str(point.measurement.concurrency)}
        requests.append(first | _in_order(point.measurement.server_ms))
        stages.append(first | _in_order(point.stage_ms))
    parts = [
        markdown_table(speeds),
        "Milliseconds that a request spends in the server:",
        markdown_table(requests),
    ]
    if any(point.stage_ms for point in result.points):
        parts += ["Milliseconds of each stage for one image:", markdown_table(stages)]
    return "\n\n".join([*parts, "To repeat the fastest row:", result.fastest.command])


def _in_order(milliseconds: dict[str, float]) -> dict[str, str]:
    """As a request meets them."""
    names = [step for step in _STEPS if step in milliseconds] + list(milliseconds)
    return {name: f"{milliseconds[name]:.3f}" for name in names}


def trials_table(trials: Sequence[Trial], won: Trial, max_p99_ms: float | None) -> str:
    """Each setting at its best point, or else at its lowest latency."""
    rows = []
    for trial in trials:
        serving, best = trial.serving, trial.best(max_p99_ms)
        point = best or min(trial.points, key=lambda point: point.p99_ms, default=None)
        verdict = "failed" if trial.failure else "over the limit" if best is None else ""
        rows.append(
            {
                "Layout": serving.layout,
                "Instances": instance_counts(serving),
                "Max batch": str(serving.max_batch),
                "Delay us": str(serving.queue_delay_us),
                **(measurement_cells(point) if point else {}),
                "Verdict": verdict or ("winner" if trial is won else ""),
            }
        )
    return markdown_table(rows)
