"""What a detector gets right and wrong at one score threshold, and the threshold with the best F1."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_tools.evaluation.comparison import Comparison, Mark
from boxwright_tools.evaluation.similarity import overlaps

# How often each true class was found as each class. None is no class: a miss, or a find of nothing.
Confusion = Counter[tuple[int | None, int | None]]
_LEAST_OVERLAP = 0.5


class OperatingPoint(NamedTuple):
    """How good the detections that score above `score` are. If there are none, precision is None."""

    score: float
    precision: float | None
    recall: float
    f1: float


class Ranking:
    """The detections of one class or of all, best first, against at least one annotated object."""

    def __init__(self, scores: NDArray[np.float32], is_right: NDArray[np.bool_], objects: int) -> None:
        order = np.argsort(-scores, kind="stable")
        # FP32, so that a threshold keeps here exactly what it keeps in the server.
        self._scores = scores[order]
        self._right = np.r_[0, is_right[order].cumsum()]
        self.objects = objects

    def at(self, score: float) -> OperatingPoint:
        kept = np.count_nonzero(self._scores > np.float32(score))
        right = int(self._right[kept])
        precision = right / kept if kept else None
        return OperatingPoint(score, precision, right / self.objects, 2 * right / (kept + self.objects))

    def best(self, floor: float) -> OperatingPoint | None:
        """The point with the best F1, or None if no detection is right. No score is under `floor`."""
        if not self._right[-1]:
            return None
        below = np.append(self._scores[1:], np.float32(0)).clip(min=np.float32(floor))
        f1 = 2 * self._right[1:] / (np.arange(1, len(self._right)) + self.objects)
        # No threshold parts two equal scores.
        last = int(np.argmax(np.where(self._scores > below, f1, -1)))
        return self.at(_short_number_between(below[last], self._scores[last]))


def _short_number_between(dropped: np.float32, kept: np.float32) -> float:
    """A round number in the middle of the gap, where other pictures' scores are least likely to cross it."""
    middle = (float(dropped) + float(kept)) / 2
    rounded = (round(middle, digits) for digits in range(2, 10))
    return next((number for number in rounded if dropped <= np.float32(number) < kept), float(dropped))


class ConfusionCounts(NamedTuple):
    """One image's right, missed and false objects, at one score threshold."""

    right: list[Mark]
    missed: list[Mark]
    false: list[Mark]


def tally_images(comparison: Comparison, score: float) -> dict[int, ConfusionCounts]:
    objects, finds = comparison.objects, comparison.finds
    tallies: defaultdict[int, ConfusionCounts] = defaultdict(lambda: ConfusionCounts([], [], []))
    for find in finds.chosen(finds.scores > np.float32(score)):
        tally = tallies[find.image]
        (tally.right if find.is_paired else tally.false).append(find)
    for mark in objects.chosen(objects.scores <= np.float32(score)):
        tallies[mark.image].missed.append(mark)
    return dict(tallies)


def confusion_of(tallies: dict[int, ConfusionCounts]) -> Confusion:
    return Counter(pair for tally in tallies.values() for pair in _pairs(tally))


def _pairs(tally: ConfusionCounts) -> Iterator[tuple[int | None, int | None]]:
    """Pairs of the true and the found class. Right ones come first, so that they agree with the recall."""
    yield from ((mark.category_id, mark.category_id) for mark in tally.right)
    finds = sorted(tally.false, key=lambda find: -find.score)
    free = np.ones(len(tally.missed), bool)
    rows = overlaps([find.shape for find in finds], [mark.shape for mark in tally.missed])
    for find, row in zip(finds, rows, strict=True):
        if (row * free).max(initial=0) >= _LEAST_OVERLAP:
            nearest = int((row * free).argmax())
            free[nearest] = False
            yield tally.missed[nearest].category_id, find.category_id
        else:
            yield None, find.category_id
    yield from ((tally.missed[place].category_id, None) for place in np.flatnonzero(free))
