"""One picture's detections, as callers get them."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.fields import field_values, move_to_source
from boxwright.geometry import Placement, to_source
from boxwright.manifest import Field
from boxwright.workspace import Kept
from boxwright_client import contract


class _Objects(NamedTuple):
    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    image_size: tuple[int, int]
    masks: list[bytes] | None = None


class Found(_Objects):
    """Best first, in source pixels."""

    # By output name. Outside the tuple, which callers unpack into five.
    fields: Mapping[str, NDArray[Any]] = MappingProxyType({})
    cut_short = False  # as `Workspace.cut_short` says


def to_found(
    kept: Kept,
    placement: Placement,
    masks: list[bytes] | None = None,
    fields: Sequence[Field] = (),
    cut_short: bool = False,
) -> Found:
    boxes = to_source(kept[:, :4], placement)
    found = Found(boxes, kept[:, 4].copy(), kept[:, 5].astype(np.int32), placement[:2], masks)
    if cut_short:
        found.cut_short = True
    if fields:
        found.fields = {
            field.output: _in_source(values, field, placement) for field, values in field_values(kept, fields)
        }
    return found


def _in_source(values: NDArray[np.float32], field: Field, placement: Placement) -> NDArray[Any]:
    own: NDArray[Any] = values.astype(contract.FIELDS[field.output].dtype)
    move_to_source(own, field, placement, (0, 0))
    if field.geometry == "points":
        own[..., :2] = own[..., :2].clip(0, (placement.source_width, placement.source_height))
    return own
