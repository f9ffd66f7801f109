"""Multi-level RoIAlign: the reference for `roi_align.cu`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import RoiAlign


def roi_align(step: RoiAlign, features: Sequence[NDArray[Any]], boxes: NDArray[np.float32]) -> NDArray[Any]:
    """One image: [h,w,C] features and [K,4+] boxes give [K,size,size,C]."""
    pooled = np.empty((len(boxes), step.size, step.size, features[0].shape[-1]), features[0].dtype)
    for index, box in enumerate(np.nan_to_num(boxes[:, :4], nan=0, posinf=0, neginf=0)):
        level = _level(step, box)
        feature = features[level]
        x1, y1, x2, y2 = box / np.float32(step.strides[level])
        top, row_weights = _bin_weights(step, y1, y2, feature.shape[0])
        left, column_weights = _bin_weights(step, x1, x2, feature.shape[1])
        patch = feature[top : top + row_weights.shape[1], left : left + column_weights.shape[1]]
        pooled[index] = column_weights @ np.tensordot(row_weights, patch.astype(np.float32, copy=False), 1)
    return pooled


def _level(step: RoiAlign, box: NDArray[np.float32]) -> int:
    """The coarsest level whose stride is no more than the box calls for, as in the FPN paper."""
    side = np.sqrt(max((box[2] - box[0]) * (box[3] - box[1]), 0))
    wanted_stride = side / step.canonical_side * step.canonical_stride
    return sum(bool(stride <= wanted_stride) for stride in step.strides[1:])


def _bin_weights(step: RoiAlign, start: float, stop: float, length: int) -> tuple[int, NDArray[np.float32]]:
    """Along one axis: the first cell used, and each bin's weights over the cells from there on."""
    count = step.size * step.sampling_ratio
    samples = start + (np.arange(count, dtype=np.float32) + 0.5) * (max(stop - start, 1) / count)
    inside = (samples >= -1) & (samples <= length)
    samples = np.clip(samples, 0, length - 1)
    first = int(samples[0])
    cells = np.arange(first, min(int(samples[-1]) + 2, length), dtype=np.float32)
    weights = np.maximum(1 - np.abs(samples[:, None] - cells), 0) * inside[:, None]
    return first, weights.reshape(step.size, step.sampling_ratio, -1).mean(axis=1).astype(np.float32)
