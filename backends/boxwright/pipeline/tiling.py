"""Cuts a large picture into tiles, and merges what they hold into one box for each object.

Tiles form a pyramid: each level's are twice as wide as the last's, up to the whole picture. So every object
lies whole in some tile, at a size that the network knows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement, Rectangle, to_source
from boxwright.manifest import CANDIDATE_COLUMNS, KEPT_COLUMNS, Detector
from boxwright.pictures import Picture, stored_size
from boxwright.pipeline.source_pixels import in_picture
from boxwright.refusal import RefusalError
from boxwright.workspace import Kept, Workspace
from boxwright_client import rle
from boxwright_client.contract import MOST_DETECTIONS, Parameters
from boxwright_client.overlap import area, shared_area

MOST_TILES = 2000
# These are shares of a tile's side.
_LEAST_OVERLAP = 0.2
_EDGE = 1 / 640  # a box that comes this near to a cut is taken for part of an object
# And these are shares of a box's area.
_INSIDE, _SEEN_WHOLE, _LEAST_PART = 0.8, 0.95, 0.25
_PAIRED_AT_ONCE = 128
# Two tiles' boxes for one object differ more than two of one tile do.
_MOST_IOU = 0.6
# An object lies in up to four tiles of a level, and in a few levels. Weighing no more bounds the merge.
_CANDIDATES_A_DETECTION = 16
# A tile's best boxes may be ones that it cuts through, so it gives more than a small request asks for.
_FEWEST_A_TILE = 100


class Tile(NamedTuple):
    area: Rectangle
    # A box is believed if it lies within these bounds and is at least this long, in the tile's own pixels.
    bounds: tuple[float, float, float, float]
    least_side: float


def check_tiles(detector: Detector, pictures: Iterable[Picture], tile_size: int) -> None:
    """Refuses what cannot be tiled. It reads only the pictures' headers."""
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
    """Which of [N,4] boxes, in the tile's pixels, are neither cut by it nor seen better in a finer tile."""
    near, far = boxes[:, :2], boxes[:, 2:]
    is_whole = ((near >= tile.bounds[:2]) & (far <= tile.bounds[2:])).all(axis=1)
    return np.asarray(is_whole & ((far - near).max(axis=1) >= tile.least_side))


def are_parts(rows: NDArray[np.float32], areas: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Which boxes are only their tile's share of an object that a better box, from a coarser tile, has whole.

    `rows` is [N,6], best first, and `areas` has their tiles' corners. Both are in source pixels.
    """
    is_part = np.zeros(len(rows), bool)
    tile_sizes = area(areas)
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
    """Where tiles start along one side, evenly spread from end to end."""
    gaps = _count(length, side) - 1
    return [0, *[round(index * (length - side) / gaps) for index in range(1, gaps + 1)]]


class TileMerger:
    def __init__(self, workspace: Workspace, parameters: Parameters, want_masks: bool) -> None:
        most = min(max(parameters.max_detections, _FEWEST_A_TILE), MOST_DETECTIONS)
        self.tile_parameters = parameters._replace(max_detections=most)
        # After `merge`: whether objects may be missing, though the answer is under the request's own limit.
        self.cut_short = False
        self._workspace = workspace
        self._parameters = parameters
        self._want_masks = want_masks
        self._rows: list[Kept] = []
        self._areas: list[Rectangle] = []  # the tile of each row
        self._masks: list[bytes] = []  # each at the size of its tile

    def add(self, tiles: Sequence[Tile], placements: Sequence[Placement], kept: Sequence[Kept]) -> None:
        """Takes in the batch that the workspace has just run."""
        self.cut_short |= max(map(len, kept)) == self.tile_parameters.max_detections or any(
            self._workspace.cut_short([self.tile_parameters] * len(kept), kept)
        )
        chosen = []
        for tile, placement, rows in zip(tiles, placements, kept, strict=True):
            chosen.append(rows[believed(to_source(rows[:, :4], placement), tile)])
            self._areas += [tile.area] * len(chosen[-1])
        corners = [tile.area[:2] for tile in tiles]
        self._rows.append(in_picture(chosen, self._workspace.detector.fields, placements, corners))
        if self._want_masks:  # now, since the next batch overwrites what they are made from
            self._masks += chain.from_iterable(self._workspace.masks(chosen, placements))

    def merge(self, height: int, width: int) -> tuple[Kept, list[bytes] | None]:
        rows, most = np.concatenate(self._rows), self._parameters.max_detections
        best = np.argsort(-rows[:, 4], kind="stable")[: _CANDIDATES_A_DETECTION * max(most, _FEWEST_A_TILE)]
        candidates = rows[best, :CANDIDATE_COLUMNS]
        if column := self._workspace.detector.oriented_column:
            start = column - CANDIDATE_COLUMNS + KEPT_COLUMNS
            candidates = np.hstack([candidates, rows[best, start : start + 5]])
        with_spares = most + max(most // 4, _FEWEST_A_TILE)  # in place of those that prove to be parts
        iou_threshold = min(self._parameters.iou_threshold, _MOST_IOU)
        best = best[self._workspace.suppress(candidates, Parameters(0, iou_threshold, with_spares))]
        is_crowded = len(best) == with_spares or len(candidates) < len(rows)
        areas = np.array([self._areas[row] for row in best], np.float32).reshape(-1, 4)
        areas[:, 2:] += areas[:, :2]
        best = best[~are_parts(rows[best], areas)][:most]
        self.cut_short = (self.cut_short or is_crowded) and len(best) < most
        masks = (
            [mask_in_picture(self._masks[row], self._areas[row], height, width) for row in best.tolist()]
            if self._want_masks
            else None
        )
        return rows[best], masks


def mask_in_picture(counts: bytes, tile: Rectangle, height: int, width: int) -> bytes:
    crop, left, top = rle.decode_cropped(counts, tile.height, tile.width)
    return rle.encode_cropped(crop, tile.left + left, tile.top + top, height, width)
