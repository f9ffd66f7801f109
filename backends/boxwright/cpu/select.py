"""Thresholding and exact, per-class NMS: the reference for `select.cu`."""

import numpy as np
from numpy.typing import NDArray

from boxwright.selection import MOST_ROUNDS
from boxwright_client.contract import Parameters
from boxwright_client.overlap import iou, prob_iou

_Floats = NDArray[np.float32]


def select(
    candidates: _Floats, parameters: Parameters, nms: bool = True, oriented_column: int = 0
) -> NDArray[np.intp]:
    """The row numbers to keep from [A,6+] candidates, best first; of equal scores the earlier row wins.

    A row needs a score above its score threshold, and finite values. It is dropped when its IoU with a
    better kept row of its class is above the IoU threshold. Where rows have an oriented box, from
    `oriented_column` on, it is dropped when its ProbIoU with any better row of its class is, kept or not.
    """
    rows = np.flatnonzero(candidates[:, 4] > np.float32(parameters.score_threshold))
    rows = rows[np.isfinite(candidates[rows]).all(axis=1)]
    if parameters.class_scores:
        scores = np.frombuffer(parameters.class_scores, np.float32)
        rows = rows[(candidates[rows, 5] >= 0) & (candidates[rows, 5] < len(scores))]
        rows = rows[candidates[rows, 4] > scores[candidates[rows, 5].astype(np.intp)]]
    rows = rows[np.argsort(-candidates[rows, 4], kind="stable")]
    if not nms:
        return np.asarray(rows[: parameters.max_detections])
    if oriented_column:
        boxes = candidates[rows, oriented_column : oriented_column + 5]
        return np.asarray(rows[_fast_nms(boxes, candidates[rows, 5], parameters)])
    return np.asarray(rows[_greedy_nms(candidates[rows, :4], candidates[rows, 5], parameters)])


def has_non_finite(candidates: _Floats, parameters: Parameters) -> bool:
    """Whether a NaN or an infinity makes `select` leave out a row that it might otherwise keep."""
    contenders = ~(candidates[:, 4] <= np.float32(parameters.score_threshold))
    return not np.isfinite(candidates[contenders]).all()


def _greedy_nms(boxes: _Floats, classes: _Floats, parameters: Parameters) -> list[int]:
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    while len(kept) < parameters.max_detections and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        alive[rivals[iou(boxes[best], boxes[rivals]) > np.float32(parameters.iou_threshold)]] = False
    return kept


def _fast_nms(boxes: _Floats, classes: _Floats, parameters: Parameters) -> list[int]:
    """A dropped box still suppresses others. These models' published scores use this rule, Ultralytics'."""
    alive = np.ones(len(boxes), bool)
    kept: list[int] = []
    for _ in range(MOST_ROUNDS):
        if len(kept) == parameters.max_detections or not alive.any():
            break
        best = int(alive.argmax())
        rivals = np.flatnonzero(classes == classes[best])
        overlapping = rivals[prob_iou(boxes[best], boxes[rivals]) > np.float32(parameters.iou_threshold)]
        if not (overlapping < best).any():
            kept.append(best)
        alive[overlapping] = alive[best] = False
    return kept
