"""Oriented boxes: centre x, y, width, height, and an angle in radians from +x towards +y."""

import numpy as np
from numpy.typing import NDArray

_SIGNS = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]], np.float32)


def corners(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """The [N,4,2] corners of [N,5] oriented boxes, in order around each box."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    axes = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2) * boxes[:, 2:4, None] / 2
    return np.asarray(boxes[:, None, :2] + _SIGNS @ axes, np.float32)
