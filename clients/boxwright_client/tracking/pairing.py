"""Finds the boxes that are near tracks, and chooses among the pairs."""

import lap
import numpy as np
from numpy.typing import NDArray

from boxwright_client.tracking.table import Flags, Indices, Table

# The solver's time grows with the square of its table. Up to this side, it is quicker than sparing it.
_SMALL_TABLE = 64


class Strips:
    """Boxes in the order of their group and their x."""

    def __init__(self, groups: Table, x: Table) -> None:
        unordered = _keys(groups, x)
        self._rows = unordered.argsort(kind="stable")
        self._keys = unordered[self._rows]

    def within(self, groups: Table, x: Table, reach: Table | float) -> tuple[Indices, Indices]:
        """Pairs of a place in these arrays, in order, and a box of its group within its reach, across."""
        keys = _keys(groups, x - reach)
        starts = self._keys.searchsorted(keys)
        keys.imag = x + reach
        stops = self._keys.searchsorted(keys)
        counts = stops - starts
        places = np.arange(len(counts)).repeat(counts)
        return places, self._rows[np.arange(len(places)) + (stops - np.add.accumulate(counts))[places]]


def _keys(groups: Table, values: Table) -> NDArray[np.complex128]:
    """They sort by group and then by value, as NumPy sorts complex numbers."""
    keys = groups.astype(np.complex128)
    keys.imag = values
    return keys


def cheapest_pairs(tracks: Indices, rows: Indices, costs: Table) -> tuple[Indices, Indices]:
    """The pairs with the least total cost that use no track or row twice, in the order given.

    Every cost must be below 0.
    """
    by_track, by_row = np.bincount(tracks), np.bincount(rows)
    if np.count_nonzero(by_track) == len(costs) == np.count_nonzero(by_row):
        return tracks, rows
    if (side := max(len(by_track), len(by_row))) <= _SMALL_TABLE:
        is_chosen = _solved(tracks, rows, costs, side)
    else:
        is_chosen = _solved_in_parts(tracks, rows, costs)
    return tracks[is_chosen], rows[is_chosen]


def _solved(tracks: Indices, rows: Indices, costs: Table, side: int) -> Flags:
    square = np.zeros((side, side))  # a pair that costs nothing is no pair
    square[tracks, rows] = costs
    return np.asarray(lap.lapjv(square, return_cost=False)[0][tracks] == rows)


def _solved_in_parts(tracks: Indices, rows: Indices, costs: Table) -> Flags:
    is_chosen, places = np.zeros(len(costs), bool), np.arange(len(costs))
    while len(places) > _SMALL_TABLE:
        # A pair that is worth more than all of its rivals together is in the best choice.
        is_sure = np.bincount(tracks, costs)[tracks] + np.bincount(rows, costs)[rows] > costs * 3.0
        if not np.count_nonzero(is_sure):
            break
        is_chosen[places] = is_sure
        (left,) = (np.bincount(tracks, is_sure)[tracks] + np.bincount(rows, is_sure)[rows] == 0).nonzero()
        places, tracks, rows, costs = places[left], tracks[left], rows[left], costs[left]
    if len(places):
        (tracks, height), (rows, width) = _renumbered(tracks), _renumbered(rows)
        is_chosen[places] = _solved(tracks, rows, costs, max(height, width))
    return is_chosen


def _renumbered(indices: Indices) -> tuple[Indices, int]:
    """The indices numbered again from 0 with no gaps, and how many different ones there are."""
    (used,) = np.bincount(indices).nonzero()
    return used.searchsorted(indices), len(used)
