"""How far an engine's outputs are from ONNX Runtime's: 0 where they are the same, about 1 where unrelated.

Rounding reorders rows of nearly equal score, and changes which of them a TopK keeps. So candidates are paired
by likeness, never by position.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, COEFFICIENTS, MASK_PLANES

Arrays = Mapping[str, NDArray[Any]]
_Floats = NDArray[np.float32]

# Each side's best rows look for a partner among many more of the other's.
_BEST_ROWS, _POSSIBLE_PARTNERS = 50, 1000
# ONNX Runtime's sigmoid is an approximation, whose lowest values mean little.
_FAINTEST_SCORE = 1e-4
_SHORTEST_SIDE = 16
# When this many rows score alike, a TopK may keep any of them.
_TIED_ROWS, _TIED_WITHIN = 20, 0.01
_SAME_OBJECT = 0.25
_SMALLEST_VALUE = 1e-3
_MOST_VALUES = 250_000


def detector_differences(expected: Arrays, found: Arrays, candidates: Collection[str]) -> dict[str, float]:
    """Each tensor's difference, for one picture. `candidates` names the tensors that hold rows of boxes."""
    differences = {}
    for name in found.keys() & candidates:
        theirs, ours = expected[name].astype(np.float32), found[name].astype(np.float32)
        rows, partners, costs = _pair(theirs, ours)
        their_rows, _, their_costs = _pair(ours, theirs)
        differences[name] = max(_by_score(theirs[rows], costs), _by_score(ours[their_rows], their_costs))
        paired = (costs < _SAME_OBJECT) & ~_is_tied(theirs, rows)
        rows, partners = rows[paired], partners[paired]
        fields = _row_difference(theirs[rows, CANDIDATE_COLUMNS:], ours[partners, CANDIDATE_COLUMNS:])
        differences[name] = max(differences[name], fields)
        for each in found.keys() & {COEFFICIENTS, MASK_PLANES} if name == CANDIDATES else ():
            differences[each] = _row_difference(expected[each][rows], found[each][partners])
    rest = found.keys() - differences.keys()
    return differences | {name: _dense_difference(expected[name], found[name]) for name in rest}


def tensor_differences(expected: Arrays, found: Arrays, ranks: bool) -> dict[str, float]:
    """Each output's difference. Where the graph `ranks` values, as TopK and NMS do, order is ignored."""
    measure = _unordered_difference if ranks else _dense_difference
    return {name: measure(np.atleast_1d(expected[name]), np.atleast_1d(found[name])) for name in found}


def _best(rows: _Floats, count: int) -> NDArray[np.intp]:
    usable = np.flatnonzero((rows[:, 4] > 0) & np.isfinite(rows[:, :CANDIDATE_COLUMNS]).all(axis=1))
    return np.asarray(usable[np.argsort(-rows[usable, 4], kind="stable")[:count]])


def _pair(first: _Floats, second: _Floats) -> tuple[NDArray[np.intp], NDArray[np.intp], _Floats]:
    """The best rows of `first`, the likest row of `second` for each, and how unlike they are, up to 1."""
    rows, others = _best(first, _BEST_ROWS), _best(second, _POSSIBLE_PARTNERS)
    if not (len(rows) and len(others)):
        return rows, rows, np.ones(len(rows), np.float32)
    ours, theirs = first[rows, None, :CANDIDATE_COLUMNS], second[None, others, :CANDIDATE_COLUMNS]
    apart = np.abs(ours - theirs)
    sides = np.maximum(np.abs(ours[..., 2:4] - ours[..., :2]).max(axis=2), _SHORTEST_SIDE)
    elsewhere = apart[..., :4].max(axis=2) / sides + (apart[..., 5] > 0.5)
    elsewhere[_is_tied(first, rows)] = 0
    costs = apart[..., 4] / (np.maximum(ours[..., 4], theirs[..., 4]) + _FAINTEST_SCORE) + elsewhere
    return rows, others[costs.argmin(axis=1)], costs.min(axis=1).clip(max=1)


def _is_tied(candidates: _Floats, rows: NDArray[np.intp]) -> NDArray[np.bool_]:
    scores, own = np.sort(candidates[:, 4]), candidates[rows, 4]
    low, high = (np.searchsorted(scores, own * (1 + way * _TIED_WITHIN)) for way in (-1, 1))
    return np.asarray(high - low >= max(2, min(_TIED_ROWS, len(scores))))


def _by_score(rows: _Floats, costs: _Floats) -> float:
    return float(rows[:, 4] @ costs / (rows[:, 4].sum() + _BEST_ROWS * _FAINTEST_SCORE))


def _row_difference(expected: NDArray[Any], found: NDArray[Any]) -> float:
    """Each column counts alike, be it pixels or a probability. The median forgives a wrongly paired row."""
    if not expected.size:
        return 0.0
    theirs, ours = (
        np.nan_to_num(each.reshape(len(each), -1), posinf=0, neginf=0) for each in (expected, found)
    )
    scales = np.abs(theirs).mean(axis=0) + 50 * _SMALLEST_VALUE
    return float(np.median((np.abs(ours - theirs) / scales).clip(max=1).mean(axis=1)))


def _dense_difference(expected: NDArray[Any], found: NDArray[Any]) -> float:
    if expected.shape != found.shape:
        return 1.0
    theirs, ours = expected.ravel(), found.ravel()
    if theirs.size > _MOST_VALUES:
        some = np.random.default_rng(0).integers(theirs.size, size=_MOST_VALUES)
        theirs, ours = theirs[some], ours[some]
    if theirs.dtype.kind != "f":  # the outcomes of choices, one of which may be close
        return max(0, int((theirs != ours).sum()) - 1) / max(1, theirs.size)
    finite = np.isfinite(theirs)
    if not finite.any():
        return 0.0
    theirs, ours = theirs[finite].astype(np.float64), ours[finite].astype(np.float64)
    sizes = np.abs(theirs)
    apart = np.where(np.isfinite(ours), np.abs(ours - theirs), sizes + sizes.mean() + 1)
    # `overall` follows the large values, such as a YOLO's boxes. `typical` follows the many small ones.
    overall = apart.mean() / (sizes.mean() + _SMALLEST_VALUE)
    typical = (apart / (sizes + np.median(sizes) + _SMALLEST_VALUE)).clip(max=1).mean()
    return float(min(1, max(overall, typical)))


def _unordered_difference(expected: NDArray[Any], found: NDArray[Any]) -> float:
    """Compares only how the values are spread. Indices and counts are not compared at all."""
    theirs, ours = (each[np.isfinite(each)].astype(np.float64) for each in (expected, found))
    if expected.dtype.kind != "f" or not (theirs.size and found.size):
        return 0.0
    if not ours.size:
        return 1.0
    shares = np.linspace(0, 1, min(theirs.size, _POSSIBLE_PARTNERS))
    return _dense_difference(np.quantile(theirs, shares), np.quantile(ours, shares))
