"""Checks a checkpoint's mean and std, which it does not record, against its first batch norm.

That layer remembers the mean and the variance of each first filter's response to the training pictures.
Those give the level and the contrast of the values that the network was fed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from boxwright.manifest import Recipe
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.checks.recipe_choice import flags_of
from boxwright_tools.building.maskrcnn.weights import Weights
from boxwright_tools.console import MultilineError

_FIRST_LAYER, _FIRST_NORM = "backbone.body.conv1", "backbone.body.bn1"
_PATCH_STEP = 11
# Contrast is relative to our photos' under the recipe. With ImageNet's std for the recipe, values from
# 0 to 255 have 57 times as much, and values from 0 to 1 have under a quarter, around a level above 0.
_MOST_CONTRAST, _LEAST_CONTRAST = 12, 0.35
_UNIT_RANGE_LEVELS = (0.05, 0.95)


def check_normalisation(weights: Weights, recipe: Recipe, photos: Sequence[Pixels]) -> None:
    """Raises if the network seems to have been trained on values of another scale than `recipe` gives."""
    if not weights.has(_FIRST_NORM):
        return
    filters = weights.layer(_FIRST_LAYER).weight
    means, variances = weights.statistics(_FIRST_NORM)
    step = 1 if recipe.channel_order == "rgb" else -1
    planes = (photo.transpose(2, 0, 1)[::step] for photo in photos)
    windows = (sliding_window_view(each, filters.shape[1:])[0] for each in planes)
    patches = np.vstack([each[::_PATCH_STEP, ::_PATCH_STEP].reshape(-1, filters[0].size) for each in windows])
    scaled = filters / np.reshape(recipe.std, (3, 1, 1))
    expected = (patches @ scaled.reshape(len(filters), -1).T).var(axis=0)
    if not (alive := expected > 1e-6 * expected.max()).any():
        return
    contrast = np.sqrt(np.median(variances[alive] / expected[alive]))
    gains = filters.sum(axis=(1, 2, 3))
    level = gains @ means / (gains @ gains)
    if contrast > _MOST_CONTRAST:
        scale, flags = "0 to 255", "--mean 0 --std 1"
    elif contrast < _LEAST_CONTRAST and _UNIT_RANGE_LEVELS[0] < level < _UNIT_RANGE_LEVELS[1]:
        scale, flags = "0 to 1", "--mean 0 --std 255"
    else:
        return
    raise MultilineError(
        "a checkpoint does not record its mean and std, and its first batch norm looks trained on values "
        f"from {scale}. Give 255 times the image_mean and image_std that it was trained with. For no "
        "normalisation, and for torchvision's default, those are:",
        flags,
        flags_of(recipe),
    )
