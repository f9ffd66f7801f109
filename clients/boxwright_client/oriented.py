"""Oriented boxes: centre x, y, width, height, and an angle in radians from +x towards +y."""

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)
_TINY = np.float32(1e-7)


def corners(boxes: _Floats) -> _Floats:
    """[N,5] to [N,4,2], in order around each box."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    axes = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2) * boxes[:, 2:4, None] / 2
    return np.asarray(boxes[:, None, :2] + _SIGNS @ axes, np.float32)


def prob_iou(first: _Floats, second: _Floats) -> _Floats:
    """The overlap of boxes [...,5] that broadcast together: one minus their Gaussians' Hellinger distance."""
    (xx1, yy1, xy1, root1), (xx2, yy2, xy2, root2) = _covariance(first), _covariance(second)
    xx, yy, xy = xx1 + xx2, yy1 + yy2, xy1 + xy2
    dx, dy = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    determinant = np.maximum(xx * yy - xy * xy, 0)
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * (determinant + _TINY))
    unlike = np.log(determinant / (4 * root1 * root2 + _TINY) + _TINY) / 2
    overlap: _Floats = 1 - np.sqrt(1 - np.exp(-np.clip(apart + unlike, _TINY, 100)) + _TINY)
    return overlap


def _covariance(boxes: _Floats) -> tuple[_Floats, _Floats, _Floats, _Floats]:
    """Its three terms, and the root of its determinant."""
    along, across = boxes[..., 2] ** 2 / 12, boxes[..., 3] ** 2 / 12
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    return (
        along * cos * cos + across * sin * sin,
        along * sin * sin + across * cos * cos,
        (along - across) * cos * sin,
        np.sqrt(along * across),
    )
