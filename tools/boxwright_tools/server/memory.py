"""How much of Triton's pools and of /dev/shm a repository needs."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from boxwright import wiring
from boxwright.cuda.probe import Gpu
from boxwright.manifest import Manifest, Stage, TensorSpec
from boxwright_tools.repository.configs import is_ensemble

MIB = 1 << 20
# Pools cannot grow, so even a fused model gets room for a later switch to an ensemble.
_SMALLEST_POOL = 256 * MIB
_JETSON_POOL = 16 * MIB
_LARGEST_SHARE_OF_GPU = 0.25
# For each instance, Triton keeps two batches waiting beside the one that is running.
_BATCHES_AN_INSTANCE = 3
_FRAME_4K_BYTES = 3840 * 2160 * 3
_WORKER_SHM_BYTES = 2 * MIB


class Pools(NamedTuple):
    pinned_bytes: int
    cuda_bytes: dict[int, int]  # by GPU index


def size_pools(manifests: Collection[Manifest], gpus: Iterable[Gpu]) -> Pools:
    if manifests and all(manifest.serving.target == "jetson" for manifest in manifests):
        return Pools(_JETSON_POOL, {gpu.index: _JETSON_POOL for gpu in gpus})
    wanted = max(_SMALLEST_POOL, cuda_pool_need(manifests))
    cuda = {gpu.index: min(wanted, int(gpu.memory_bytes * _LARGEST_SHARE_OF_GPU)) for gpu in gpus}
    # Tensors that do not fit the CUDA pool spill into the pinned one.
    return Pools(max(_SMALLEST_POOL, wanted // 4), cuda)


def cuda_pool_need(manifests: Iterable[Manifest]) -> int:
    """Bytes on each GPU for the tensors that wait between the steps of busy ensembles."""
    return sum(
        _BATCHES_AN_INSTANCE * _images_at_once(manifest, stage) * _size(_gpu_inputs(manifest, stage))
        for manifest in manifests
        if manifest.serving.device == "gpu" and is_ensemble(manifest)
        for stage in wiring.stages(manifest)[1:]
    )


def shared_memory_need(manifests: Iterable[Manifest], gpu_count: int) -> int:
    """Bytes of /dev/shm when every worker holds a full batch, and pictures come as raw 4K frames."""
    return sum(
        _worker_bytes(manifest, stage)
        * manifest.serving.instances.get(stage, 1)
        * _copies(manifest, gpu_count)
        for manifest in manifests
        for stage in wiring.stages(manifest)
    )


def _gpu_inputs(manifest: Manifest, stage: Stage) -> list[TensorSpec]:
    """At their full size, which is what crosses the pool when a step has no ticket to give."""
    names = {spec.name for spec in wiring.ports(manifest, stage).inputs}
    return [spec for spec in (manifest.detector.pixels, *manifest.detector.outputs) if spec.name in names]


def _worker_bytes(manifest: Manifest, stage: Stage) -> int:
    ports = wiring.ports(manifest, stage)
    stays_on_gpu = manifest.serving.device == "gpu" and is_ensemble(manifest)
    an_image = 0 if stays_on_gpu else _size(ports.inputs + ports.outputs)
    if stage in ("fused", "preprocess"):
        an_image += _FRAME_4K_BYTES
    return _WORKER_SHM_BYTES + manifest.serving.max_batch * an_image


def _copies(manifest: Manifest, gpu_count: int) -> int:
    on_every_gpu = manifest.serving.device == "gpu" and manifest.serving.target != "jetson"
    return max(1, gpu_count) if on_every_gpu else 1


def _images_at_once(manifest: Manifest, stage: Stage) -> int:
    return manifest.serving.max_batch * manifest.serving.instances.get(stage, 1)


def _size(specs: Iterable[TensorSpec]) -> int:
    """Bytes for one image. Sides that vary count as one: those tensors are small."""
    return sum(
        abs(math.prod(spec.shape)) * np.dtype(spec.dtype).itemsize for spec in specs if spec.dtype != "bytes"
    )
