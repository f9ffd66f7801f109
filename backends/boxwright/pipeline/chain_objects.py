"""A batch's objects on their way through a chain: all pictures' rows in one table, in source pixels."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.geometry import Turn
from boxwright.manifest import KEPT_COLUMNS, ChainStage, Field
from boxwright.pipeline.source_pixels import Selected, field_values, in_picture
from boxwright.workspace import DecodedPicture, Kept, Region
from boxwright_client import rle
from boxwright_client.contract import Parameters
from boxwright_client.overlap import area, shared_area

# Two parents' children are one object if they share this much of the smaller box.
_SAME_OBJECT = 0.6
# Two objects show a detector the same things if no edges of theirs differ by more than this share of a side.
_SAME_VIEW = 0.05


class Children(NamedTuple):
    """What a detecting stage found."""

    kept: Kept  # as that detector keeps them, in source pixels
    parents: NDArray[np.intp]  # rows of the table
    masks: list[bytes | None]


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
        own, placements, masks, cut_short = zip(*first, strict=True)
        kept = in_picture(own, fields, placements, [(0, 0)] * len(first))
        self._add(kept, fields, np.arange(len(first)).repeat(list(map(len, own))), -1)
        for rows, its_masks in zip(own, masks, strict=True):
            self._masks += its_masks or [None] * len(rows)
        self.cut_short[:] = cut_short

    def add_children(self, children: Children, stage: ChainStage, first_classes: Sequence[int]) -> None:
        """Best first. The stage's classes start at each picture's own of `first_classes`."""
        owners = self.owners[children.parents]
        weakness, repeats = -children.kept[:, 4], self._repeats(children, owners)
        weakness[repeats] = np.inf
        best = weakness.argsort(kind="stable")[: len(weakness) - len(repeats)]
        best = self._within_limit(best, owners, stage.most_objects)
        kept, owners = children.kept[best], owners[best]
        kept[:, 5] += np.array(first_classes, np.float32)[owners]
        self._add(kept, stage.model.fields, owners, children.parents[best])
        self._masks += [children.masks[at] for at in best.tolist()]

    def choose(self, is_target: NDArray[np.bool_], stage: ChainStage) -> NDArray[np.intp]:
        """The rows that a stage looks at."""
        rows = self.rows
        (chosen,) = (
            is_target & (np.minimum(rows[:, 2] - rows[:, 0], rows[:, 3] - rows[:, 1]) >= 1)
        ).nonzero()
        if len(chosen) <= stage.most_objects:
            return chosen
        best = chosen[(-rows[chosen, 4]).argsort(kind="stable")]
        return self._within_limit(best, self.owners, stage.most_objects)

    def without_twins(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Leaves out each object whose box a better one has too, as when a car is also called a truck."""
        found = sorted(
            zip(self.owners[rows].tolist(), self.rows[rows, :5].tolist(), rows.tolist(), strict=True)
        )
        twins = set()
        for at, (owner, (left, top, right, bottom, score), row) in enumerate(found):
            across, down = _SAME_VIEW * (right - left), _SAME_VIEW * (bottom - top)
            for later in range(at + 1, len(found)):
                its_owner, box, its_row = found[later]
                if its_owner != owner or box[0] > left + across:
                    break
                if abs(box[2] - right) <= across and max(abs(box[1] - top), abs(box[3] - bottom)) <= down:
                    twins.add(row if (box[4], row) > (score, its_row) else its_row)
        return np.array([row for row in rows.tolist() if row not in twins]) if twins else rows

    def regions(self, rows: NDArray[np.intp], stage: ChainStage) -> list[Region]:
        regions = [
            Region(self._pictures[owner], left, top, right - left, bottom - top)
            for owner, (left, top, right, bottom) in zip(
                self.owners[rows].tolist(), self._corners(rows), strict=True
            )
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
        rows_of: list[list[int]] = [[] for _ in parameters]
        for row, owner in enumerate(self.owners.tolist()):
            rows_of[owner].append(row)
        for rows, asked in zip(rows_of, parameters, strict=True):
            if asked.hidden_classes:
                rows[:] = compress(rows, np.isin(self.rows[rows, 5], asked.hidden_classes, invert=True))
            del rows[asked.max_detections :]
        served = [row for rows in rows_of for row in rows]
        kept = self.rows.take(served, axis=0)
        if column := self._parent_column:
            places = {row: place for rows in rows_of for place, row in enumerate(rows)}
            kept[:, column] = [places.get(parent, -1) for parent in kept[:, column].tolist()]
        stop = 0
        for rows, want, cut_short in zip(rows_of, want_masks, self.cut_short.tolist(), strict=True):
            start, stop = stop, stop + len(rows)
            masks = [self._masks[row] or self._filled_box(row) for row in rows] if want else None
            yield kept[start:stop], masks, cut_short

    def _corners(self, rows: NDArray[np.intp] | int) -> Any:
        """Rounded to whole pixels, as lists."""
        return (self.rows[rows, :4].astype(float) + 0.5).astype(int).tolist()

    def _repeats(self, children: Children, owners: NDArray[np.intp]) -> list[int]:
        """Of an object that is seen through several parents, every view but the best whole one."""
        parents, found = children.parents.tolist(), children.kept[:, :6].tolist()
        rivals: defaultdict[tuple[int, float], list[int]] = defaultdict(list)
        for at, (owner, row) in enumerate(zip(owners.tolist(), found, strict=True)):
            rivals[owner, row[5]].append(at)
        # Each parent's children are together.
        mixed = {kind: alike for kind, alike in rivals.items() if parents[alike[0]] != parents[alike[-1]]}
        views = self._corners(children.parents) if mixed else []
        repeats: list[int] = []
        for (owner, _), alike in mixed.items():
            size = self._pictures[owner].shape
            ranks = sorted([(_is_cut(found[at], views[at], size), -found[at][4], at) for at in alike])
            ranked = np.array([at for _, _, at in ranks])
            boxes, its_parents = children.kept[ranked, :4], children.parents[ranked]
            least, is_repeat = _SAME_OBJECT * area(boxes), np.zeros(len(ranked), bool)
            for at in range(len(ranked) - 1):
                if not is_repeat[at]:
                    is_same = shared_area(boxes[at], boxes) > np.minimum(least[at], least)
                    is_repeat |= is_same & (its_parents != its_parents[at])
            repeats += ranked[is_repeat].tolist()
        return repeats

    def _add(
        self, kept: Kept, fields: Sequence[Field], owners: NDArray[np.intp], parents: NDArray[np.intp] | int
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

    def _within_limit(self, best: NDArray[np.intp], owners: NDArray[np.intp], most: int) -> NDArray[np.intp]:
        """Each picture's first `most` of `best`, which are places in `owners`. One with more is cut short."""
        if len(best) > most:
            for owner in np.flatnonzero(np.bincount(owners[best]) > most):
                best = np.delete(best, np.flatnonzero(owners[best] == owner)[most:])
                self.cut_short[owner] = True
        return best

    def _filled_box(self, row: int) -> bytes:
        """The mask of an object whose detector gives none."""
        left, top, right, bottom = self._corners(row)
        height, width = self._pictures[self.owners[row]].shape[:2]
        inside = np.ones((max(0, bottom - top), max(0, right - left)), bool)
        return rle.encode_cropped(inside, left, top, height, width)


def _is_cut(box: Sequence[float], view: Sequence[int], size: Sequence[int]) -> bool:
    """Whether a box touches an edge of its parent's that is no edge of the picture."""
    left, top, right, bottom = view
    return (
        (left > 0 and box[0] < left + 1)
        or (top > 0 and box[1] < top + 1)
        or (right < size[1] and box[2] > right - 1)
        or (bottom < size[0] and box[3] > bottom - 1)
    )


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
    centre = x - region.left, y - region.top
    return replace(region, turn=Turn(*centre, math.cos(angle), math.sin(angle), across, down))
