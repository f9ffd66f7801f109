"""Takes kept rows, with their declared fields, from the network's pixels to the source picture's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.answers import answer_tensors, fields_end
from boxwright.geometry import Placement, WayBack, to_source, way_back
from boxwright.manifest import KEPT_COLUMNS, Detector, Field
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


def in_picture(
    kept: Sequence[Kept],
    fields: Sequence[Field],
    placements: Sequence[Placement],
    corners: Sequence[tuple[int, int]],
) -> Kept:
    """All the regions' rows, each in the pixels of the picture in which its region has this left and top."""
    moved = np.concatenate(kept)
    regions = [(*placement, *corner, *corner) for placement, corner in zip(placements, corners, strict=True)]
    by_row = np.array(regions, np.float32).repeat(list(map(len, kept)), axis=0)
    way, corner = WayBack.of(by_row), by_row[:, -4:]
    moved[:, :4] = way.take(moved[:, :4]) + corner
    for field, values in field_values(moved, fields):
        x_and_y = np.s_[:, None, :2] if field.geometry == "points" else np.s_[:, :2]
        _move_to_source(values, field, way.origin[x_and_y], way.zoom[x_and_y], corner[x_and_y])
    return moved


def _move_to_source(
    values: _Floats, field: Field, origin: _Floats, zoom: _Floats, corner: _Floats | int = 0
) -> None:
    """In place. The last three arguments each end in an x and a y."""
    if field.geometry != "none":
        values[..., :2] = (values[..., :2] - origin) * zoom + corner
        if field.geometry == "oriented_box":
            _scale_sides(values, zoom[..., 0], zoom[..., 1])


def _scale_sides(boxes: _Floats, zoom_x: _Floats, zoom_y: _Floats) -> None:
    """Rounding the resized picture to whole pixels makes the zoom differ a little between x and y."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    boxes[:, 2] *= np.hypot(cos * zoom_x, sin * zoom_y)
    boxes[:, 3] *= np.hypot(sin * zoom_x, cos * zoom_y)


class Selected(NamedTuple):
    """One picture's result in network pixels. `kept` is valid until the workspace's next batch."""

    kept: Kept
    placement: Placement
    masks: list[bytes] | None
    cut_short: bool = False  # the model ran out of rows, so there may be more objects


class Found(NamedTuple):
    """One picture's objects, best first, in source pixels."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    image_size: tuple[int, int]
    masks: list[bytes] | None = None
    fields: Mapping[str, NDArray[Any]] = _NO_FIELDS  # by output name
    cut_short: bool = False  # the model ran out of rows, so there may be more objects


class RowReader:
    """Reads one model's kept rows."""

    def __init__(self, model: Detector) -> None:
        self._fields, self._answers = model.served_fields, model.served_answers
        self._parent_column = fields_end(model) if model.serves_parents else None

    def found(
        self, kept: Kept, placement: Placement, masks: list[bytes] | None = None, cut_short: bool = False
    ) -> Found:
        boxes, class_ids = to_source(kept[:, :4], placement), kept[:, 5].astype(np.int32)
        own = self._further(kept, placement) if kept.shape[1] > KEPT_COLUMNS else _NO_FIELDS
        return Found(boxes, kept[:, 4].copy(), class_ids, placement[:2], masks, own, cut_short)

    def _further(self, kept: Kept, placement: Placement) -> dict[str, NDArray[Any]]:
        own = {
            field.output: _in_source(values, field, placement)
            for field, values in field_values(kept, self._fields)
        }
        if self._parent_column:
            own[contract.DET_PARENTS] = kept[:, self._parent_column].astype(np.int32)
        own.update(answer_tensors(self._answers, kept))
        return own


def _in_source(values: NDArray[np.float32], field: Field, placement: Placement) -> NDArray[Any]:
    own: NDArray[Any] = values.astype(contract.FIELDS[field.output].dtype)
    way = way_back(placement)
    _move_to_source(own, field, way.origin[:2], way.zoom[:2])
    if field.geometry == "points":
        own[..., :2] = own[..., :2].clip(0, (placement.source_width, placement.source_height))
    return own
