"""Finds each label a place inside the picture that no other label has."""

from bisect import bisect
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


class SparedObjects:
    """Boxes that no label should hide. It is plain Python, since NumPy is slower over so few at a time."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._boxes = sorted(boxes, key=lambda box: box[0] + box[2])
        self._middles = [(box[0] + box[2]) / 2 for box in self._boxes]

    def is_any_hidden(self, place: Box) -> bool:
        """Whether a label here would cover more than half of one, and so its middle."""
        x1, y1, x2, y2 = place
        for left, top, right, bottom in self._boxes[bisect(self._middles, x1) : bisect(self._middles, x2)]:
            if y1 < (top + bottom) / 2 < y2:
                covered = (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
                if 2 * covered > (right - left) * (bottom - top):
                    return True
        return False


class LabelPlaces:
    def __init__(self, height: int, width: int) -> None:
        self._height, self._width = height, width
        self._taken = [0] * height  # a bit for each pixel, so that a look costs the same however many labels

    def take(self, place: Box) -> None:
        left, top, right, bottom = place
        columns = (1 << right) - (1 << left)
        self._taken[top:bottom] = [row | columns for row in self._taken[top:bottom]]

    def find(self, box: Box, height: int, width: int, objects: SparedObjects | None = None) -> Box | None:
        """A free place beside `box`, where a label hides none of `objects`. None if there is none.

        When no objects are given, the place may be a few rows away from the box.
        """
        for x, y in _corners(box, height, width, _MOST_ROWS_AWAY if objects is None else 0):
            x, y = max(0, min(x, self._width - width)), max(0, min(y, self._height - height))
            place, columns = (x, y, x + width, y + height), ((1 << width) - 1) << x
            is_free = not any(map(columns.__and__, self._taken[y : y + height]))
            if is_free and (objects is None or not objects.is_any_hidden(place)):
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
    for y in range(top + height, bottom - height, height)[:_MOST_ROWS_AWAY]:
        yield left, y
    for rows in range(1, rows_away + 1):
        yield left, top - (rows + 1) * height
        yield left, bottom + rows * height
