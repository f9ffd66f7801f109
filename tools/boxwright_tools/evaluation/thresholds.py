"""Precision and recall at a score threshold, and the threshold with the best F1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxwright_tools.evaluation.comparison import Mark


class OperatingPoint(NamedTuple):
    """What is kept above `score`. Where nothing is, there is no precision."""

    score: float
    precision: float | None
    recall: float
    f1: float


class Ranking:
    """The detections of one class or of all, best first, against at least one annotated object."""

    def __init__(self, finds: Sequence[Mark], objects: int) -> None:
        ordered = sorted(finds, key=lambda find: -find.score)
        # FP32, so that a threshold keeps here exactly what it keeps in the server.
        self._scores = np.array([find.score for find in ordered], np.float32)
        self._right = np.cumsum([0, *(find.is_paired for find in ordered)])
        self.objects = objects

    def at(self, score: float) -> OperatingPoint:
        kept = np.count_nonzero(self._scores > np.float32(score))
        right = int(self._right[kept])
        precision = right / kept if kept else None
        return OperatingPoint(score, precision, right / self.objects, 2 * right / (kept + self.objects))

    def best(self, floor: float) -> OperatingPoint | None:
        """None if no detection is right. Nothing is known of scores under `floor`."""
        if not self._right[-1]:
            return None
        below = np.append(self._scores[1:], np.float32(0)).clip(min=np.float32(floor))
        f1 = 2 * self._right[1:] / (np.arange(1, len(self._right)) + self.objects)
        # No threshold parts two equal scores.
        last = int(np.argmax(np.where(self._scores > below, f1, -1)))
        return self.at(_short_number_between(below[last], self._scores[last]))


def _short_number_between(dropped: np.float32, kept: np.float32) -> float:
    """Near the middle of the gap, where other pictures' scores are least likely to cross it."""
    middle = (float(dropped) + float(kept)) / 2
    rounded = (round(middle, digits) for digits in range(2, 10))
    return next((number for number in rounded if dropped <= np.float32(number) < kept), float(dropped))
