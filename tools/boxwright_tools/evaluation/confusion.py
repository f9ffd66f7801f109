"""What each object was taken for, and what each false find really was."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from boxwright_tools.evaluation.comparison import Comparison, Mark, overlaps

# How often each true class was found as each class. None is no class: a miss, or a find of nothing.
Confusion = Counter[tuple[int | None, int | None]]
_LEAST_OVERLAP = 0.5


class ConfusionCounts(NamedTuple):
    """One image at one score threshold."""

    right: list[Mark]
    missed: list[Mark]
    false: list[Mark]


def tally_images(comparison: Comparison, score: float) -> dict[int, ConfusionCounts]:
    def is_kept(mark: Mark) -> bool:
        return bool(np.float32(mark.score) > np.float32(score))

    tallies: defaultdict[int, ConfusionCounts] = defaultdict(lambda: ConfusionCounts([], [], []))
    for find in filter(is_kept, comparison.finds):
        tally = tallies[find.image]
        (tally.right if find.is_paired else tally.false).append(find)
    for mark in comparison.objects:
        if not is_kept(mark):
            tallies[mark.image].missed.append(mark)
    return dict(tallies)


def confusion_of(tallies: dict[int, ConfusionCounts]) -> Confusion:
    return Counter(pair for tally in tallies.values() for pair in _pairs(tally))


def _pairs(tally: ConfusionCounts) -> Iterator[tuple[int | None, int | None]]:
    """Right answers are paired first, so the diagonal agrees with precision and recall."""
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
