"""Where each mask lies in its source picture. Both devices sample masks from this one description.

Every kind of mask is a small plane, read bilinearly at source pixels inside a window, then thresholded.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import MaskKind, Recipe

_Floats = NDArray[np.float64]
_FLOAT_ERROR = 1e-3  # in pixels: it keeps an edge that lies on a whole pixel there


class MaskGeometry(NamedTuple):
    """Arrays are [N,2] as x, y. Source pixel p, from start to stop, reads the plane at p * scale + shift."""

    start: NDArray[np.int64]
    stop: NDArray[np.int64]
    scale: NDArray[np.float32]
    shift: NDArray[np.float32]
    threshold: float
    zero_border: bool  # otherwise the plane's edge repeats


def locate_masks(
    kind: MaskKind,
    recipe: Recipe,
    plane_shape: tuple[int, ...],
    boxes: NDArray[np.float32],
    placements: NDArray[np.int64],
) -> MaskGeometry:
    """`boxes` is [N,4] in network pixels. `placements` is [N,6]: the `Placement` of each box's picture."""
    source, placed, origin = placements[:, 1::-1], placements[:, 3:1:-1], placements[:, :3:-1]
    plane = np.array([plane_shape[-1], plane_shape[-2]], np.float64)
    zoom: _Floats = source / placed
    corners: _Floats = boxes.astype(np.float64)
    low, high = (corners[:, :2] - origin) * zoom, (corners[:, 2:] - origin) * zoom
    if kind in ("prototypes", "canvas"):
        cell = np.array([recipe.width, recipe.height]) / plane * zoom
        corner = -zoom * origin
        if kind == "canvas":
            # A mask that its graph has already pasted spills a little past its box.
            margin = (high - low) / 28 + 2 * cell
            start, stop = np.ceil(low - margin - 0.5), np.ceil(high + margin - 0.5)
        else:
            # As in Ultralytics, the box holds a pixel's top left corner. By centres, mask AP is 0.002 lower.
            start, stop = np.ceil(low - _FLOAT_ERROR), np.ceil(high - _FLOAT_ERROR)
    else:
        start, stop, corner, cell = _over_box(kind, plane, low, high)
    first = np.clip(start, 0, source).astype(np.int64)
    return MaskGeometry(
        start=first,
        stop=np.clip(stop, first, source).astype(np.int64),
        scale=(1 / cell).astype(np.float32),
        shift=((0.5 - corner) / cell - 0.5).astype(np.float32),
        threshold=0.0 if kind == "prototypes" else 0.5,
        zero_border=kind in ("box", "padded_box"),
    )


def _over_box(
    kind: MaskKind, plane: _Floats, low: _Floats, high: _Floats
) -> tuple[_Floats, _Floats, _Floats, _Floats]:
    """The window's start and stop, the plane's top left corner and the size of a cell, in source pixels."""
    if kind == "box":
        return np.floor(low), np.ceil(high), low, np.maximum(high - low, 1e-3) / plane
    border = 1 if kind == "padded_box" else 0
    growth = (high - low) * border / plane
    start = np.trunc(low - growth)
    stop = np.maximum(np.trunc(high + growth), start) + 1
    cell = (stop - start) / (plane + 2 * border)
    return start, stop, start + border * cell, cell
