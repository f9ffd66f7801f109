"""The inputs on which a graph is calibrated and checked."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from rich.progress import track

from boxwright_client.pixel_values import Pixels
from boxwright_tools.console import log

Item = TypeVar("Item")


def progress(items: Sequence[Item], doing: str) -> Iterable[Item]:
    if not log.is_terminal:
        log.print(f"{doing} ({len(items)})")
    return track(items, doing, console=log, transient=True, disable=not log.is_terminal)


def made_up_pictures(height: int, width: int) -> list[Pixels]:
    """Saturated blocks, large and small, to excite a network strongly. One picture needs padding."""
    random = np.random.default_rng(0)

    def blocks(side: int, rows: int) -> Pixels:
        colours = random.integers(0, 2, (rows // side + 1, width // side + 1, 3), np.uint8) * np.uint8(255)
        return np.ascontiguousarray(colours.repeat(side, 0).repeat(side, 1)[:rows, :width])

    return [blocks(max(1, width // 8), max(1, height // 2)), blocks(4, height)]
