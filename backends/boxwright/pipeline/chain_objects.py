"""A batch's objects on their way through a chain: all pictures' rows in one table, in source pixels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Rectangle, Turn
from boxwright.manifest import KEPT_COLUMNS, ChainStage, Field
from boxwright.pipeline.source_pixels import Selected, field_values, in_picture
from boxwright.workspace import DecodedPicture, Kept, Region
from boxwright_client import rle
from boxwright_client.contract import Parameters
from boxwright_client.overlap import area, shared_area

# Two parents' children are one object if they share this much of the smaller box.
_SAME_OBJECT = 0.6


class Child(NamedTuple):
    """What a detecting stage found in one object."""

    row: NDArray[np.float32]  # as that detector keeps it, in source pixels
    owner: int  # its picture
    parent: int  # a row of the table
    is_cut: bool  # by its parent's box
    mask: bytes | None


def without_repeats(children: Sequence[Child]) -> list[Child]:
    """Best first. Of an object seen through several parents, the best whole view stays."""
    rivals: defaultdict[tuple[int, float], list[Child]] = defaultdict(list)
    for child in sorted(children, key=lambda child: (child.is_cut, -child.row[4])):
        rivals[child.owner, float(child.row[5])].append(child)
    kept = []
    for alike in rivals.values():
        if len({child.parent for child in alike}) == 1:
            kept += alike
            continue
        boxes = np.stack([child.row[:4] for child in alike])
        parents, areas = np.array([child.parent for child in alike]), area(boxes)
        is_alive = np.ones(len(alike), bool)
        for at, child in enumerate(alike):
            if is_alive[at]:
                kept.append(child)
                is_same = shared_area(boxes[at], boxes) > _SAME_OBJECT * np.minimum(areas[at], areas)
                is_alive &= ~is_same | (parents == child.parent)
    return sorted(kept, key=lambda child: -child.row[4])


class ChainObjects:
    def __init__(
        self,
        pictures: Sequence[DecodedPicture],
        fields: Sequence[Field],
        columns: int,
        parent_column: int | None,
    ) -> None:
        """The arguments after `pictures` describe a served row."""
        self._pictures, self._fields, self._parent_column = pictures, fields, parent_column
        self.rows = np.zeros((0, columns), np.float32)
        self.owners = np.zeros(0, np.intp)  # each row's picture
        self.cut_short = np.zeros(len(pictures), bool)
        self._masks: list[bytes | None] = []

    def add_first(self, first: Sequence[Selected], fields: Sequence[Field]) -> None:
        counts = [len(each.kept) for each in first]
        kept = np.concatenate([in_picture(each.kept, fields, each.placement, (0, 0)) for each in first])
        self._add(kept, fields, np.repeat(np.arange(len(first)), counts), np.full(len(kept), -1))
        for each in first:
            self._masks += each.masks or [None] * len(each.kept)
        self.cut_short |= [each.cut_short for each in first]

    def add_children(
        self, children: Sequence[Child], stage: ChainStage, first_classes: Sequence[int]
    ) -> None:
        """`children` are best first. The stage's classes start at each picture's own of `first_classes`."""
        owners = np.array([child.owner for child in children], np.intp)
        is_kept = self._within_limit(owners, stage.most_objects)
        children = [child for child, keep in zip(children, is_kept, strict=True) if keep]
        if children:
            kept = np.stack([child.row for child in children])
            kept[:, 5] += np.take(first_classes, owners[is_kept])
            self._add(kept, stage.model.fields, owners[is_kept], np.array([each.parent for each in children]))
            self._masks += [child.mask for child in children]

    def choose(
        self, is_target: NDArray[np.bool_], stage: ChainStage, is_asked: NDArray[np.bool_] | None = None
    ) -> NDArray[np.intp]:
        """The rows that a stage looks at. `is_target` is by row, and `is_asked` by picture."""
        rows = self.rows
        is_chosen = is_target & (rows[:, 2:4] - rows[:, :2] >= 1).all(axis=1)
        chosen = np.flatnonzero(is_chosen if is_asked is None else is_chosen & is_asked[self.owners])
        if len(chosen) <= stage.most_objects:
            return chosen
        chosen = chosen[np.argsort(-rows[chosen, 4], kind="stable")]
        return chosen[self._within_limit(self.owners[chosen], stage.most_objects)]

    def regions(self, rows: NDArray[np.intp], stage: ChainStage) -> list[Region]:
        corners = (self.rows[rows, :4].astype(float) + 0.5).astype(int).tolist()
        regions = [
            Region(self._pictures[owner], Rectangle(left, top, right - left, bottom - top))
            for owner, (left, top, right, bottom) in zip(self.owners[rows].tolist(), corners, strict=True)
        ]
        for field, values in field_values(self.rows, self._fields) if stage.turns_upright else ():
            if field.geometry == "oriented_box":
                is_text = stage.model.task == "text"
                return [_turned(*pair, is_text) for pair in zip(regions, values[rows].tolist(), strict=True)]
        return regions

    def by_picture(
        self, parameters: Sequence[Parameters], want_masks: Sequence[bool]
    ) -> Iterator[tuple[Kept, list[bytes] | None, bool]]:
        """Each picture's rows, its masks, and whether it was cut short."""
        for owner, (asked, want) in enumerate(zip(parameters, want_masks, strict=True)):
            (rows,) = (self.owners == owner).nonzero()
            if asked.hidden_classes:
                rows = rows[~np.isin(self.rows[rows, 5], asked.hidden_classes)]
            rows = rows[: asked.max_detections]
            kept = self.rows[rows]
            if column := self._parent_column:
                places = np.full(len(self.rows) + 1, -1)  # the last is for no parent
                places[rows] = np.arange(len(rows))
                kept[:, column] = places[kept[:, column].astype(np.intp)]
            masks = [self._masks[row] or self._filled_box(row) for row in rows.tolist()] if want else None
            yield kept, masks, bool(self.cut_short[owner])

    def _add(
        self, kept: Kept, fields: Sequence[Field], owners: NDArray[np.intp], parents: NDArray[np.intp]
    ) -> None:
        """An object that lacks a field has points of no confidence, and its box as its oriented box."""
        rows = np.zeros((len(kept), self.rows.shape[1]), np.float32)
        rows[:, :KEPT_COLUMNS] = kept[:, :KEPT_COLUMNS]
        own = {field.output: values for field, values in field_values(kept, fields)}
        for field, values in field_values(rows, self._fields):
            if field.output in own:
                values[tuple(map(slice, own[field.output].shape))] = own[field.output]
            elif field.geometry == "oriented_box":
                values[:, :2], values[:, 2:4] = (kept[:, :2] + kept[:, 2:4]) / 2, kept[:, 2:4] - kept[:, :2]
        if self._parent_column:
            rows[:, self._parent_column] = parents
        self.rows, self.owners = np.concatenate([self.rows, rows]), np.concatenate([self.owners, owners])

    def _within_limit(self, owners: NDArray[np.intp], most: int) -> NDArray[np.bool_]:
        """Which are among the first `most` of their picture. A picture with more is cut short."""
        is_within = np.ones(len(owners), bool)
        for owner in np.flatnonzero(np.bincount(owners) > most):
            is_within[np.flatnonzero(owners == owner)[most:]] = False
            self.cut_short[owner] = True
        return is_within

    def _filled_box(self, row: int) -> bytes:
        """The mask of an object whose detector gives none."""
        left, top, right, bottom = (self.rows[row, :4] + 0.5).astype(int).tolist()
        height, width = self._pictures[self.owners[row]].shape[:2]
        inside = np.ones((max(0, bottom - top), max(0, right - left)), bool)
        return rle.encode_cropped(inside, left, top, height, width)


def _turned(region: Region, box: Sequence[float], is_text: bool) -> Region:
    """Turns an oriented box as little as makes it upright. Text is turned until its long side runs across."""
    x, y, width, height, angle = box
    is_steep = abs(math.sin(angle)) > abs(math.cos(angle))
    if height > width if is_text else is_steep:
        width, height, angle = height, width, angle + math.pi / 2
    angle = math.remainder(angle, math.pi)
    if not angle:
        return region
    # A network may give a box that is far larger than its picture.
    longest = math.hypot(*region.picture.shape[:2])
    across, down = (max(1, round(min(side, longest))) for side in (width, height))
    centre = x - region.area.left, y - region.area.top
    return region._replace(turn=Turn(*centre, math.cos(angle), math.sin(angle), across, down))
