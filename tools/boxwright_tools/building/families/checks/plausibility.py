"""Whether decoded candidates could be a detector's boxes and fields, or a classifier's probabilities."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.select import select
from boxwright.manifest import CANDIDATE_COLUMNS, Field
from boxwright_client import oriented
from boxwright_client.contract import Parameters
from boxwright_tools.building.families.checks.photo_runs import ReadingError, Rows
from boxwright_tools.building.families.family import Correction

CONFIDENT = Parameters().score_threshold
# Wider than 0-1, because filler rows may score -1 and some scores are sums. Logits go far beyond it.
SCORE_RANGE = (-1, 2)
# If no coordinate is above this, the boxes are fractions. Those can pass 1 by hanging over an edge.
_LARGEST_FRACTION = 4
# A healthy head has a few boxes with x2 < x1 or y2 < y1. Centres and sizes read as corners have many.
_MOST_INVERTED = 0.3
# Fewer different boxes than this say nothing about how a head covers the picture.
_FEWEST_FOR_SPREAD = 50
# Fields are judged on this many of the best candidates, because training ignores those of weak ones.
_JUDGED = 30
_ROUNDING = 0.01


def scored(runs: Sequence[Rows]) -> Rows:
    """The finite rows of all pictures, without filler."""
    rows = np.concatenate(runs)
    kept: Rows = rows[np.isfinite(rows).all(axis=1) & (rows[:, 4] > 0)]
    return kept


def check_scores_and_classes(runs: Sequence[Rows], class_count: int | None) -> None:
    rows = np.concatenate(runs)
    finite = np.isfinite(rows).all(axis=1)
    if finite.mean() < 0.5:
        raise ReadingError(
            f"{1 - finite.mean():.0%} of the candidates hold NaN or infinity, so the weights are damaged, "
            "or the outputs are not in this family's form"
        )
    low, high = rows[finite, 4].min(), rows[finite, 4].max()
    if low < SCORE_RANGE[0] or high > SCORE_RANGE[1]:
        raise ReadingError(
            f"scores run from {low:.3g} to {high:.3g}, not from 0 to 1, so they are logits, "
            "or the columns are in another order"
        )
    classes = scored(runs)[:, 5]
    wrong = classes[(classes % 1 != 0) | (classes < 0) | (classes >= (class_count or np.inf))]
    if wrong.size:
        limit = f" to {class_count - 1}" if class_count else ""
        raise ReadingError(
            f"a class id is {wrong[0]:.4g}, not a whole number from 0{limit}, so that column holds "
            "something else, such as a score"
        )


def check_form(rows: Rows, dense: bool) -> None:
    """Raises unless the boxes are corners, in pixels."""
    if not len(rows):
        return
    near, far = rows[:, :2], rows[:, 2:4]
    if (largest := np.abs(rows[:, :4]).max()) <= _LARGEST_FRACTION:
        raise ReadingError(
            f"no coordinate is above {largest:.3g}, so the boxes are not in pixels", Correction.FRACTIONS
        )
    if (inverted := (far < near).any(axis=1).mean()) > _MOST_INVERTED:
        raise ReadingError(
            f"{inverted:.0%} of the boxes have x2 < x1 or y2 < y1, so they are not corners",
            Correction.CENTRES,
        )
    if dense and _is_varied(rows) and (far - near > (near + far) / 2).all(axis=1).mean() > 0.9:
        raise ReadingError(
            "nearly every box is wider and taller than its distance from the origin, so corners were taken "
            "for a centre and a size",
            Correction.CORNERS,
        )


def check_spread(rows: Rows, size: tuple[int, int], dense: bool) -> None:
    """Raises unless the boxes lie on the picture. A dense head's must also be spread across it."""
    if not len(rows):
        return
    sides = np.array(size[::-1])
    centres = (rows[:, :2] + rows[:, 2:4]) / 2 / sides
    astray = (np.abs(centres - 0.5) > 0.75) | (rows[:, 2:4] - rows[:, :2] > 4 * sides)
    if (share := astray.any(axis=1).mean()) > 0.5:
        raise ReadingError(
            f"{share:.0%} of the boxes lie far outside the {size[0]}x{size[1]} input, so they were decoded "
            "twice, or are in other units"
        )
    span = np.diff(np.percentile(centres, [1, 99], axis=0), axis=0).min()
    if dense and _is_varied(rows) and span < 0.25:
        raise ReadingError(
            f"the boxes' centres cover only {span:.0%} of a side of the picture, so the head is not decoded, "
            "or its boxes are in other units"
        )


def check_duplicates(runs: Sequence[Rows], oriented_column: int) -> None:
    """Raises if a head that should need no NMS repeats most of its boxes. A few repeats are normal."""
    everything = Parameters(CONFIDENT, max_detections=len(runs[0]))
    before, after = (
        sum(len(select(rows, everything, nms, oriented_column)) for rows in runs) for nms in (False, True)
    )
    if before > 2 * after:
        raise ReadingError(f"{before - after} of {before} detections repeat another", Correction.NMS)


def is_crowded(runs: Sequence[Rows]) -> bool:
    """Whether most candidates are confident. In a trained detector, most are background."""
    return len(runs[0]) >= _FEWEST_FOR_SPREAD and bool((np.concatenate(runs)[:, 4] > CONFIDENT).mean() > 0.5)


def _is_varied(rows: Rows) -> bool:
    return len(np.unique(rows[:, 0] + np.pi * rows[:, 1].astype(np.float64))) >= _FEWEST_FOR_SPREAD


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


def check_class_scores(runs: Sequence[Rows]) -> str:
    """Raises unless a classifier's scores are probabilities. Returns a note for the user."""
    scores = np.stack([rows[:, 4] for rows in runs])
    if not np.isfinite(scores).all():
        raise ReadingError("its scores hold NaN or infinity, so the weights are damaged")
    if (low := scores.min()) < 0 or scores.max() > 1.001:
        raise ReadingError(f"its scores run from {low:.3g} to {scores.max():.3g}, not from 0 to 1")
    if (scores == scores[0]).all():
        return (
            f"warning: it gives the same scores for all {len(runs)} trial pictures. If they are not all one "
            "class to it, see --mean and --std. --check-images DIR checks it on your own pictures."
        )
    best = scores.max(axis=1)
    return f"Checked on {len(runs)} pictures, whose best classes score {best.min():.2f} to {best.max():.2f}."
