"""A few readable pictures out of many files."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from boxwright.manifest import Limits
from boxwright.pictures import Pixels, decode_picture
from boxwright_client.errors import InvalidInputError
from boxwright_tools.console import log

Item = TypeVar("Item")


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Up to `most` items, evenly spaced: neighbours in a folder tend to be alike."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def readable(paths: Sequence[Path], limits: Limits) -> list[Path]:
    """The files that the server would accept. The others are counted aloud."""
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
