"""Resizing and padding: the reference for `letterbox.cu`."""

import cv2
import numpy as np
from PIL import Image

from boxwright.geometry import place
from boxwright.manifest import Recipe
from boxwright.pictures import Pixels


def letterbox(rgb: Pixels, recipe: Recipe) -> Pixels:
    placement = place(recipe, rgb.shape[0], rgb.shape[1])
    size = (placement.width, placement.height)
    if recipe.interpolation == "antialiased":
        resized = np.asarray(Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR))
    else:
        method = cv2.INTER_CUBIC if recipe.interpolation == "bicubic" else cv2.INTER_LINEAR
        resized = cv2.resize(rgb, size, interpolation=method)
    left, top, right, bottom = placement.window
    margins = (top, recipe.height - bottom, left, recipe.width - right)
    return np.asarray(cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=recipe.pad), np.uint8)
