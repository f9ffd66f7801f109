"""What to measure with: the user's pictures, the numbers in flight, and how long each lasts."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from boxwright.manifest import Limits
from boxwright.pictures import decode_picture
from boxwright_client import Client
from boxwright_client.contract import ANY_PROMPT
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.pixel_values import ValueRange
from boxwright_tools.console import log
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.measuring.perf_analyzer import Load, Measurement

# perf_analyzer reads its whole input at every start, and more pictures would tell nothing new.
_MOST_PICTURES = 500
_MOST_BYTES = 64_000_000
_MOST_CONCURRENCY = 512
# A smaller gain is within the noise of short measurements.
WORTHWHILE_GAIN = 1.05
# Two round trips in each of perf_analyzer's three windows; it fails on a window with no reply.
_ROUND_TRIPS = 6


def read_pictures(folder: Path, value_range: ValueRange | None = None) -> list[bytes]:
    """A folder's first files. One refused request ends a measurement, so bad files are left out."""
    pictures: list[bytes] = []
    size = 0
    for path in list_images(folder):
        if len(pictures) == _MOST_PICTURES or size >= _MOST_BYTES:
            log.print(f"using the first {len(pictures)} images of {folder}")
            break
        content = path.read_bytes()
        try:
            decode_picture(content, Limits(value_range=value_range))
        except InvalidInputError as error:
            log.print(f"leaving out {path}: {error}")
            continue
        pictures.append(content)
        size += len(content)
    if not pictures:
        raise BoxwrightError(f"{folder} holds no image that can be decoded")
    return pictures


def probe(load: Load, picture: bytes) -> tuple[Load, float]:
    """The load, with a prompt if its model needs one, and roughly one client's images a second.

    A wrong address or name gets the client's clear error.
    """
    with Client(load.url) as client:
        classes = ANY_PROMPT if client.describe(load.model).prompting else None
        client.detect(load.model, picture, classes=classes)
        started = time.perf_counter()
        client.detect(load.model, picture, classes=classes)
        rate = 1 / (time.perf_counter() - started)
    return replace(load, parameters={"classes": classes}) if classes else load, rate


def long_enough(load: Load, images_per_second: float) -> Load:
    """Lengthen a load for a model that answers at about this rate."""
    return replace(load, seconds=max(load.seconds, _ROUND_TRIPS * load.concurrency / images_per_second))


def next_concurrency(points: Sequence[Measurement]) -> int | None:
    """Double from one, until two doublings in a row have gained nothing."""
    if not points:
        return 1
    rates = [point.images_per_second for point in points]
    levelled_off = len(rates) > 2 and max(rates[-2:]) < WORTHWHILE_GAIN * max(rates[:-2])
    doubled = 2 * points[-1].concurrency
    return None if levelled_off or doubled > _MOST_CONCURRENCY else doubled
