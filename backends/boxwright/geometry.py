"""Where a picture lands in the network's input, and the exact way back."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import Recipe

_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "half_even": round,
    "half_up": lambda side: math.floor(side + 0.5),
    # The nudge keeps a side that fills the network from losing a pixel to float error.
    "down": lambda side: math.floor(side + 1e-9),
}


class Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class Turn(NamedTuple):
    """An oriented box that is cut out with its width running across. Its centre is in its region's pixels."""

    x: float
    y: float
    cos: float
    sin: float
    width: int
    height: int


class Placement(NamedTuple):
    """A source picture's size, then the whole-pixel rectangle that it fills in the network's input.

    The rectangle of a picture that is cropped reaches past the input's edges.
    """

    source_height: int
    source_width: int
    height: int
    width: int
    top: int
    left: int

    @property
    def window(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.width, self.top + self.height


_ORIGIN_SIZE_AND_SOURCE = np.array(
    [
        Placement._fields.index(side)
        for x_and_y in (("left", "top"), ("width", "height"), ("source_width", "source_height"))
        for side in 2 * x_and_y
    ]
)


def unmoved(height: int, width: int) -> Placement:
    """The placement for boxes that are already in source pixels."""
    return Placement(height, width, height, width, 0, 0)


@lru_cache(maxsize=4096)
def place(recipe: Recipe, source_height: int, source_width: int) -> Placement:
    if recipe.resize == "stretch":
        return Placement(source_height, source_width, recipe.height, recipe.width, 0, 0)
    if recipe.resize == "fit_height":
        width = min(recipe.width, math.ceil(recipe.height * source_width / source_height))
        return Placement(source_height, source_width, recipe.height, width, 0, 0)
    if recipe.resize == "cover":
        scale = recipe.short_side / min(source_height, source_width)
    else:
        spare = 2 * recipe.margin
        scale = min((recipe.height - spare) / source_height, (recipe.width - spare) / source_width)
    to_whole = _ROUNDINGS[recipe.rounding]
    height = max(1, to_whole(source_height * scale))
    width = max(1, to_whole(source_width * scale))
    if recipe.placement == "top_left":
        return Placement(source_height, source_width, height, width, 0, 0)
    to_offset = round if recipe.placement == "centre_half_even" else math.trunc
    top, left = to_offset((recipe.height - height) / 2), to_offset((recipe.width - width) / 2)
    return Placement(source_height, source_width, height, width, top, left)


def is_too_long(recipe: Recipe, height: int, width: int) -> bool:
    """Whether a `fit_height` recipe squeezes a line of text so much that a reader may lose characters."""
    # PP-OCRv6 reads a line that is squeezed 1.5 times, and drops letters at 1.9.
    return recipe.height * width > 1.5 * recipe.width * height


@lru_cache(maxsize=4096)
def shape_for(recipes: tuple[Recipe, ...], height: int, width: int) -> int:
    """The number of the last, and so smallest, recipe that resizes such a picture as the first does."""
    sizes = [place(recipe, height, width)[2:4] for recipe in recipes]
    return max(number for number, size in enumerate(sizes) if size == sizes[0])


class WayBack(NamedTuple):
    """From a network's pixels to its source's. Each is x, y, x, y: once, or once for each box."""

    origin: NDArray[np.float32]
    zoom: NDArray[np.float32]
    source_size: NDArray[np.float32]

    @classmethod
    def of(cls, placements: NDArray[np.float32]) -> "WayBack":
        """The last axis has a placement's fields."""
        sides = placements.take(_ORIGIN_SIZE_AND_SOURCE, axis=-1)
        return cls(sides[..., :4], sides[..., 8:] / sides[..., 4:8], sides[..., 8:])

    def take(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Map [N,4] corners, clipped to the picture."""
        mapped: NDArray[np.float32] = np.maximum((boxes - self.origin) * self.zoom, 0)
        return np.minimum(mapped, self.source_size)


@lru_cache(maxsize=4096)
def way_back(placement: Placement) -> WayBack:
    return WayBack.of(np.array(placement, np.float32))


def to_source(boxes: NDArray[np.float32], placement: Placement) -> NDArray[np.float32]:
    return way_back(placement).take(boxes)
