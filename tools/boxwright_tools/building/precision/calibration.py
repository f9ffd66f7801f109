"""Finds the range of each tensor that is to be quantised, from a folder of images.

One pass fills a histogram for each tensor, with a bin for each value of a float's upper 16 bits. Such bins
need no range in advance, are at most 0.8% wide, and take the same memory for any number of images.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from onnxruntime.quantization.calibrate import HistogramCollector

from boxwright.cache import cache_entry, digest, write_atomically
from boxwright_tools.building.precision import cpu_inference
from boxwright_tools.building.precision.cpu_inference import progress
from boxwright_tools.building.precision.options import Method
from boxwright_tools.console import log
from boxwright_tools.datasets import sample_pictures
from boxwright_tools.repository.prepared_model import Prepared

Histogram = NDArray[np.int64]  # positive values by magnitude, then negative ones

_PERCENTILE = 99.999
# The entropy method keeps at least this much. Alone, it would clip the rare large values that find objects.
_LEAST_ENTROPY_PERCENTILE = 99.99
_BINS = 1 << 16
_FINITE_BINS = 0x7F7F  # in each half; infinity and NaN come after
_EDGES = (np.arange(_FINITE_BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_ENTROPY_BINS = 2047
_INT8_LEVELS = 255


def calibrate(
    prepared: Prepared, tensors: Mapping[str, Sequence[str]], images: Sequence[Path], method: Method
) -> dict[str, dict[str, float]]:
    """The largest magnitude to represent, for each of `tensors`, which are listed by graph file."""
    with cache_entry("calibration", _cache_key(prepared, tensors, images, method)) as folder:
        cache_file = folder / "ranges.json"
        try:
            limits = msgspec.json.decode(cache_file.read_bytes(), type=dict[str, float])
            log.print("using the cached ranges of this graph on these images")
        except (OSError, ValueError, msgspec.DecodeError):
            histograms = list(_histograms(prepared, tensors, images).items())
            choosing = progress(histograms, "choosing ranges")
            limits = {key: choose_limit(histogram, method) for key, histogram in choosing}
            with suppress(OSError):  # a read-only cache only costs time
                write_atomically(cache_file, msgspec.json.encode(limits))
    return {
        file: {n: limits[cpu_inference.qualified(file, n)] for n in names} for file, names in tensors.items()
    }


def histogram_of(values: NDArray[np.float32]) -> Histogram:
    upper_halves = np.ascontiguousarray(values, "<f4").reshape(-1).view("<u2")[1::2]
    return np.bincount(upper_halves, minlength=_BINS)


def choose_limit(histogram: Histogram, method: Method) -> float:
    positive, negative = histogram.reshape(2, -1)[:, :_FINITE_BINS].copy()
    # Zero is exact at any scale, and a ReLU's zeros would outweigh everything else.
    positive[0] = negative[0] = 0
    below = np.cumsum(positive + negative)
    if not below[-1]:
        return 0.0

    def covering(percent: float) -> float:
        return float(_EDGES[np.searchsorted(below, percent / 100 * below[-1]) + 1])

    if method == "entropy":
        return max(_least_divergent(positive, negative, covering(100)), covering(_LEAST_ENTROPY_PERCENTILE))
    return covering(_PERCENTILE if method == "percentile" else 100)


def _least_divergent(positive: Histogram, negative: Histogram, peak: float) -> float:
    """The limit that ONNX Runtime's entropy search picks. It needs bins of equal width around zero."""
    edges = np.linspace(-peak, peak, _ENTROPY_BINS + 1, dtype=np.float32)
    below = np.cumsum([0, *negative[::-1], 0, *positive])
    counts = np.diff(
        np.interp(edges, np.concatenate([-_EDGES[::-1], _EDGES]), below).round().astype(np.int64)
    )
    collector = HistogramCollector("entropy", True, _ENTROPY_BINS, _INT8_LEVELS, _PERCENTILE, "same")
    low, high = collector.get_entropy_threshold((counts, edges, edges[0], edges[-1]), _INT8_LEVELS)
    return float(max(-low, high))


def _histograms(
    prepared: Prepared, tensors: Mapping[str, Sequence[str]], images: Sequence[Path]
) -> dict[str, Histogram]:
    histograms: dict[str, Histogram] = {}
    pictures = sample_pictures.pictures(progress(images, "calibrating"), prepared.manifest.serving.limits)
    for watched in cpu_inference.watch(prepared, tensors, pictures):
        for key, values in watched.items():
            histograms[key] = histograms.get(key, 0) + histogram_of(values)
    return histograms


def _cache_key(
    prepared: Prepared, tensors: Mapping[str, Sequence[str]], images: Sequence[Path], method: Method
) -> str:
    graphs = [hashlib.sha256(graph.SerializeToString()).digest() for graph in prepared.graphs.values()]
    contents = sorted(hashlib.sha256(path.read_bytes()).digest() for path in images)
    value_range = prepared.manifest.serving.limits.value_range
    return digest(graphs, prepared.manifest.model, tensors, contents, value_range, method, _PERCENTILE)
