"""Thresholding and exact, greedy, per-class NMS: the reference for `select.cu`."""

import numpy as np
from numpy.typing import NDArray

from boxwright_client.contract import Thresholds


def select(candidates: NDArray[np.float32], thresholds: Thresholds, nms: bool = True) -> NDArray[np.intp]:
    """The row numbers to keep from [A,6] candidates, best first; of equal scores the earlier row wins.

    A row needs a score above the score threshold and finite values. It is dropped when its IoU with a
    better kept row of its class is above the IoU threshold.
    """
    rows = np.flatnonzero(candidates[:, 4] > np.float32(thresholds.score_threshold))
    rows = rows[np.isfinite(candidates[rows]).all(axis=1)]
    rows = rows[np.argsort(-candidates[rows, 4], kind="stable")]
    if not nms:
        return np.asarray(rows[: thresholds.max_detections])
    boxes, classes = candidates[rows, :4], candidates[rows, 5]
    alive = np.ones(len(rows), bool)
    kept: list[int] = []
    while len(kept) < thresholds.max_detections and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (classes == classes[best]))
        alive[rivals[_iou(boxes[best], boxes[rivals]) > np.float32(thresholds.iou_threshold)]] = False
    return np.asarray(rows[kept])


def has_non_finite(candidates: NDArray[np.float32], thresholds: Thresholds) -> bool:
    """Whether `select` leaves out a row that it might have kept, but for a NaN or an infinity."""
    contenders = ~(candidates[:, 4] <= np.float32(thresholds.score_threshold))
    return not np.isfinite(candidates[contenders]).all()


def _iou(box: NDArray[np.float32], others: NDArray[np.float32]) -> NDArray[np.float32]:
    sides = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    overlap = sides[:, 0] * sides[:, 1]
    areas = (others[:, 2] - others[:, 0]) * (others[:, 3] - others[:, 1])
    with np.errstate(divide="ignore", invalid="ignore"):  # two empty boxes give NaN, which suppresses nothing
        iou: NDArray[np.float32] = overlap / ((box[2] - box[0]) * (box[3] - box[1]) + areas - overlap)
    return iou
