"""Finds the boxes that are near tracks, and chooses among the pairs."""

import lap
import numpy as np

from boxwright_client.tracking.table import Indices, Table, keys

# The solver's time grows with the square of its table. Up to this many pairs, it is quicker than sparing it.
_FEW_PAIRS = 40
_BOTH_WAYS = np.array([[-1.0], [1.0]])


class Strips:
    """Boxes in the order of their group and their x."""

    def __init__(self, groups: Table, x: Table) -> None:
        unordered = keys(groups, x)
        self._rows = unordered.argsort(kind="stable")
        self._keys = unordered[self._rows]

    def within(self, groups: Table, x: Table, reach: Table) -> tuple[Indices, Indices]:
        """Pairs of a place in these arrays and a box of its group that is within its reach, across."""
        ends = self._keys.searchsorted(keys(groups, x + reach * _BOTH_WAYS))
        stops = ends[1]
        counts = stops - ends[0]
        places = np.arange(len(counts)).repeat(counts)
        return places, self._rows[np.arange(len(places)) + (stops - counts.cumsum())[places]]


def cheapest_pairs(tracks: Indices, rows: Indices, costs: Table) -> tuple[Indices, Indices]:
    """The pairs with the least total cost that use no track or row twice. Every cost must be below 0."""
    if len(costs) <= _FEW_PAIRS:
        return _solved(tracks, rows, costs)
    chosen = []
    while len(costs) > _FEW_PAIRS:
        # A pair that is worth more than all of its rivals together is in the best choice.
        is_sure = np.bincount(tracks, costs)[tracks] + np.bincount(rows, costs)[rows] > costs * 3.0
        if not np.count_nonzero(is_sure):
            break
        chosen.append((tracks[is_sure], rows[is_sure]))
        is_open = np.bincount(tracks, is_sure)[tracks] + np.bincount(rows, is_sure)[rows] == 0
        tracks, rows, costs = tracks[is_open], rows[is_open], costs[is_open]
    chosen_tracks, chosen_rows = zip(*chosen, _solved(tracks, rows, costs), strict=True)
    return np.concatenate(chosen_tracks), np.concatenate(chosen_rows)


def _solved(tracks: Indices, rows: Indices, costs: Table) -> tuple[Indices, Indices]:
    if len(set(tracks.tolist())) == len(set(rows.tolist())) == len(costs):
        return tracks, rows
    (down, height), (across, width) = _renumbered(tracks), _renumbered(rows)
    square = np.zeros((max(height, width),) * 2)  # a pair that costs nothing is no pair
    square[down, across] = costs
    is_chosen = lap.lapjv(square, return_cost=False)[0][down] == across
    return tracks[is_chosen], rows[is_chosen]


def _renumbered(indices: Indices) -> tuple[Indices, int]:
    """The indices numbered again from 0 with no gaps, and how many different ones there are."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in indices.tolist()]), len(numbers)
