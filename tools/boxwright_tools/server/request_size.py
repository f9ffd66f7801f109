"""The largest HTTP body that a repository's models have a use for."""

import math
from collections.abc import Iterable

import numpy as np

from boxwright.manifest import Limits, Manifest, Tensors

# Five raw 4K frames.
_SMALLEST_LIMIT = 128 << 20
# Triton 2.51 puts 16 bytes on a thread's stack, which may be 2 MiB, for each 4 KiB of a body.
_LARGEST_LIMIT = 448 << 20
_DESCRIPTION_BYTES = 1 << 20


def max_http_bytes(manifests: Iterable[Manifest]) -> int:
    wanted = max(map(_largest_request, manifests), default=0) + _DESCRIPTION_BYTES
    return min(max(wanted, _SMALLEST_LIMIT), _LARGEST_LIMIT)


def largest_file(limits: Limits) -> int:
    """Base64 adds a third, and its line breaks a little more."""
    return limits.max_image_bytes * 3 // 2


def _largest_request(manifest: Manifest) -> int:
    model = manifest.model
    if not isinstance(model, Tensors):
        return largest_file(manifest.serving.limits)
    if any(-1 in spec.shape or spec.dtype == "bytes" for spec in model.inputs):
        return _LARGEST_LIMIT
    one = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in model.inputs)
    return one * (manifest.serving.max_batch if model.network.batched else 1)
