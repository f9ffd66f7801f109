"""Turning, resizing, and padding or cropping: the reference for `upright.cu` and `letterbox.cu`."""

import cv2
import numpy as np
from PIL import Image

from boxwright.geometry import Turn, place
from boxwright.manifest import Recipe
from boxwright_client.pixel_values import Pixels

_OPENCV = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_PILLOW = {"antialiased": Image.Resampling.BILINEAR, "antialiased_bicubic": Image.Resampling.BICUBIC}


def cut_upright(rgb: Pixels, turn: Turn) -> Pixels:
    """Samples an oriented box bilinearly. Past the edges of `rgb`, its last pixels repeat."""
    axes = np.array([[turn.cos, -turn.sin], [turn.sin, turn.cos]])
    first = np.array([turn.x, turn.y]) - 0.5 - axes @ [(turn.width - 1) / 2, (turn.height - 1) / 2]
    matrix, flags = np.column_stack([axes, first]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    size = (turn.width, turn.height)
    return np.asarray(
        cv2.warpAffine(rgb, matrix, size, flags=flags, borderMode=cv2.BORDER_REPLICATE), np.uint8
    )


def letterbox(rgb: Pixels, recipe: Recipe) -> Pixels:
    placement = place(recipe, rgb.shape[0], rgb.shape[1])
    left, top, right, bottom = placement.window
    if recipe.resize == "cover":
        # Only the part that is kept, since a long thin picture would grow huge.
        across, down = rgb.shape[1] / placement.width, rgb.shape[0] / placement.height
        far = (
            min((recipe.width - left) * across, rgb.shape[1]),
            min((recipe.height - top) * down, rgb.shape[0]),
        )
        size, part = (recipe.width, recipe.height), (-left * across, -top * down, *far)
        return np.asarray(Image.fromarray(rgb).resize(size, _PILLOW[recipe.interpolation], part))
    size = (placement.width, placement.height)
    if recipe.interpolation in _PILLOW:
        resized = np.asarray(Image.fromarray(rgb).resize(size, _PILLOW[recipe.interpolation]))
    else:
        resized = cv2.resize(rgb, size, interpolation=_OPENCV[recipe.interpolation])
    margins = (top, recipe.height - bottom, left, recipe.width - right)
    return np.asarray(cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=recipe.pad), np.uint8)
