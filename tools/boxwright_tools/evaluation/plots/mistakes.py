"""A picture with the model's mistakes marked on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Polygon
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from boxwright.manifest import Limits
from boxwright.pictures import decode_picture
from boxwright_client import oriented
from boxwright_client.pixel_values import ValueRange
from boxwright_tools.evaluation.classifier import Verdict
from boxwright_tools.evaluation.comparison import Mark
from boxwright_tools.evaluation.operating_points import ConfusionCounts
from boxwright_tools.evaluation.plots.fonts import shortened

_DPI = 100
_HEADER = 70  # pixels
_SIDES = 1000, 2400  # a picture's longer side is brought within these
# Any more would hide the picture.
_MOST_CAPTIONS = 60
# Colours that the colour-blind can tell apart too.
_RIGHT, _MISSED, _FALSE = "#56b4e9", "#ffd500", "#ff4fa3"


def marked_picture(
    path: Path, tally: ConfusionCounts, names: Mapping[int, str], score: float, value_range: ValueRange | None
) -> Figure:
    figure, axes = _showing(path, value_range)
    key = []
    for marks, meaning, colour in (
        (tally.right, f"right above {score}", _RIGHT),
        (tally.missed, "missed", _MISSED),
        (tally.false, "false", _FALSE),
    ):
        dashes = "--" if colour == _FALSE else "-"
        style: dict[str, Any] = {"fill": False, "color": colour, "linestyle": dashes}
        for mark in marks:
            axes.add_artist(Polygon(_corners(mark), linewidth=1 if colour == _RIGHT else 2, **style))
        key.append(Patch(linewidth=2, label=f"{len(marks)} {meaning}", **style))
    above_the_picture: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.1}
    axes.legend(handles=key, ncols=3, frameon=False, fontsize=11, **above_the_picture)
    captions = [(mark, shortened(names[mark.category_id]), _MISSED) for mark in tally.missed]
    captions += [
        (mark, f"{shortened(names[mark.category_id])} {mark.score:.2f}", _FALSE) for mark in tally.false
    ]
    captions.sort(key=lambda caption: -caption[0].shape[2] * caption[0].shape[3])
    taken: list[Bbox] = []
    for mark, text, colour in captions[:_MOST_CAPTIONS]:
        caption = _caption(axes, _corners(mark), text, colour, above=colour == _MISSED)
        if (extent := caption.get_window_extent()).count_overlaps(taken):
            caption.remove()
        else:
            taken.append(extent)
    return figure


def misclassified_picture(
    verdict: Verdict, names: Mapping[int, str], value_range: ValueRange | None
) -> Figure:
    figure, axes = _showing(verdict.path, value_range)
    found = f"{shortened(names[verdict.ranked[0]], 32)} {verdict.score:.2f}" if verdict.ranked else "nothing"
    axes.set_title(f"{shortened(names[verdict.truth], 32)}, taken for {found}", loc="left", size=11, x=0.01)
    return figure


def _showing(path: Path, value_range: ValueRange | None) -> tuple[Figure, Axes]:
    """A figure of the picture, whose axes are in the upright picture's pixels."""
    data = path.read_bytes()
    # The server took it, perhaps under limits above the usual ones.
    pixels = decode_picture(
        data, Limits(max_image_bytes=len(data), max_image_pixels=2**31, value_range=value_range)
    )
    height, width = pixels.shape[:2]
    scale = float(np.clip(max(height, width), *_SIDES)) / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    page = max(size[0], 800), size[1] + _HEADER
    figure = Figure(figsize=(page[0] / _DPI, page[1] / _DPI), dpi=_DPI)
    axes = figure.add_axes((0, 0, size[0] / page[0], size[1] / page[1]))
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
    axes.imshow(resized, extent=(0, width, height, 0), aspect="auto", interpolation="none")
    axes.set_axis_off()
    name = shortened(f"{path.parent.name}/{path.name}", 80)
    figure.text(10 / page[0], 1 - 10 / page[1], name, va="top", size=11)
    return figure, axes


def _corners(mark: Mark) -> NDArray[np.float32]:
    if len(mark.shape) == 5:
        turned: NDArray[np.float32] = oriented.corners(np.array([mark.shape], np.float32))[0]
        return turned
    x, y, width, height = mark.shape
    return np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], np.float32)


def _caption(axes: Axes, corners: NDArray[np.float32], text: str, colour: str, above: bool) -> Text:
    """A miss is named above and a false find below, so that an object with a wrong class shows both."""
    width, height = axes.get_xlim()[1], axes.get_ylim()[0]
    (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
    y = top if above else bottom
    upwards = y > 0.03 * height if above else y > 0.97 * height
    leftwards = left > 0.85 * width
    return axes.text(
        min(right, width) if leftwards else max(left, 0),
        float(np.clip(y, 0, height)),
        text,
        ha="right" if leftwards else "left",
        va="bottom" if upwards else "top",
        size=8,
        bbox={"facecolor": colour, "linewidth": 0, "pad": 1, "alpha": 0.9},
    )
