"""Slices an object's declared fields out of kept rows, and takes them from network to source pixels."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, way_back
from boxwright.manifest import KEPT_COLUMNS, Field

_Floats = NDArray[np.float32]


def field_values(kept: _Floats, fields: Sequence[Field]) -> Iterator[tuple[Field, _Floats]]:
    """Views of `kept`, each [K, *shape]."""
    start = KEPT_COLUMNS
    for field in fields:
        stop = start + math.prod(field.shape)
        yield field, kept[:, start:stop].reshape(len(kept), *field.shape)
        start = stop


def move_to_source(values: _Floats, field: Field, placement: Placement, corner: tuple[int, int]) -> None:
    """In place. `corner` is the left and top, in the picture, of the region that `placement` is of."""
    if field.geometry != "none":
        origin, zoom, _ = way_back(placement)
        values[..., :2] = (values[..., :2] - origin[:2]) * zoom[:2] + np.array(corner, np.float32)
        if field.geometry == "oriented_box":
            _scale_sides(values, zoom[:2])


def _scale_sides(boxes: _Floats, zoom: _Floats) -> None:
    """Rounding the resized picture to whole pixels makes the zoom differ a little between x and y."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    boxes[:, 2] *= np.hypot(cos * zoom[0], sin * zoom[1])
    boxes[:, 3] *= np.hypot(sin * zoom[0], cos * zoom[1])
