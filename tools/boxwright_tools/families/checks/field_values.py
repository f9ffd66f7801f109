"""Whether the further columns of decoded candidates could be the fields that they are said to be."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import CANDIDATE_COLUMNS, Field
from boxwright_client import oriented
from boxwright_tools.families.checks.fault import ReadingError
from boxwright_tools.families.checks.running import Rows

# Only a candidate that is responsible for an object has its fields trained.
_JUDGED = 30
_ROUNDING = 0.01


def check_fields(rows: Rows, fields: Sequence[Field]) -> None:
    best = rows[np.argsort(-rows[:, 4], kind="stable")[:_JUDGED]]
    start = CANDIDATE_COLUMNS
    for field in fields if len(best) else ():
        stop = start + math.prod(field.shape)
        if check := _CHECKS.get(field.geometry):
            check(best[:, :4], best[:, start:stop].reshape(-1, *field.shape))
        start = stop


def _check_points(boxes: Rows, points: NDArray[np.float32]) -> None:
    confidences = points[..., 2]
    low, high = confidences.min(), confidences.max()
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise ReadingError(
            f"the keypoints' confidences run from {low:.3g} to {high:.3g}, not from 0 to 1, so they are "
            "logits, or each point has only two columns"
        )
    near, far = boxes[:, None, :2], boxes[:, None, 2:]
    # Limbs reach out of a box, but not by much more than its size.
    reach = (far - near).max(axis=2, keepdims=True)
    astray = ((points[..., :2] < near - reach) | (points[..., :2] > far + reach)).any(axis=2)
    if (seen := confidences > 0.5).any() and (share := astray[seen].mean()) > 0.5:
        raise ReadingError(
            f"{share:.0%} of the keypoints lie far from their boxes, so they are not decoded, "
            "or the columns are in another order"
        )


def _check_oriented(boxes: Rows, turned: NDArray[np.float32]) -> None:
    if (angle := np.abs(turned[:, 4]).max()) > 2 * math.tau:
        raise ReadingError(f"an angle is {angle:.3g}, so that column is in degrees, or holds something else")
    if (turned[:, 2:4] < 0).any(axis=1).mean() > 0.5:
        raise ReadingError("most oriented boxes have a negative side, so they are not a centre and a size")
    corners = oriented.corners(turned)
    if np.abs(np.hstack([corners.min(axis=1), corners.max(axis=1)]) - boxes).max() > 1:
        raise ReadingError("the oriented boxes are not cx, cy, w, h, which is the only form that is served")


_CHECKS = {"points": _check_points, "oriented_box": _check_oriented}
