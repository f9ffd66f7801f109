"""Throughput against latency, as a picture."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from boxwright_client.errors import BoxwrightError
from boxwright_tools import outputs
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES
from boxwright_tools.measuring.perf_analyzer import Measurement

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot_path(path: Path, images: Path) -> None:
    """Call this first, so that a slip does not show only after minutes of measuring."""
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
