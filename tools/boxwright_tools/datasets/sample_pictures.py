"""A few readable pictures out of the user's files, or our own photos, for checks that need real objects."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from boxwright.manifest import Limits
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import decode_picture
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.pixel_values import Pixels, ValueRange
from boxwright_tools.console import log
from boxwright_tools.datasets.image_files import list_images

Item = TypeVar("Item")
_MOST_FROM_USER = 8
_TILE = (480, 400)  # width, height


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` items, evenly spaced: neighbours in a folder tend to be alike."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def readable(paths: Sequence[Path], limits: Limits) -> list[Path]:
    """The files that the server would accept. The others are counted on stderr."""
    good, faults = [], []
    for path in paths:
        try:
            decode_picture(path.read_bytes(), limits)
            good.append(path)
        except (InvalidInputError, OSError) as error:
            faults.append(f"{path.name}: {error}")
    if faults:
        log.print(f"skipped {len(faults)} unreadable of {len(paths)} images, such as {faults[0]}")
    return good


def pictures(paths: Iterable[Path], limits: Limits) -> Iterator[Pixels]:
    return (decode_picture(path.read_bytes(), limits) for path in paths)


def trial_photos(folder: Path | None = None, value_range: ValueRange | None = None) -> list[Pixels]:
    """Our own photos, then a few from `folder`."""
    limits = Limits(value_range=value_range)
    paths = readable(spread(list_images(folder), _MOST_FROM_USER), limits) if folder else []
    if folder and not paths:
        raise BoxwrightError(f"none of the images in {folder} can be read")
    return list(pictures([*PHOTO_FILES, *paths], limits))


def collage() -> Pixels:
    """Our four photos in one picture, for a check in which each run is slow."""
    tiles = [cv2.resize(photo, _TILE, interpolation=cv2.INTER_AREA) for photo in trial_photos()]
    return np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]).astype(np.uint8)
