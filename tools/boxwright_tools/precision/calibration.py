"""The range of each tensor that is to be quantised, from a folder of images.

One pass fills a histogram a tensor, binned by the upper 16 bits of each float. Such bins need no range in
advance, are at most 0.8% wide, and take the same memory for any number of images.
"""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnxruntime.quantization.calibrate import HistogramCollector

from boxwright.cuda import engine_cache
from boxwright_tools.console import log
from boxwright_tools.precision import running, samples
from boxwright_tools.precision.options import Method
from boxwright_tools.prepared import Prepared

Histogram = NDArray[np.int64]  # positive values by magnitude, then negative ones

_PERCENTILE = 99.999
_BINS = 1 << 16
_FINITE_BINS = 0x7F7F  # in each half; infinity and NaN come after
_EDGES = (np.arange(_FINITE_BINS + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_ENTROPY_BINS = 2047
_INT8_LEVELS = 255


def calibrate(
    prepared: Prepared, tensors: Mapping[str, Sequence[str]], images: Sequence[Path], method: Method
) -> dict[str, dict[str, float]]:
    """The largest magnitude to represent, for each of `tensors`, which are listed by graph file."""
    keys = [running.qualified(file, name) for file, names in tensors.items() for name in names]
    cache_file = _cache_file(prepared, keys, images)
    histograms = _read_cache(cache_file)
    if histograms is None:
        histograms = np.zeros((len(keys), _BINS), np.int64)
        pictures = samples.pictures(samples.progress(images, "calibrating"), prepared.manifest.serving.limits)
        for values in running.watch(prepared, tensors, pictures):
            for histogram, key in zip(histograms, keys, strict=True):
                histogram += histogram_of(values[key])
        _write_cache(cache_file, histograms)
    limits = dict(zip(keys, (choose_limit(histogram, method) for histogram in histograms), strict=True))
    return {file: {n: limits[running.qualified(file, n)] for n in names} for file, names in tensors.items()}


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
    share = _PERCENTILE / 100 if method == "percentile" else 1
    limit = float(_EDGES[np.searchsorted(below, share * below[-1]) + 1])
    return _least_divergent(positive, negative, limit) if method == "entropy" else limit


def _least_divergent(positive: Histogram, negative: Histogram, peak: float) -> float:
    """ONNX Runtime's search, which wants even bins around zero."""
    edges = np.linspace(-peak, peak, _ENTROPY_BINS + 1, dtype=np.float32)
    below = np.cumsum([0, *negative[::-1], 0, *positive])
    counts = np.diff(
        np.interp(edges, np.concatenate([-_EDGES[::-1], _EDGES]), below).round().astype(np.int64)
    )
    collector = HistogramCollector("entropy", True, _ENTROPY_BINS, _INT8_LEVELS, _PERCENTILE, "same")
    low, high = collector.get_entropy_threshold((counts, edges, edges[0], edges[-1]), _INT8_LEVELS)
    return float(max(-low, high))


def _cache_file(prepared: Prepared, keys: Sequence[str], images: Sequence[Path]) -> Path:
    graphs = [hashlib.sha256(graph.SerializeToString()).digest() for graph in prepared.graphs.values()]
    contents = sorted(hashlib.sha256(path.read_bytes()).digest() for path in images)
    name = engine_cache.digest(graphs, prepared.manifest.model, keys, contents)
    return engine_cache.cache_root() / "calibration" / f"{name}.npz"


def _read_cache(path: Path) -> Histogram | None:
    try:
        with path.open("rb") as file:
            histograms: Histogram = np.load(file)["histograms"]
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error):
        return None
    log.print("using the cached calibration of this graph on these images")
    return histograms


def _write_cache(path: Path, histograms: Histogram) -> None:
    content = io.BytesIO()
    np.savez_compressed(content, histograms=histograms)
    try:
        engine_cache.write_atomically(path, content.getvalue())
    except OSError as error:
        log.print(f"the calibration was not cached: {error}")
