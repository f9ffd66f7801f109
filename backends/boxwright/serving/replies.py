"""Lays out one request's results as output tensors. NumPy does as little as can be: its caches are cold."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.runner.messages import Result
from boxwright.serving.requests import Arrays
from boxwright_client import contract

_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)


def box_outputs(results: Sequence[Result]) -> Arrays:
    rows = max([each.count for each in results])
    return {
        contract.NUM_DETS: np.array([[each.count] for each in results], _INT),
        contract.DET_BOXES: _padded([each.boxes for each in results], _FLOAT, rows, 4),
        contract.DET_SCORES: _padded([each.scores for each in results], _FLOAT, rows),
        contract.DET_CLASSES: _padded([each.classes for each in results], _INT, rows),
    }


def kept_output(results: Sequence[Result]) -> NDArray[Any]:
    return _padded([each.kept for each in results], _FLOAT, max([each.count for each in results]), 7)


def size_output(sizes: Sequence[tuple[int, int]]) -> Arrays:
    return {contract.IMAGE_SIZE: np.array(sizes, _INT)}


def mask_output(results: Sequence[Result]) -> Arrays:
    masks = [each.masks or [] for each in results]
    rows = max(map(len, masks))
    return {contract.DET_MASKS: np.array([own + [b""] * (rows - len(own)) for own in masks], object)}


def _padded(parts: Sequence[bytes], dtype: np.dtype[Any], rows: int, *columns: int) -> NDArray[Any]:
    """Each picture's rows, filled up with zeros."""
    nbytes = max(map(len, parts))
    return np.ndarray(
        (len(parts), rows, *columns), dtype, b"".join([part.ljust(nbytes, b"\0") for part in parts])
    )
