"""Masks at source size, run-length encoded, one box at a time: the reference for `masks.cu`.

Every kind of mask is a small plane, read bilinearly at source pixels inside a window, then thresholded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement
from boxwright.manifest import COEFFICIENTS, MASK_PLANES, PROTOTYPES, MaskKind, Recipe
from boxwright.workspace import Kept
from boxwright_client.rle import encode_cropped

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


def encode_masks(
    kind: MaskKind, recipe: Recipe, tensors: Mapping[str, NDArray[Any]], kept: Kept, placement: Placement
) -> list[bytes]:
    """`tensors` holds one image's mask tensors, without the batch axis."""
    planes = tensors[PROTOTYPES if kind == "prototypes" else MASK_PLANES]
    geometry = _locate(kind, recipe, planes.shape, kept[:, :4], np.tile(placement, (len(kept), 1)))
    encoded = []
    for index, row in enumerate(kept[:, 6].astype(int)):
        plane = np.tensordot(tensors[COEFFICIENTS][row], planes, 1) if kind == "prototypes" else planes[row]
        left, top = geometry.start[index]
        encoded.append(encode_cropped(_paint(plane, geometry, index).T, left, top, *placement[:2]))
    return encoded


def _locate(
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


def _paint(plane: NDArray[np.float32], geometry: MaskGeometry, index: int) -> NDArray[np.bool_]:
    """The mask inside its window, as [columns, rows]."""
    values = np.pad(plane.T, 1, "constant" if geometry.zero_border else "edge")
    for axis in (0, 1):
        pixels = np.arange(geometry.start[index, axis], geometry.stop[index, axis], dtype=np.float32)
        at = pixels * geometry.scale[index, axis] + geometry.shift[index, axis]
        before = np.floor(at)
        weight = np.expand_dims(at - before, 1 - axis)
        cell = before.astype(np.intp) + 1
        low, high = values.take(cell, axis, mode="clip"), values.take(cell + 1, axis, mode="clip")
        values = low + (high - low) * weight
    return values > geometry.threshold
