"""How much boxes overlap.

An upright box is x1, y1, x2, y2. An oriented box is its centre's x and y, its width, its height, and an angle
in radians from +x towards +y. Arrays of boxes broadcast together, and results keep their dtype.

The CUDA kernel `select.cu` does the same arithmetic in the same order, so change the two together.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Floats = NDArray[np.float32]
_TINY = np.float32(1e-7)


def area(boxes: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def shared_area(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return np.asarray(np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0))


def iou(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Intersection over union of upright boxes, in floating point. An empty box overlaps nothing."""
    shared = shared_area(first, second)
    union = area(first) + area(second) - shared
    return np.asarray(np.divide(shared, union, out=np.zeros(shared.shape, shared.dtype), where=shared > 0))


def pairwise_iou(first: ArrayLike, second: ArrayLike, margin: float = 0.0) -> NDArray[np.float64]:
    """The [N,M] table of IoUs between N boxes and M boxes.

    `margin` is added to every width and height, so that two boxes that were clipped to one line can overlap.
    """
    growth = np.array([0, 0, margin, margin])
    rows, columns = (np.asarray(boxes).reshape(-1, 4) + growth for boxes in (first, second))
    return iou(rows[:, None], columns)


def prob_iou(first: _Floats, second: _Floats) -> _Floats:
    """The overlap of oriented boxes: one minus the Hellinger distance between their Gaussians."""
    (xx1, yy1, xy1, root1), (xx2, yy2, xy2, root2) = _covariance(first), _covariance(second)
    xx, yy, xy = xx1 + xx2, yy1 + yy2, xy1 + xy2
    dx, dy = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    determinant = np.maximum(xx * yy - xy * xy, 0)
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * (determinant + _TINY))
    unlike = np.log(determinant / (4 * root1 * root2 + _TINY) + _TINY) / 2
    overlap: _Floats = 1 - np.sqrt(1 - np.exp(-np.clip(apart + unlike, _TINY, 100)) + _TINY)
    return overlap


def _covariance(boxes: _Floats) -> tuple[_Floats, _Floats, _Floats, _Floats]:
    """The xx, yy and xy terms of each box's covariance, and the square root of its determinant."""
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    return (
        along * cos * cos + across * sin * sin,
        along * sin * sin + across * cos * cos,
        (along - across) * cos * sin,
        np.sqrt(along * across),
    )
