"""Lines and zones, in pixels of the upright picture. Each says how far a point is on its positive side."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import InvalidInputError

Point = tuple[float, float]

_MOST_POINTS = 1000
_FARTHEST = 1e6


@dataclass(frozen=True)
class Line:
    """`Line([x1, y1, x2, y2])`. If it is drawn from left to right, crossing it upwards is forward."""

    coordinates: tuple[float, ...]

    def __init__(self, coordinates: Iterable[float | str]) -> None:
        numbers = _numbers(coordinates)
        if len(numbers) != 4:
            raise InvalidInputError(f"a line is 4 numbers, X1,Y1,X2,Y2, not {len(numbers)}")
        if numbers[:2] == numbers[2:]:
            raise InvalidInputError("a line's two ends must differ")
        object.__setattr__(self, "coordinates", numbers)

    @property
    def forward(self) -> Point:
        """The forward direction, as a step of one pixel straight across the line."""
        x1, y1, x2, y2 = self.coordinates
        length = math.hypot(x2 - x1, y2 - y1)
        return (y2 - y1) / length, (x1 - x2) / length

    def distance(self, point: Point) -> float:
        """The point's distance from the line, positive on the side that a forward crossing leads to."""
        x1, y1, x2, y2 = self.coordinates
        return ((point[0] - x1) * (y2 - y1) - (point[1] - y1) * (x2 - x1)) / math.hypot(x2 - x1, y2 - y1)

    def is_between_ends(self, start: Point, stop: Point) -> bool:
        """Whether a step from one side to the other goes through the line, and not past an end."""
        (x, y), across, down = start, stop[0] - start[0], stop[1] - start[1]
        x1, y1, x2, y2 = self.coordinates
        return ((x1 - x) * down - (y1 - y) * across) * ((x2 - x) * down - (y2 - y) * across) <= 0


@dataclass(frozen=True)
class Zone:
    """`Zone([x1, y1, x2, y2, x3, y3, ...])`: a polygon, whose border is part of it."""

    coordinates: tuple[float, ...]
    _corners: NDArray[np.float32] = field(compare=False, repr=False)

    def __init__(self, coordinates: Iterable[float | str]) -> None:
        numbers = _numbers(coordinates)
        if len(numbers) < 6 or len(numbers) % 2:
            raise InvalidInputError(
                f"a zone is an X and a Y for each of 3 or more corners, not {len(numbers)} numbers"
            )
        corners = np.array(numbers, np.float32).reshape(-1, 2)
        if _crosses_itself(corners.astype(float)):
            raise InvalidInputError("a zone's sides must not cross: list its corners in order around it")
        if not cv2.contourArea(corners):
            raise InvalidInputError("a zone's corners must not all be on one line")
        object.__setattr__(self, "coordinates", numbers)
        object.__setattr__(self, "_corners", corners)

    def distance(self, point: Point) -> float:
        """The point's distance from the border, positive inside the zone."""
        return cv2.pointPolygonTest(self._corners, point, measureDist=True)


def _numbers(coordinates: Iterable[float | str]) -> tuple[float, ...]:
    numbers = []
    for place, value in enumerate(coordinates, 1):
        try:
            numbers.append(float(value))
        except (TypeError, ValueError):
            numbers.append(math.nan)
        # The value is not quoted: a slip in a file of cameras can put a password here.
        if not abs(numbers[-1]) <= _FARTHEST:
            raise InvalidInputError(f"its value number {place} is not a number of pixels")
        if place > 2 * _MOST_POINTS:
            raise InvalidInputError(f"it has more than {_MOST_POINTS:,} points")
    return tuple(numbers)


def _crosses_itself(corners: NDArray[np.float64]) -> bool:
    sides = np.roll(corners, -1, axis=0) - corners
    offsets = corners - corners[:, None]
    turns = sides[:, None, 0] * offsets[..., 1] - sides[:, None, 1] * offsets[..., 0]
    # [i, j]: the ends of side j are on opposite sides of side i.
    straddles = turns * np.roll(turns, -1, axis=1) < 0
    return bool((straddles & straddles.T).any())
