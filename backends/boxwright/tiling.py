"""Which tiles a large picture is looked at in, and which of a tile's boxes to believe.

Tiles form a pyramid: each level's are twice as wide as the last's, up to the whole picture. So every object
lies whole in some tile, at a size that the network knows.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Rectangle, shared_area
from boxwright.manifest import Detector
from boxwright.pictures import Picture, stored_size
from boxwright.refusal import RefusalError

MOST_TILES = 2000
# These are shares of a tile's side.
_LEAST_OVERLAP = 0.2
_EDGE = 1 / 640  # a box that comes this near to a cut is taken for part of an object
# And these are shares of a box's area.
_INSIDE, _SEEN_WHOLE, _LEAST_PART = 0.8, 0.95, 0.25
_PAIRED_AT_ONCE = 128


class Tile(NamedTuple):
    area: Rectangle
    # Of the boxes to believe, in the tile's own pixels.
    bounds: tuple[float, float, float, float]
    least_side: float


def check_tiles(detector: Detector, pictures: Iterable[Picture], tile_size: int) -> None:
    """From their headers alone."""
    if detector.classifies:
        raise RefusalError(
            "parameter", "tile_size is for detectors, and this model classifies whole pictures"
        )
    for height, width in map(stored_size, pictures):
        sides = _sides(height, width, tile_size)
        if (count := sum(_count(height, side) * _count(width, side) for side in sides)) > MOST_TILES:
            raise RefusalError(
                "too_large",
                f"tile_size {tile_size} cuts this {width}x{height} picture into {count:,} tiles, "
                f"and the limit is {MOST_TILES:,}: use larger tiles",
            )


def tiles_of(height: int, width: int, tile_size: int) -> Iterator[Tile]:
    for side in _sides(height, width, tile_size):
        edge = side * _EDGE
        # What fits in the finer level's overlap lay whole in one of its tiles, and looked larger there.
        least_side = 0 if side == tile_size else side / 2 * (_LEAST_OVERLAP - 2 * _EDGE)
        down, across = min(side, height), min(side, width)
        for top in _starts(height, side):
            for left in _starts(width, side):
                bounds = (
                    edge if left else -math.inf,
                    edge if top else -math.inf,
                    across - edge if left + across < width else math.inf,
                    down - edge if top + down < height else math.inf,
                )
                yield Tile(Rectangle(left, top, across, down), bounds, least_side)


def believed(boxes: NDArray[np.float32], tile: Tile) -> NDArray[np.bool_]:
    """Of [N,4] corners in the tile's pixels."""
    near, far = boxes[:, :2], boxes[:, 2:]
    is_whole = ((near >= tile.bounds[:2]) & (far <= tile.bounds[2:])).all(axis=1)
    return np.asarray(is_whole & ((far - near).max(axis=1) >= tile.least_side))


def are_parts(rows: NDArray[np.float32], areas: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which boxes are only their tile's share of an object that a better box, from a coarser tile, has whole.

    `rows` is [N,6], best first, and `areas` has their tiles' corners. Both are in source pixels.
    """
    is_part = np.zeros(len(rows), bool)
    tile_sizes = shared_area(areas, areas)
    coarser = np.flatnonzero(tile_sizes > tile_sizes.min(initial=np.inf))
    for some in np.array_split(coarser, len(coarser) // _PAIRED_AT_ONCE + 1):
        at, part = np.nonzero((rows[some, 5:6] == rows[:, 5]) & (tile_sizes[some, None] > tile_sizes))
        whole, box = rows[some[at], :4], rows[part, :4]
        shared, seen = shared_area(whole, box), shared_area(whole, areas[part])
        is_inside = (some[at] < part) & (shared > _INSIDE * shared_area(box, box))
        # A small box inside a large one is more likely another object, as in a crowd.
        fills_what_was_cut = (seen < _SEEN_WHOLE * shared_area(whole, whole)) & (shared > _LEAST_PART * seen)
        is_part[part[is_inside & fills_what_was_cut]] = True
    return is_part


def _sides(height: int, width: int, side: int) -> Iterator[int]:
    yield side
    while side < max(height, width):
        yield (side := 2 * side)


def _count(length: int, side: int) -> int:
    return 1 + max(0, math.ceil((length - side) / math.floor(side * (1 - _LEAST_OVERLAP))))


def _starts(length: int, side: int) -> list[int]:
    """Evenly spread, from one end to the other."""
    gaps = _count(length, side) - 1
    return [0, *[round(index * (length - side) / gaps) for index in range(1, gaps + 1)]]
