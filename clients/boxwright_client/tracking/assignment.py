"""Chooses among the possible pairs of tracks and boxes."""

import lap
import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def cheapest_pairs(tracks: Indices, rows: Indices, costs: NDArray[np.float64]) -> tuple[Indices, Indices]:
    """Those with the least total cost that use no track or row twice, in their order. Costs are below 0."""
    # Most pairs have no rival, and the solver's time grows with the square of its table.
    is_contested = (np.bincount(tracks)[tracks] + np.bincount(rows)[rows]) > 2
    (contested,) = is_contested.nonzero()
    if not len(contested):
        return tracks, rows
    (down, height), (across, width) = _renumbered(tracks[contested]), _renumbered(rows[contested])
    table = np.zeros((max(height, width),) * 2)  # a pair that costs nothing is no pair
    table[down, across] = costs[contested]
    is_chosen = ~is_contested
    is_chosen[contested] = lap.lapjv(table, return_cost=False)[0][down] == across
    return tracks[is_chosen], rows[is_chosen]


def _renumbered(indices: Indices) -> tuple[Indices, int]:
    """From 0, with no gaps; and how many differ."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in indices.tolist()]), len(numbers)
