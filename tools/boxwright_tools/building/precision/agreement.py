"""Measures how closely two models' detections agree, with no annotations.

AP against the reference's boxes would not do, because it does not notice when all scores fall together.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from boxwright.pipeline.source_pixels import Found
from boxwright_client import contract, oriented
from boxwright_client.contract import SCORED_DETECTIONS, Parameters
from boxwright_client.overlap import pairwise_iou
from boxwright_tools.building.families.checks.plausibility import CONFIDENT
from boxwright_tools.building.families.task import EMBEDDING_FAMILY, TEXT_FAMILY

_Floats = NDArray[np.float32]
# Detections down to this score can be paired, so that a score that just crosses CONFIDENT costs little.
_FAINTEST = 0.05
_LEAST_OVERLAP = 0.5
# A class whose score is this near the best one's may win by rounding alone.
_TIE = 0.9
_TEXT, _TEXT_SCORES = (contract.answer_output(TEXT_FAMILY, part) for part in ("text", "scores"))


def thresholds(classifies: bool) -> Parameters:
    """The thresholds at which to run both models. A classifier has a top class however low it scores."""
    return Parameters(0 if classifies else _FAINTEST, max_detections=SCORED_DETECTIONS)


def confident_count(found: Found, classifies: bool = False) -> int:
    return len(found.scores[:1]) if classifies else int((found.scores > CONFIDENT).sum())


def disagreement(pairs: Iterable[tuple[Found, Found]], classifies: bool = False) -> float:
    """From 0, where each picture's two results are the same, to 1, where they share nothing.

    Detections of one class are paired by overlap. A pair counts its higher score towards the total, and its
    lower score times its IoU as shared. If its masks or fields overlap less than its boxes, that is used as
    the IoU. A confident detection with no partner counts only towards the total. For a classifier, the result
    is at least the share of pictures whose top class changes.
    """
    pairs = list(pairs)
    shared, total = np.sum([_shared_and_total(*pair) for pair in pairs], axis=0)
    loss = float(1 - shared / total) if total else 0.0
    return max(loss, float(np.mean([_top_class_differs(*pair) for pair in pairs]))) if classifies else loss


def _top_class_differs(reference: Found, other: Found) -> bool:
    tied = reference.class_ids[reference.scores >= _TIE * reference.scores.max(initial=0)]
    return len(tied) > 0 and not np.isin(other.class_ids[:1], tied).any()


def _shared_and_total(first: Found, second: Found) -> tuple[float, float]:
    # The margin lets two boxes that were clipped to the same line overlap.
    overlaps = pairwise_iou(first.boxes, second.boxes, margin=1e-3)
    overlaps *= first.class_ids[:, None] == second.class_ids
    lower = np.minimum.outer(first.scores, second.scores)
    alone_first, alone_second = first.scores.copy(), second.scores.copy()
    shared = total = 0.0
    rows, columns = np.nonzero((overlaps >= _LEAST_OVERLAP) & (lower > _FAINTEST))
    order = np.argsort(-(overlaps * lower)[rows, columns], kind="stable")
    for row, column in zip(rows[order], columns[order], strict=True):
        if alone_first[row] and alone_second[column]:
            alone_first[row] = alone_second[column] = 0
            higher = float(max(first.scores[row], second.scores[column]))
            if higher > CONFIDENT:
                total += higher
                shared += lower[row, column] * min(
                    overlaps[row, column],
                    _mask_overlap(first, row, second, column),
                    _field_overlap(first, row, second, column),
                )
    alone = np.concatenate([alone_first, alone_second])
    return shared, total + float(alone[alone > CONFIDENT].sum())


def _mask_overlap(first: Found, row: int, second: Found, column: int) -> float:
    if first.masks is None or second.masks is None or first.masks[row] == second.masks[column]:
        return 1.0
    one, other = ({"size": first.image_size, "counts": c} for c in (first.masks[row], second.masks[column]))
    return float(coco_mask.iou([one], [other], [0])[0, 0])


def _field_overlap(first: Found, row: int, second: Found, column: int) -> float:
    """How well two detections' fields agree, from 0 to 1. The field that agrees least decides."""
    sides = first.boxes[row, 2:] - first.boxes[row, :2] + second.boxes[column, 2:] - second.boxes[column, :2]
    size = max(1.0, float(sides.mean()) / 2)
    overlaps = [
        _MEASURES[name](values[row], second.fields[name][column], size)
        for name, values in first.fields.items()
        if name in _MEASURES
    ]
    if _TEXT in first.fields and first.fields[_TEXT][row] != second.fields[_TEXT][column]:
        # A character that scores about a half may change by rounding alone.
        surest = max(first.fields[_TEXT_SCORES][row], second.fields[_TEXT_SCORES][column])
        overlaps.append(min(1.0, 2 - 2 * float(surest)))
    return min(overlaps, default=1.0)


def _closeness(first: _Floats, second: _Floats, size: float) -> _Floats:
    """From 1 down to 0 for each pair of points, falling about as the IoU of a box that moved as far."""
    closeness: _Floats = (1 - 2 * np.linalg.norm(first - second, axis=-1) / size).clip(0)
    return closeness


def _keypoints(first: _Floats, second: _Floats, size: float) -> float:
    """Weights each point by its confidence, because training ignores where a hidden point is."""
    shared = np.minimum(first[:, 2], second[:, 2]) * _closeness(first[:, :2], second[:, :2], size)
    total = np.maximum(first[:, 2], second[:, 2]).sum()
    return float(shared.sum() / total) if total else 1.0


def _oriented_boxes(first: _Floats, second: _Floats, size: float) -> float:
    """Compares corners, in the best of four rotations. ProbIoU would not see a square's angle."""
    ours, theirs = oriented.corners(np.stack([first, second]))
    return max(float(_closeness(ours, np.roll(theirs, turn, axis=0), size).mean()) for turn in range(4))


def _vectors(first: _Floats, second: _Floats, _: float) -> float:
    return max(0.0, float(first @ second))


# By output. Each takes the two values, and the mean side of their boxes.
_MEASURES = {
    contract.DET_KEYPOINTS: _keypoints,
    contract.DET_ORIENTED: _oriented_boxes,
    contract.answer_output(EMBEDDING_FAMILY, "vector"): _vectors,
}
