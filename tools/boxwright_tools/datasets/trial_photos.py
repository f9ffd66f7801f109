"""Pictures for the checks that need real objects."""

from pathlib import Path

import cv2
import numpy as np

from boxwright.manifest import Limits
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import Pixels
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import ValueRange
from boxwright_tools.datasets import sampling
from boxwright_tools.datasets.image_files import list_images

_MOST_FROM_USER = 8
_TILE = (480, 400)  # width, height


def trial_photos(folder: Path | None = None, value_range: ValueRange | None = None) -> list[Pixels]:
    """Our own photos, then a few from `folder`."""
    limits = Limits(value_range=value_range)
    paths = sampling.readable(sampling.spread(list_images(folder), _MOST_FROM_USER), limits) if folder else []
    if folder and not paths:
        raise BoxwrightError(f"none of the images in {folder} can be read")
    return list(sampling.pictures([*PHOTO_FILES, *paths], limits))


def collage() -> Pixels:
    """Our four photos in one picture, for a check in which each run is slow."""
    tiles = [cv2.resize(photo, _TILE, interpolation=cv2.INTER_AREA) for photo in trial_photos()]
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]).astype(np.uint8)
