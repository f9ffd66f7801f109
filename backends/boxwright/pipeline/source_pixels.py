"""Takes kept rows, with their declared fields, from the network's pixels to the source picture's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, to_source, way_back
from boxwright.manifest import KEPT_COLUMNS, Field
from boxwright.workspace import Kept
from boxwright_client import contract

_Floats = NDArray[np.float32]
_NO_FIELDS: Mapping[str, NDArray[Any]] = MappingProxyType({})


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


class Found(NamedTuple):
    """One picture's objects, best first, in source pixels."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    image_size: tuple[int, int]
    masks: list[bytes] | None = None
    fields: Mapping[str, NDArray[Any]] = _NO_FIELDS  # by output name
    cut_short: bool = False  # the model ran out of rows, so there may be more objects


def to_found(
    kept: Kept,
    placement: Placement,
    masks: list[bytes] | None = None,
    fields: Sequence[Field] = (),
    cut_short: bool = False,
) -> Found:
    boxes = to_source(kept[:, :4], placement)
    own = _NO_FIELDS
    if fields:
        own = {
            field.output: _in_source(values, field, placement) for field, values in field_values(kept, fields)
        }
    return Found(boxes, kept[:, 4].copy(), kept[:, 5].astype(np.int32), placement[:2], masks, own, cut_short)


def _in_source(values: NDArray[np.float32], field: Field, placement: Placement) -> NDArray[Any]:
    own: NDArray[Any] = values.astype(contract.FIELDS[field.output].dtype)
    move_to_source(own, field, placement, (0, 0))
    if field.geometry == "points":
        own[..., :2] = own[..., :2].clip(0, (placement.source_width, placement.source_height))
    return own
