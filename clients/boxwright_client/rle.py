"""COCO's compressed run-length encoding of masks.

A mask is read column by column, as runs that alternate between background and object, background first.
From the fourth on, a run is stored as its difference from the run two before. Each number is written in
two's complement, five bits to a character, lowest first.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright_client.errors import InvalidInputError

_ZERO = ord("0")
_BITS = 5
_DIGIT = 0x1F
_SIGN = 0x10
_CONTINUES = 0x20
# Enough for a run of 2**39 pixels, and few enough that sums of runs stay within 64 bits.
_MOST_DIGITS = 8
_DIGIT_LIMITS = 1 << (_BITS * np.arange(1, _MOST_DIGITS, dtype=np.int64) - 1)


def encode(mask: ArrayLike) -> bytes:
    """The `counts` of a [H,W] mask. Whatever is not zero is object."""
    pixels = np.asarray(mask, dtype=bool)
    if pixels.ndim != 2:
        raise InvalidInputError(f"a mask must have shape [H,W], not {list(pixels.shape)}")
    flat = pixels.ravel(order="F")
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return counts_to_string(np.diff(changes, prepend=0, append=flat.size))


def encode_cropped(crop: NDArray[np.bool_], left: int, top: int, height: int, width: int) -> bytes:
    """The `counts` of a mask that is empty outside `crop`. Costs the crop's area alone."""
    columns, rows = np.nonzero(np.diff(crop.T, axis=1, prepend=False, append=False))
    flips, repeats = np.unique((columns + left) * height + rows + top, return_counts=True)
    # A run that goes on into the next column flips twice at the same place, which is no flip.
    flips = flips[(repeats == 1) & (flips < height * width)]
    return counts_to_string(np.diff(flips, prepend=0, append=height * width))


def decode(counts: bytes | str, height: int, width: int) -> NDArray[np.bool_]:
    """The [H,W] mask that `counts` describes."""
    runs = _mask_runs(counts, height, width)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def decode_cropped(counts: bytes | str, height: int, width: int) -> tuple[NDArray[np.bool_], int, int]:
    """The smallest crop that holds the object, with its left and top. An empty mask gives a [0,0] crop."""
    edges = np.cumsum(_mask_runs(counts, height, width))
    starts, ends = edges[:-1:2], edges[1::2]
    filled = ends > starts
    starts, ends = starts[filled], ends[filled]
    if not len(starts):
        return np.zeros((0, 0), dtype=bool), 0, 0
    first_column, first_row = np.divmod(starts, height)
    last_column, last_row = np.divmod(ends - 1, height)
    wraps = (first_column != last_column).any()
    top, bottom = (0, height) if wraps else (int(first_row.min()), int(last_row.max()) + 1)
    left, rows, columns = int(first_column[0]), bottom - top, int(last_column[-1] - first_column[0]) + 1
    starts = (first_column - left) * rows + first_row - top
    ends = (last_column - left) * rows + last_row - top + 1
    runs = np.diff(np.stack([starts, ends], axis=1).ravel(), prepend=0, append=rows * columns)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(columns, rows).T, left, top


def counts_to_string(runs: ArrayLike) -> bytes:
    """Compress run lengths, background first."""
    lengths = np.asarray(runs, dtype=np.int64)
    values = lengths.copy()
    values[3:] -= lengths[1:-2]
    digits = np.searchsorted(_DIGIT_LIMITS, np.where(values < 0, ~values, values), side="right") + 1
    ends = np.cumsum(digits)
    places = np.arange(digits.sum()) - np.repeat(ends - digits, digits)
    characters = (np.repeat(values, digits) >> (_BITS * places)) & _DIGIT | _CONTINUES
    characters[ends - 1] &= _DIGIT
    return bytes((characters + _ZERO).astype(np.uint8))


def string_to_counts(counts: bytes | str) -> NDArray[np.int64]:
    """The run lengths in compressed `counts`."""
    text = counts.encode(errors="replace") if isinstance(counts, str) else counts
    characters = np.frombuffer(text, dtype=np.uint8).astype(np.int64) - _ZERO
    if not len(characters):
        return characters
    if characters.min() < 0 or characters.max() > _CONTINUES | _DIGIT or characters[-1] & _CONTINUES:
        raise InvalidInputError("the mask is not a COCO run-length string, or is cut short")
    ends = np.flatnonzero(characters < _CONTINUES) + 1
    digits = np.diff(ends, prepend=0)
    if digits.max() > _MOST_DIGITS:
        raise InvalidInputError("the mask holds a run that is longer than any picture")
    places = np.arange(len(characters)) - np.repeat(ends - digits, digits)
    runs: NDArray[np.int64] = np.add.reduceat((characters & _DIGIT) << (_BITS * places), ends - digits)
    runs -= (characters[ends - 1] & _SIGN) << (_BITS * (digits - 1) + 1)
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs


def _mask_runs(counts: bytes | str, height: int, width: int) -> NDArray[np.int64]:
    runs = string_to_counts(counts)
    if ((runs < 0) | (runs > height * width)).any() or runs.sum() != height * width:
        raise InvalidInputError(f"the mask's runs do not cover a picture {width} wide and {height} high")
    return runs
