"""Boxes as plain numbers. A counter looks at too few at a time for NumPy to pay."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

Box = Sequence[float]  # x1, y1, x2, y2
Point = tuple[float, float]


def foot(box: Box) -> Point:
    return (box[0] + box[2]) / 2, box[3]


def holds_centre(box: Box, other: Box) -> bool:
    return box[0] <= (other[0] + other[2]) / 2 <= box[2] and box[1] <= (other[1] + other[3]) / 2 <= box[3]


def overlap(first: Box, second: Box) -> float:
    """Their intersection over their union."""
    (left, top, right, bottom), (x1, y1, x2, y2) = first, second
    width, height = min(right, x2) - max(left, x1), min(bottom, y2) - max(top, y1)
    if width <= 0 or height <= 0:
        return 0.0
    shared = width * height
    return shared / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)


class BoxIndex:
    """Finds the boxes that lie over a given one, without comparing it with them all."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._rows: list[int] = []  # from left to right, once the first search needs them
        self._lefts: list[float] = []
        self._tops: list[float] = []

    def over(self, box: Box, least_overlap: float) -> list[int]:
        """Their rows, in order."""
        boxes = self.boxes
        if not self._rows:
            lefts = [each[0] for each in boxes]
            self._rows = sorted(range(len(boxes)), key=lefts.__getitem__)
            self._lefts, self._tops = sorted(lefts), [each[1] for each in boxes]
        # No edge of such a box can be further from ours than this share of our side.
        reach, (left, top, right, bottom), tops = 1 / least_overlap - 1, box, self._tops
        across, down = reach * (right - left), reach * (bottom - top)
        strip = self._rows[bisect_left(self._lefts, left - across) : bisect_right(self._lefts, left + across)]
        above, below = top - down, top + down
        return sorted(
            [row for row in strip if above <= tops[row] <= below and overlap(box, boxes[row]) > least_overlap]
        )
