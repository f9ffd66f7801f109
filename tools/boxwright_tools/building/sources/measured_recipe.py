"""Finds the recipe that gives the same tensor as a framework's own preprocessing.

Each of the many image processors reads its settings in its own way, so it is run rather than read.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.cpu.letterbox import letterbox
from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_tools.datasets.sample_pictures import collage

Preprocess = Callable[[Pixels], NDArray[np.float32]]  # RGB to [3,H,W]

_LARGEST_MARGIN = 0.5  # of the input's side; no classifier crops more away
# Height and width. Between them, these tell apart every rounding of a side and of a crop's offset.
_PROBE_SIZES = ((480, 641), (613, 417), (375, 500), (333, 500), (427, 640), (640, 493))


class MeasuredRecipe(NamedTuple):
    recipe: Recipe
    crop: tuple[int, int]  # the network's size, which is smaller than the recipe's if the picture is cropped
    difference: float  # from the framework's tensor, in grey levels on average


def measure_recipe(preprocess: Preprocess) -> MeasuredRecipe:
    photo = collage()
    pictures = [np.asarray(cv2.resize(photo, size[::-1]), np.uint8) for size in _PROBE_SIZES]
    tensors = [preprocess(picture) for picture in pictures]
    if len({tensor.shape for tensor in tensors}) > 1 or tensors[0].shape[:-2] != (3,):
        raise BoxwrightError("its preprocessing does not give one colour picture of a fixed size")
    plain = _with_values(preprocess, *tensors[0].shape[1:])
    crop = plain.height, plain.width
    order = slice(None, None, 1 if plain.channel_order == "rgb" else -1)
    targets = [(tensor.transpose(1, 2, 0) * plain.std + plain.mean)[..., order] for tensor in tensors]

    def tried(recipe: Recipe, count: int) -> MeasuredRecipe:
        pairs = zip(pictures[:count], targets, strict=False)
        gaps = [np.abs(_cropped(letterbox(rgb, recipe), crop) - target).mean() for rgb, target in pairs]
        return MeasuredRecipe(recipe, crop, float(np.mean(gaps)))

    rough = sorted(_geometries(plain), key=lambda recipe: tried(recipe, 1).difference)[:3]
    return min((tried(each, len(pictures)) for each in _refined(rough)), key=lambda found: found.difference)


def crop_window(size: Sequence[int], crop: Sequence[int]) -> tuple[slice, ...]:
    """The middle of a picture: its rows, and its columns."""
    return tuple(slice((side - kept) // 2, (side + kept) // 2) for side, kept in zip(size, crop, strict=True))


def _cropped(pixels: Pixels, crop: tuple[int, int]) -> Pixels:
    return pixels[crop_window(pixels.shape[:2], crop)]


def _with_values(preprocess: Preprocess, height: int, width: int) -> Recipe:
    """Flat colours show each channel's offset and scale, and which channel is red."""
    black, white, red = (
        preprocess(np.full((height, width, 3), colour, np.uint8))[:, height // 2, width // 2].astype(float)
        for colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0))
    )
    if not (white > black).all():
        raise BoxwrightError("its preprocessing does not scale each channel by a positive number")
    std = 255 / (white - black)
    mean = (-black * std).round(3) + 0.0  # The sum turns -0 into 0.
    return Recipe(
        height=height,
        width=width,
        resize="stretch",
        interpolation="antialiased_bicubic",
        channel_order="rgb" if red[0] > black[0] else "bgr",
        mean=tuple(mean.tolist()),
        std=tuple(std.round(3).tolist()),
    )


def _geometries(plain: Recipe) -> Iterator[Recipe]:
    side = max(plain.height, plain.width)
    for margin in range(int(_LARGEST_MARGIN * side) + 1):
        yield replace(plain, height=plain.height + margin, width=plain.width + margin)
        yield replace(plain, resize="cover", short_side=side + margin, rounding="down")


def _refined(recipes: Sequence[Recipe]) -> Iterator[Recipe]:
    for recipe, interpolation in itertools.product(recipes, ("antialiased", "antialiased_bicubic")):
        if recipe.resize == "stretch":
            yield replace(recipe, interpolation=interpolation)
            continue
        for rounding, placement in itertools.product(("down", "half_even"), ("centre", "centre_half_even")):
            yield replace(recipe, interpolation=interpolation, rounding=rounding, placement=placement)
