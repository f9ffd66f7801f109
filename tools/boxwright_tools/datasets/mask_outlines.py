"""A mask as polygons that cover the same pixels, for formats that hold no bitmaps."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client.masks import Masks

Polygon = NDArray[np.float64]  # [K,2] of x and y, where a pixel's centre is at a half

# How far a simplified outline may stray: in pixels, or as a share of the object's size if that is more.
# No pixel's centre is as near to the outline as the first.
_LEAST_TOLERANCE, _TOLERANCE = 0.3, 0.003
_MOST_BRIDGE_ENDS = 500  # that are tried, of each outline


def outlines(masks: Masks, index: int) -> list[Polygon]:
    """One for each piece. A hole is joined to its piece's edge by a cut of no width."""
    crop, left, top = masks.crop(index)
    if not crop.size:
        return []
    # On a grid twice as fine, an outline runs around the mask's edge pixels, and not through them.
    fine = np.zeros((2 * crop.shape[0] + 1, 2 * crop.shape[1] + 1), np.uint8)
    fine[1::2, 1::2] = crop
    weights = np.array([1, 2, 1], np.float32)
    is_inside = cv2.sepFilter2D(fine, -1, weights, weights, borderType=cv2.BORDER_CONSTANT) >= 2
    contours, (family,) = cv2.findContours(is_inside.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    tolerance = max(_LEAST_TOLERANCE, _TOLERANCE * math.sqrt(np.count_nonzero(crop)))
    rings = [_simplified(contour, 2 * tolerance) / 2 + (left, top) for contour in contours]
    pieces = {place: [ring] for place, ring in enumerate(rings) if family[place, 3] < 0}
    for ring, parent in zip(rings, family[:, 3].tolist(), strict=True):
        if parent >= 0:
            pieces[parent].append(ring)
    return list(map(joined, pieces.values()))


def joined(polygons: Sequence[Polygon]) -> Polygon:
    """One polygon that goes round them all, along bridges that it crosses both ways."""
    whole, *others = sorted(polygons, key=len, reverse=True)
    for other in others:
        steps = [-(-len(each) // _MOST_BRIDGE_ENDS) for each in (whole, other)]
        distances = ((whole[:: steps[0], None] - other[:: steps[1]]) ** 2).sum(axis=2)
        here, there = np.multiply(np.unravel_index(distances.argmin(), distances.shape), steps)
        whole = np.concatenate([whole[: here + 1], other[there:], other[: there + 1], whole[here:]])
    return whole


def _simplified(contour: NDArray[Any], tolerance: float) -> Polygon:
    points = cv2.approxPolyDP(contour, tolerance, closed=True)
    return np.asarray(points if len(points) >= 4 else contour, float).reshape(-1, 2)
