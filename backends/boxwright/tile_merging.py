"""Gathers what each tile of a picture holds, in source pixels, and keeps one box for each object."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from boxwright.fields import field_values, move_to_source
from boxwright.geometry import Placement, Rectangle, to_source
from boxwright.manifest import CANDIDATE_COLUMNS, KEPT_COLUMNS
from boxwright.selection import Selection
from boxwright.tiling import Tile, are_parts, believed
from boxwright.workspace import Kept, Workspace
from boxwright_client import rle
from boxwright_client.contract import MOST_DETECTIONS, Thresholds

# Two tiles' boxes for one object differ more than two of one tile do.
_MOST_IOU = 0.6
# An object lies in up to four tiles of a level, and in a few levels. Weighing no more bounds the merge.
_CANDIDATES_A_DETECTION = 16
# A tile's best boxes may be ones that it cuts through, so it gives more than a small request asks for.
_FEWEST_A_TILE = 100


class TileMerger:
    def __init__(self, workspace: Workspace, selection: Selection, want_masks: bool) -> None:
        most = min(max(selection.max_detections, _FEWEST_A_TILE), MOST_DETECTIONS)
        self.tile_selection = selection._replace(max_detections=most)
        # After `merge`: whether objects may be missing, though the answer is under the request's own limit.
        self.cut_short = False
        self._workspace = workspace
        self._selection = selection
        self._want_masks = want_masks
        self._rows: list[Kept] = []
        self._areas: list[Rectangle] = []  # the tile of each row
        self._masks: list[bytes] = []  # each at the size of its tile

    def add(self, tiles: Sequence[Tile], placements: Sequence[Placement], kept: Sequence[Kept]) -> None:
        """The workspace's present batch."""
        self.cut_short |= max(map(len, kept)) == self.tile_selection.max_detections or any(
            self._workspace.cut_short([self.tile_selection] * len(kept), kept)
        )
        chosen = []
        for tile, placement, rows in zip(tiles, placements, kept, strict=True):
            boxes = to_source(rows[:, :4], placement)
            is_believed = believed(boxes, tile)
            chosen.append(rows[is_believed])
            moved, corner = chosen[-1].copy(), tile.area[:2]
            moved[:, :4] = boxes[is_believed] + corner * 2
            for field, values in field_values(moved, self._workspace.detector.fields):
                move_to_source(values, field, placement, corner)
            self._rows.append(moved)
            self._areas += [tile.area] * len(moved)
        if self._want_masks:  # now, since the next batch overwrites what they are made from
            self._masks += chain.from_iterable(self._workspace.masks(chosen, placements))

    def merge(self, height: int, width: int) -> tuple[Kept, list[bytes] | None]:
        rows, (_, iou_threshold, most) = np.concatenate(self._rows), self._selection[:3]
        best = np.argsort(-rows[:, 4], kind="stable")[: _CANDIDATES_A_DETECTION * max(most, _FEWEST_A_TILE)]
        candidates = rows[best, :CANDIDATE_COLUMNS]
        if column := self._workspace.detector.oriented_column:
            start = column - CANDIDATE_COLUMNS + KEPT_COLUMNS
            candidates = np.hstack([candidates, rows[best, start : start + 5]])
        with_spares = most + max(most // 4, _FEWEST_A_TILE)  # in place of those that prove to be parts
        best = best[
            self._workspace.suppress(candidates, Thresholds(0, min(iou_threshold, _MOST_IOU), with_spares))
        ]
        is_crowded = len(best) == with_spares or len(candidates) < len(rows)
        areas = np.array([self._areas[row] for row in best], np.float32).reshape(-1, 4)
        areas[:, 2:] += areas[:, :2]
        best = best[~are_parts(rows[best], areas)][:most]
        self.cut_short = (self.cut_short or is_crowded) and len(best) < most
        masks = (
            [_in_picture(self._masks[row], self._areas[row], height, width) for row in best.tolist()]
            if self._want_masks
            else None
        )
        return rows[best], masks


def _in_picture(counts: bytes, tile: Rectangle, height: int, width: int) -> bytes:
    crop, left, top = rle.decode_cropped(counts, tile.height, tile.width)
    return rle.encode_cropped(crop, tile.left + left, tile.top + top, height, width)
