"""Finds each label a place inside the picture that no other label has."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = Sequence[int]  # left, top, right, bottom

_MOST_ROWS_AWAY = 3


def touching(edges: NDArray[Any], box: Sequence[float]) -> NDArray[np.intp]:
    """Which of the boxes [4,N] reach into `box`."""
    left, top, right, bottom = box
    reaches = (edges[0] < right) & (edges[1] < bottom) & (edges[2] > left) & (edges[3] > top)
    rows: NDArray[np.intp] = reaches.nonzero()[0]
    return rows


class LabelPlaces:
    def __init__(self, height: int, width: int) -> None:
        self._height, self._width = height, width
        self._taken = np.zeros((4, 64), np.int32)  # unused columns touch nothing
        self._count = 0

    def take(self, place: Box) -> None:
        if self._count == self._taken.shape[1]:
            self._taken = np.hstack([self._taken, np.zeros_like(self._taken)])
        self._taken[:, self._count] = place
        self._count += 1

    def find(self, box: Box, height: int, width: int, objects: NDArray[Any] | None = None) -> Box | None:
        """A free place at `box`, where the label hides none of `objects` [4,N], if there is one.

        With no objects to mind, it may be a few rows away from the box.
        """
        left, top, right, bottom = box
        rows_away = _MOST_ROWS_AWAY if objects is None else 0
        reach = (1 + rows_away) * height
        around = (left - width, top - reach, right + width, bottom + reach)
        labels = self._taken[:, touching(self._taken, around)].T.tolist()
        near = [] if objects is None else objects[:, touching(objects, around)].T.tolist()
        # What a label covers half of, it hides.
        small = [(each, half) for each in near if (half := _overlap(each, each) / 2) < height * width]
        for x, y in _corners(box, height, width, rows_away):
            x, y = max(0, min(x, self._width - width)), max(0, min(y, self._height - height))
            place = (x, y, x + width, y + height)
            is_free = not any(_overlap(place, label) for label in labels)
            if is_free and not any(_overlap(place, each) > half for each, half in small):
                return place
        return None


def _corners(box: Box, height: int, width: int, rows_away: int) -> Iterator[tuple[int, int]]:
    """Where a label's top left corner may go, best first."""
    left, top, right, bottom = box
    for y in (top - height, top, bottom, bottom - height):
        yield left, y
        yield right - width, y
    yield right, top
    yield left - width, top
    for y in range(top + height, bottom - height, height):
        yield left, y
    for rows in range(1, rows_away + 1):
        yield left, top - (rows + 1) * height
        yield left, bottom + rows * height


def _overlap(first: Box, second: Box) -> int:
    if first[0] >= second[2] or second[0] >= first[2] or first[1] >= second[3] or second[1] >= first[3]:
        return 0
    across = min(first[2], second[2]) - max(first[0], second[0])
    return across * (min(first[3], second[3]) - max(first[1], second[1]))
