"""Boxes as plain numbers. A counter looks at too few at a time for NumPy to pay."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

Box = Sequence[float]  # x1, y1, x2, y2
Point = tuple[float, float]

_FEW_BOXES = 100  # so few are quicker to look through than to sort


def foot(box: Box) -> Point:
    return (box[0] + box[2]) / 2, box[3]


def holds_centre(box: Box, other: Box) -> bool:
    return box[0] <= (other[0] + other[2]) / 2 <= box[2] and box[1] <= (other[1] + other[3]) / 2 <= box[3]


def overlap(first: Box, second: Box) -> float:
    """Their intersection over their union."""
    (left, top, right, bottom), (x1, y1, x2, y2) = first, second
    # `min` and `max` would take most of the time.
    width = (right if right < x2 else x2) - (left if left > x1 else x1)
    height = (bottom if bottom < y2 else y2) - (top if top > y1 else y1)
    if width <= 0 or height <= 0:
        return 0.0
    shared = width * height
    return shared / ((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared)


class BoxIndex:
    """Finds the boxes that lie over a given one, without comparing it with them all."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.boxes = boxes
        self._rows: Sequence[int] = range(len(boxes))
        self._lefts: list[float] = []
        if len(boxes) > _FEW_BOXES:
            self._rows = sorted(self._rows, key=lambda row: boxes[row][0])
            self._lefts = [boxes[row][0] for row in self._rows]

    def over(self, box: Box, least_overlap: float) -> list[int]:
        """Their rows, in order."""
        # No edge of such a box can be further from ours than this share of our side.
        reach, (left, top, right, bottom) = 1 / least_overlap - 1, box
        across, down = reach * (right - left), reach * (bottom - top)
        x1, x2, y1, y2 = left - across, left + across, top - down, top + down
        boxes, rows = self.boxes, self._rows
        if self._lefts:
            rows = rows[bisect_left(self._lefts, x1) : bisect_right(self._lefts, x2)]
        near = [row for row in rows if y1 <= boxes[row][1] <= y2 and x1 <= boxes[row][0] <= x2]
        return [row for row in sorted(near) if overlap(box, boxes[row]) > least_overlap]
