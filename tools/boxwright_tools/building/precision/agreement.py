"""How closely two models' detections agree, with no labels.

AP against the reference's boxes would not do: it is blind to scores that all sink below the threshold.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from boxwright.pipeline.detection import Found
from boxwright_client import contract, oriented
from boxwright_client.contract import SCORED_DETECTIONS, Thresholds

_Floats = NDArray[np.float32]
CONFIDENT = Thresholds().score_threshold
# Detections down to here can be partners, so that a score that just crosses CONFIDENT costs little.
FAINTEST = 0.05
_LEAST_OVERLAP = 0.5
# A class whose score is this near the best one's may win by rounding alone.
_TIE = 0.9


def field_overlap(first: Found, row: int, second: Found, column: int) -> float:
    """That of the field which differs most."""
    sides = first.boxes[row, 2:] - first.boxes[row, :2] + second.boxes[column, 2:] - second.boxes[column, :2]
    size = max(1.0, float(sides.mean()) / 2)
    overlaps = (
        _MEASURES[name](values[row], second.fields[name][column], size)
        for name, values in first.fields.items()
    )
    return min(overlaps, default=1.0)


def _closeness(first: _Floats, second: _Floats, size: float) -> _Floats:
    """For each pair of points. A box that moved as far would lose as much IoU."""
    closeness: _Floats = (1 - 2 * np.linalg.norm(first - second, axis=-1) / size).clip(0)
    return closeness


def _keypoints(first: _Floats, second: _Floats, size: float) -> float:
    """Each point weighs as its confidence, since the place of one that is hidden is not trained."""
    shared = np.minimum(first[:, 2], second[:, 2]) * _closeness(first[:, :2], second[:, :2], size)
    total = np.maximum(first[:, 2], second[:, 2]).sum()
    return float(shared.sum() / total) if total else 1.0


def _oriented_boxes(first: _Floats, second: _Floats, size: float) -> float:
    """By corners, from whichever comes first: ProbIoU is blind to the angle of a square."""
    ours, theirs = oriented.corners(np.stack([first, second]))
    return max(float(_closeness(ours, np.roll(theirs, turn, axis=0), size).mean()) for turn in range(4))


# By output. Each takes the two values, and the mean side of their boxes.
_MEASURES = {contract.DET_KEYPOINTS: _keypoints, contract.DET_ORIENTED: _oriented_boxes}


def thresholds(classifies: bool) -> Thresholds:
    """Those of the results to compare. A classifier has a top class however low it scores."""
    return Thresholds(0 if classifies else FAINTEST, max_detections=SCORED_DETECTIONS)


def confident_count(found: Found, classifies: bool = False) -> int:
    return len(found.scores[:1]) if classifies else int((found.scores > CONFIDENT).sum())


def disagreement(pairs: Iterable[tuple[Found, Found]], classifies: bool = False) -> float:
    """From 0, where each picture's two results are the same, to 1, where they share nothing.

    Detections of one class are paired by overlap. A pair shares its lower score times its IoU, out of its
    higher score; a detection left alone shares none of its score. Only those with a confident score count.
    Masks and fields take the IoU's place where they differ more. A classifier loses at least the share of
    pictures whose top class changes.
    """
    pairs = list(pairs)
    shared, total = np.sum([_shared_and_total(*pair) for pair in pairs], axis=0)
    loss = float(1 - shared / total) if total else 0.0
    return max(loss, float(np.mean([_top_class_differs(*pair) for pair in pairs]))) if classifies else loss


def _top_class_differs(reference: Found, other: Found) -> bool:
    tied = reference.class_ids[reference.scores >= _TIE * reference.scores.max(initial=0)]
    return len(tied) > 0 and not np.isin(other.class_ids[:1], tied).any()


def _shared_and_total(first: Found, second: Found) -> tuple[float, float]:
    overlaps = _box_overlaps(first, second) * (first.class_ids[:, None] == second.class_ids)
    lower = np.minimum.outer(first.scores, second.scores)
    alone_first, alone_second = first.scores.copy(), second.scores.copy()
    shared = total = 0.0
    rows, columns = np.nonzero((overlaps >= _LEAST_OVERLAP) & (lower > FAINTEST))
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
                    field_overlap(first, row, second, column),
                )
    alone = np.concatenate([alone_first, alone_second])
    return shared, total + float(alone[alone > CONFIDENT].sum())


def _box_overlaps(first: Found, second: Found) -> NDArray[np.float64]:
    def xywh(boxes: NDArray[np.float32]) -> NDArray[np.float64]:
        # The margin lets two boxes that were clipped to the same line overlap.
        return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2] + 1e-3]).astype(np.float64)

    overlaps = coco_mask.iou(xywh(first.boxes), xywh(second.boxes), [0] * len(second.boxes))
    return np.nan_to_num(np.reshape(overlaps, (len(first.boxes), len(second.boxes))))


def _mask_overlap(first: Found, row: int, second: Found, column: int) -> float:
    if first.masks is None or second.masks is None or first.masks[row] == second.masks[column]:
        return 1.0
    one, other = ({"size": first.image_size, "counts": c} for c in (first.masks[row], second.masks[column]))
    return float(coco_mask.iou([one], [other], [0])[0, 0])
