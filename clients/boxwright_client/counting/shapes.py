"""Lines and zones, in pixels of the upright picture. Each says how far a point is on its positive side."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client.class_filter import Classes, ClassScores, format_classes, parse_classes
from boxwright_client.counting.boxes import Point, foot
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError

Size = tuple[int, int]  # width, height
_Place = TypeVar("_Place", bound="Place")

_MOST_POINTS = 1000
_FARTHEST = 1e6


@dataclass(frozen=True)
class Place:
    """A line or a zone. With `classes` it counts only those labels, each once it has passed its own score.

    Without, it counts every object but the parts that a chain's detecting stages find inside others.
    """

    coordinates: tuple[float, ...]
    classes: ClassScores | None = field(hash=False)

    def __init__(self, coordinates: Iterable[float | str], classes: Classes | None) -> None:
        object.__setattr__(self, "coordinates", _numbers(coordinates))
        object.__setattr__(
            self, "classes", None if classes is None else parse_classes(format_classes(classes))
        )

    def admits(self, label: str, score: float, is_part: bool = False) -> bool:
        if self.classes is None:
            return not is_part
        return label in self.classes and score >= (self.classes[label] or 0)

    def scaled(self: _Place, drawn_on: Size, size: Size) -> _Place:
        """The same place in a picture of another size."""
        if drawn_on == size:
            return self
        place, points = copy.copy(self), np.reshape(self.coordinates, (-1, 2)) * size / drawn_on
        object.__setattr__(place, "coordinates", tuple(points.ravel().tolist()))
        vars(place).pop("_corners", None)
        return place


@dataclass(frozen=True)
class Line(Place):
    """`Line([x1, y1, x2, y2])`. If it is drawn from left to right, crossing it upwards is forward."""

    def __init__(self, coordinates: Iterable[float | str], *, classes: Classes | None = None) -> None:
        super().__init__(coordinates, classes)
        if len(numbers := self.coordinates) != 4:
            raise InvalidInputError(f"a line is 4 numbers, X1,Y1,X2,Y2, not {len(numbers)}")
        if numbers[:2] == numbers[2:]:
            raise InvalidInputError("a line's two ends must differ")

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
class Zone(Place):
    """`Zone([x1, y1, x2, y2, x3, y3, ...])`: a polygon, whose border is part of it.

    It gives a `linger` event for an object that has stayed for `linger_seconds`, and a `crowd` event when it
    holds more than `crowd` objects.
    """

    linger_seconds: float | None
    crowd: int | None

    def __init__(
        self,
        coordinates: Iterable[float | str],
        *,
        classes: Classes | None = None,
        linger_seconds: float | None = None,
        crowd: int | None = None,
    ) -> None:
        super().__init__(coordinates, classes)
        if (count := len(self.coordinates)) < 6 or count % 2:
            raise InvalidInputError(
                f"a zone is an X and a Y for each of 3 or more corners, not {count} numbers"
            )
        if _crosses_itself(self._corners.astype(float)):
            raise InvalidInputError("a zone's sides must not cross: list its corners in order around it")
        if not cv2.contourArea(self._corners):
            raise InvalidInputError("a zone's corners must not all be on one line")
        if linger_seconds is not None and not (_is_a(linger_seconds, Real) and 0 < linger_seconds < math.inf):
            raise InvalidInputError("linger_seconds must be a number above 0")
        if crowd is not None and not (_is_a(crowd, Integral) and crowd >= 0):
            raise InvalidInputError("crowd must be a whole number, 0 or more")
        object.__setattr__(self, "linger_seconds", linger_seconds)
        object.__setattr__(self, "crowd", crowd)

    def distance(self, point: Point) -> float:
        """The point's distance from the border, positive inside the zone."""
        return cv2.pointPolygonTest(self._corners, point, True)

    @cached_property
    def _corners(self) -> NDArray[np.float32]:
        return np.array(self.coordinates, np.float32).reshape(-1, 2)


@dataclass(frozen=True)
class Places:
    """One camera's lines, zones and ignored areas, and the size of the picture that they were drawn on."""

    lines: Mapping[str, Line] = field(default_factory=dict)
    zones: Mapping[str, Zone] = field(default_factory=dict)
    ignore: Mapping[str, Zone] = field(default_factory=dict)
    size: Size | None = None

    def __post_init__(self) -> None:
        if self.size is None:
            return
        if len(self.size) != 2 or not all(_is_a(side, Real) and 1 <= side <= _FARTHEST for side in self.size):
            raise InvalidInputError("size is a picture's width and height in pixels, such as [1920, 1080]")
        object.__setattr__(self, "size", tuple(self.size))

    def scaled(self, size: Size) -> "Places":
        """The same places in a picture of this size. Without a `size`, they were drawn on that one."""
        drawn_on = self.size or size

        def fitted(places: Mapping[str, _Place]) -> dict[str, _Place]:
            return {name: place.scaled(drawn_on, size) for name, place in places.items()}

        return Places(fitted(self.lines), fitted(self.zones), fitted(self.ignore), size)

    def without_ignored(self, found: Detections) -> Detections:
        """The objects that stand in no ignored area."""
        if not self.ignore:
            return found
        size = found.image_size[::-1]
        feet, is_ignored = list(map(foot, found.boxes.tolist())), np.zeros(len(found), bool)
        for area in (self if self.size == size else self.scaled(size)).ignore.values():
            is_ignored |= np.array(
                [
                    area.admits(label, score) and area.distance(point) >= 0
                    for point, label, score in zip(feet, found.labels, found.scores.tolist(), strict=True)
                ],
                bool,
            )
        return found[~is_ignored] if is_ignored.any() else found


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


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
