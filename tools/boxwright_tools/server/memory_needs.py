"""How much a repository needs of Triton's pools, of /dev/shm and of an HTTP body's size."""

import math
from collections.abc import Collection, Iterable

import numpy as np

from boxwright import wiring
from boxwright.manifest import Detector, Limits, Manifest, Stage, Tensors, TensorSpec
from boxwright.sizing import MIB

# Five raw 4K frames.
_SMALLEST_LIMIT = 128 << 20
# Triton 2.51 puts 16 bytes on a thread's stack, which may be 2 MiB, for each 4 KiB of a body.
_LARGEST_LIMIT = 448 << 20
_DESCRIPTION_BYTES = 1 << 20
_FRAME_4K_BYTES = 3840 * 2160 * 3
_WORKER_SHM_BYTES = 2 * MIB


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


def pool_options(gpu_indices: Iterable[int]) -> list[str]:
    """For a repository of our models alone, which pass Triton nothing but host memory."""
    return ["--pinned-memory-pool-byte-size=0", *(f"--cuda-memory-pool-byte-size={i}:0" for i in gpu_indices)]


def shared_memory_need(manifests: Collection[Manifest], gpu_count: int) -> int:
    """Bytes of /dev/shm when every worker holds a full batch, and pictures come as raw 4K frames."""
    return sum(
        _worker_bytes(manifest, stage)
        * manifest.serving.instances.get(stage, 1)
        * _copies(manifest, gpu_count)
        for manifest in manifests
        for stage in wiring.stages(manifest)
    )


def _worker_bytes(manifest: Manifest, stage: Stage) -> int:
    ports = wiring.ports(manifest, stage)
    an_image = _size(manifest, ports.inputs + ports.outputs)
    if stage in ("fused", "preprocess"):
        an_image += _FRAME_4K_BYTES
    return _WORKER_SHM_BYTES + manifest.serving.max_batch * an_image


def _copies(manifest: Manifest, gpu_count: int) -> int:
    on_every_gpu = manifest.serving.device == "gpu" and manifest.serving.target != "jetson"
    return max(1, gpu_count) if on_every_gpu else 1


def _size(manifest: Manifest, specs: Iterable[TensorSpec]) -> int:
    """Bytes for one image. Sides that vary count as one: they are small."""
    whole = {}
    # Format 1's CPU ensembles pass whole tensors between steps, and only their configs show that.
    if isinstance(model := manifest.model, Detector) and manifest.serving.device == "cpu":
        whole = {spec.name: spec for spec in (model.pixels, *model.outputs)}
    return sum(
        abs(math.prod(whole.get(spec.name, spec).shape)) * np.dtype(spec.dtype).itemsize
        for spec in specs
        if spec.dtype != "bytes"
    )
