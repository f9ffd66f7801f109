"""How much of Triton's pools and of /dev/shm a repository needs."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from boxwright import wiring
from boxwright.cuda.probe import Gpu
from boxwright.manifest import Detector, Manifest, Stage, TensorSpec
from boxwright_tools.repository.configs import is_ensemble

MIB = 1 << 20
# Pools cannot grow, so even a fused model gets room for a later switch to an ensemble.
_SMALLEST_POOL = 256 * MIB
# Pinned memory cannot be swapped, and what does not fit goes through ordinary memory.
_LARGEST_POOL = 1024 * MIB
_JETSON_POOL = 16 * MIB
# For each instance, Triton keeps two batches waiting beside the one that is running.
_BATCHES_AN_INSTANCE = 3
_FRAME_4K_BYTES = 3840 * 2160 * 3
_WORKER_SHM_BYTES = 2 * MIB


class Pools(NamedTuple):
    pinned_bytes: int
    cuda_bytes: dict[int, int]  # by GPU index


def size_pools(manifests: Collection[Manifest], gpus: Iterable[Gpu]) -> Pools:
    """Our steps never use the CUDA pool (cuda/handoff.py), so only Jetson's size is set."""
    if manifests and all(manifest.serving.target == "jetson" for manifest in manifests):
        return Pools(_JETSON_POOL, {gpu.index: _JETSON_POOL for gpu in gpus})
    waiting = sum(
        _BATCHES_AN_INSTANCE
        * _images_at_once(manifest, stage)
        * _size(manifest, wiring.ports(manifest, stage).inputs)
        for manifest in filter(is_gpu_ensemble, manifests)
        for stage in wiring.stages(manifest)[1:]
    )
    return Pools(min(max(waiting, _SMALLEST_POOL), _LARGEST_POOL), {})


def is_gpu_ensemble(manifest: Manifest) -> bool:
    return manifest.serving.device == "gpu" and is_ensemble(manifest)


def shared_memory_need(manifests: Iterable[Manifest], gpu_count: int) -> int:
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


def _images_at_once(manifest: Manifest, stage: Stage) -> int:
    return manifest.serving.max_batch * manifest.serving.instances.get(stage, 1)


def _size(manifest: Manifest, specs: Iterable[TensorSpec]) -> int:
    """Bytes for one image, when no ticket stands in. Other sides that vary count as one: they are small."""
    model = manifest.model
    whole = (
        {spec.name: spec for spec in (model.pixels, *model.outputs)} if isinstance(model, Detector) else {}
    )
    return sum(
        abs(math.prod(whole.get(spec.name, spec).shape)) * np.dtype(spec.dtype).itemsize
        for spec in specs
        if spec.dtype != "bytes"
    )
