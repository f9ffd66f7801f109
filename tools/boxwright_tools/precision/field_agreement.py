"""How alike the fields of two detections of one object are, from 0 to 1, on about the scale of IoU."""

import numpy as np
from numpy.typing import NDArray

from boxwright.pipeline import Found
from boxwright_client import contract, oriented

_Floats = NDArray[np.float32]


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
