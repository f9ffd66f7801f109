"""Masks at source size, run-length encoded, one box at a time: the reference for `masks.cu`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement
from boxwright.manifest import COEFFICIENTS, MASK_PLANES, PROTOTYPES, MaskKind, Recipe
from boxwright.mask_geometry import MaskGeometry, locate_masks
from boxwright.workspace import Kept
from boxwright_client.rle import encode_cropped


def encode_masks(
    kind: MaskKind, recipe: Recipe, tensors: Mapping[str, NDArray[Any]], kept: Kept, placement: Placement
) -> list[bytes]:
    """`tensors` holds one image's mask tensors, without the batch axis."""
    planes = tensors[PROTOTYPES if kind == "prototypes" else MASK_PLANES]
    geometry = locate_masks(kind, recipe, planes.shape, kept[:, :4], np.tile(placement, (len(kept), 1)))
    encoded = []
    for index, row in enumerate(kept[:, 6].astype(int)):
        plane = np.tensordot(tensors[COEFFICIENTS][row], planes, 1) if kind == "prototypes" else planes[row]
        left, top = geometry.start[index]
        encoded.append(encode_cropped(_paint(plane, geometry, index).T, left, top, *placement[:2]))
    return encoded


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
