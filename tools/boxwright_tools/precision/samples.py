"""The inputs on which a graph is calibrated and checked."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.progress import track

from boxwright.manifest import Limits
from boxwright.pictures import Pixels, decode_picture
from boxwright_client.errors import InvalidInputError
from boxwright_tools.console import log

Item = TypeVar("Item")


def progress(items: Sequence[Item], doing: str) -> Iterable[Item]:
    if not log.is_terminal:
        log.print(f"{doing} ({len(items)})")
    return track(items, doing, console=log, transient=True, disable=not log.is_terminal)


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


def made_up_pictures(height: int, width: int) -> list[Pixels]:
    """Saturated blocks, large and small, to excite a network strongly. One picture needs padding."""
    random = np.random.default_rng(0)

    def blocks(side: int, rows: int) -> Pixels:
        colours = random.integers(0, 2, (rows // side + 1, width // side + 1, 3), np.uint8) * np.uint8(255)
        return np.ascontiguousarray(colours.repeat(side, 0).repeat(side, 1)[:rows, :width])

    return [blocks(max(1, width // 8), max(1, height // 2)), blocks(4, height)]
