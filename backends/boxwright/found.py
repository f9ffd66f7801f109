"""One picture's detections, as callers get them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, to_source
from boxwright.workspace import Kept


class Found(NamedTuple):
    """Best first, in source pixels."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int32]
    image_size: tuple[int, int]
    masks: list[bytes] | None = None


def to_found(kept: Kept, placement: Placement, masks: list[bytes] | None = None) -> Found:
    boxes = to_source(kept[:, :4], placement)
    return Found(boxes, kept[:, 4].copy(), kept[:, 5].astype(np.int32), placement[:2], masks)
