"""Pairs detections with annotated objects by COCO's rules, in all images and categories at once.

pycocotools gives the same pairs, and is the tests' reference. Its loops take longer than a GPU's detecting.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.intp]
Floats = NDArray[np.float64]
# How much some finds overlap as many objects. Each find comes with all its image's objects of its category.
Overlap = Callable[[Rows, Rows], NDArray[Any]]

THRESHOLDS = np.linspace(0.5, 0.95, 10)
NO_PARTNER = -1
# The least and most area of any object, and of a small, a medium and a large one.
_SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])
_PAIRS_AT_ONCE = 100_000


class Objects(NamedTuple):
    """Annotated objects, as columns. Images and categories are numbered from 0."""

    images: Rows
    categories: Rows
    shapes: Floats  # x, y, width and height, or an oriented box's five numbers
    areas: Floats
    is_crowd: NDArray[np.bool_]
    is_ignored: NDArray[np.bool_]  # it need not be found, and finding it is neither right nor wrong

    def counted(self) -> NDArray[np.bool_]:
        """[size, object]"""
        return of_each_size(self.areas) & ~self.is_ignored


class Finds(NamedTuple):
    """Detections, with the same columns."""

    images: Rows
    categories: Rows
    shapes: Floats
    areas: Floats
    scores: NDArray[np.float32]


class Pairing(NamedTuple):
    ranked: Rows  # the finds that count: by category, and then best first
    places: Rows  # in `ranked`, of those that are near enough to an object to have a partner
    partners: NDArray[np.int32]  # [size, threshold, place]: an object's row, or NO_PARTNER


def of_each_size(areas: Floats) -> NDArray[np.bool_]:
    return np.asarray((areas >= _SIZES[:, :1]) & (areas <= _SIZES[:, 1:]))


def pair(objects: Objects, finds: Finds, overlap: Overlap, most: int) -> Pairing:
    """Only the best `most` finds of a category in an image count. `finds` are sorted by image."""
    categories = 1 + max(objects.categories.max(initial=0), finds.categories.max(initial=0))
    find_groups, object_groups = (each.images * categories + each.categories for each in (finds, objects))
    ranked = np.lexsort((-finds.scores, finds.categories))
    grouped = ranked[np.argsort(finds.images[ranked], kind="stable")]
    grouped = grouped[_ranks(find_groups[grouped]) < most]
    counts = np.zeros(len(ranked), bool)
    counts[grouped] = True
    ranked = ranked[counts[ranked]]

    near, object_rows, overlaps = _near_pairs(grouped, find_groups[grouped], object_groups, overlap)
    contenders, pair_contenders = np.unique(near, return_inverse=True)
    rows = grouped[contenders]
    partners = _choose(objects, _ranks(find_groups[rows]), pair_contenders, object_rows, overlaps)
    places = np.empty(len(counts), np.intp)
    places[ranked] = np.arange(len(ranked))
    return Pairing(ranked, places[rows], partners)


def _starts_of_runs(values: Rows) -> Rows:
    """Where each run of equal values starts. None of them is negative."""
    return np.flatnonzero(np.diff(values, prepend=-1))


def _ranks(groups: Rows) -> Rows:
    """How many come before each in its group."""
    starts = _starts_of_runs(groups)
    return np.asarray(np.arange(len(groups)) - np.repeat(starts, np.diff(starts, append=len(groups))))


def _near_pairs(
    find_rows: Rows, find_groups: Rows, object_groups: Rows, overlap: Overlap
) -> tuple[Rows, Rows, Floats]:
    """The pairs that reach the lowest threshold: places in `find_rows`, objects' rows, and overlaps."""
    by_group = np.argsort(object_groups, kind="stable")
    firsts = np.searchsorted(object_groups[by_group], find_groups)
    counts = np.searchsorted(object_groups[by_group], find_groups, side="right") - firsts
    parts = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0))]
    for start, stop in pairwise([*_starts_of_runs(counts.cumsum() // _PAIRS_AT_ONCE), len(counts)]):
        places = np.repeat(np.arange(start, stop), counts[start:stop])
        object_rows = by_group[firsts[places] + _ranks(places)]
        overlaps = overlap(find_rows[places], object_rows)
        is_near = overlaps >= THRESHOLDS[0]
        parts.append((places[is_near], object_rows[is_near], overlaps[is_near]))
    places, object_rows, overlaps = map(np.concatenate, zip(*parts, strict=True))
    return places, object_rows, overlaps


def _choose(
    objects: Objects, turns: Rows, finds: Rows, object_rows: Rows, overlaps: Floats
) -> NDArray[np.int32]:
    """In its turn, each find takes the free object that it overlaps most, and an ignored one only if it must.

    Finds with the same turn are of different images or categories, so they choose together.
    """
    order = np.lexsort((object_rows, overlaps, finds, turns[finds]))
    counted = objects.counted().T
    is_free = np.ones((len(counted), len(_SIZES), len(THRESHOLDS)), bool)
    partners = np.empty((len(turns), *is_free.shape[1:]), np.int32)
    for start, stop in pairwise([*_starts_of_runs(turns[finds[order]]), len(order)]):
        pairs = order[start:stop]
        rows, firsts = object_rows[pairs], _starts_of_runs(finds[pairs])
        merits = (np.arange(1, len(pairs) + 1)[:, None] + len(pairs) * counted[rows]).astype(np.int32)
        is_open = is_free[rows] & (overlaps[pairs, None, None] >= THRESHOLDS)
        offers = merits[..., None] * is_open
        best = np.maximum.reduceat(offers, firsts)
        partners[finds[pairs[firsts]]] = np.r_[NO_PARTNER, rows, rows][best]
        is_taken = is_open & (offers == np.repeat(best, np.diff(firsts, append=len(pairs)), axis=0))
        is_free[rows] &= ~is_taken | objects.is_crowd[rows, None, None]
    return np.ascontiguousarray(partners.transpose(1, 2, 0))
