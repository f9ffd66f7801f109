"""What `bench` and `tune` found, as tables and as a plot."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from boxwright_client.errors import BoxwrightError
from boxwright_tools import outputs
from boxwright_tools.console import markdown_table
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES
from boxwright_tools.measuring.benchmark import Benchmark
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.measuring.tuner import TuningTrial, instance_counts

_STEPS = ("queue", "preprocess", "engine", "postprocess", "decode", "letterbox", "network", "select", "masks")
_SUFFIXES = (".png", ".svg", ".pdf")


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
    """The times as cells, in the order in which a request passes through the steps."""
    names = [step for step in _STEPS if step in milliseconds] + list(milliseconds)
    return {name: f"{milliseconds[name]:.3f}" for name in names}


def trials_table(trials: Sequence[TuningTrial], won: TuningTrial, max_p99_ms: float | None) -> str:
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


def check_plot_path(path: Path, images: Path) -> None:
    """Raises if the plot could not be written. Call it before the minutes of measuring."""
    if path.suffix.lower() not in _SUFFIXES:
        raise BoxwrightError(f"cannot plot to {path}: the name must end in {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise BoxwrightError(f"cannot plot to {path}: there is no folder {path.parent}")
    if path.suffix.lower() in IMAGE_SUFFIXES and outputs.overwritten([path], images.rglob("*")):
        raise BoxwrightError(f"cannot plot to {path}: it is one of the images; choose another place")
    outputs.check_writable(path)


def plot_trade_off(curves: Mapping[str, Sequence[Measurement]], path: Path) -> None:
    """One line for each curve, its points labelled with their concurrency."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    lines = []
    for points in curves.values():
        places = [(point.images_per_second, point.p99_ms) for point in points]
        lines += axes.plot(*zip(*places, strict=True), marker="o")
        for point, place in zip(points, places, strict=True):
            axes.annotate(str(point.concurrency), place, xytext=(4, 4), textcoords="offset points", size=8)
    axes.set(xlabel="Images a second (labels: requests in flight)", ylabel="p99 latency, ms")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(lines, list(curves), fontsize=8)
    figure.savefig(encoded := io.BytesIO(), format=path.suffix[1:].lower())
    outputs.write_whole(path, encoded.getvalue())
