"""The memory that a server needs: for its heap, HTTP bodies, /dev/shm and each GPU."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from boxwright import sizing, wiring
from boxwright.manifest import Detector, Limits, Manifest, Serving, Stage, Tensors, TensorSpec
from boxwright.sizing import MIB, Footprint
from boxwright_client.errors import BoxwrightError

# These make glibc reuse the memory of freed pictures, where it would fault in new pages for each request.
TOP_PAD_BYTES, MMAP_THRESHOLD_BYTES = 128 << 20, 32 << 20
GLIBC_TUNABLES = (
    f"glibc.malloc.top_pad={TOP_PAD_BYTES}:glibc.malloc.mmap_threshold={MMAP_THRESHOLD_BYTES}"
    ":glibc.malloc.hugetlb=1"
)

# The limit on an HTTP body is at least five raw 4K frames.
_SMALLEST_BODY_LIMIT = 128 << 20
# Triton 2.51 puts 16 bytes on a thread's stack, which may be 2 MiB, for each 4 KiB of a body.
_LARGEST_BODY_LIMIT = 448 << 20
_DESCRIPTION_BYTES = 1 << 20
_FRAME_4K_BYTES = 3840 * 2160 * 3
_WORKER_SHM_BYTES = 2 * MIB
# The GPU memory of Triton's CUDA context and of a runner's, on an H200. A card with fewer cores takes less.
_TRITON_CONTEXT_BYTES = 530 * MIB
_RUNNER_CONTEXT_BYTES = 270 * MIB

Level = Literal["ok", "note", "warning", "error"]
Verdict = tuple[Level, str]


def max_http_bytes(manifests: Iterable[Manifest]) -> int:
    wanted = max(map(_largest_request, manifests), default=0) + _DESCRIPTION_BYTES
    return min(max(wanted, _SMALLEST_BODY_LIMIT), _LARGEST_BODY_LIMIT)


def largest_file(limits: Limits) -> int:
    """The most bytes that one picture takes in a request. Base64 and its line breaks add under a half."""
    return limits.max_image_bytes * 3 // 2


def _largest_request(manifest: Manifest) -> int:
    model = manifest.model
    if not isinstance(model, Tensors):
        return largest_file(manifest.serving.limits)
    if any(-1 in spec.shape or spec.dtype == "bytes" for spec in model.inputs):
        return _LARGEST_BODY_LIMIT
    one = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in model.inputs)
    return one * (manifest.serving.max_batch if model.network.batched else 1)


def pool_options(gpu_indices: Iterable[int]) -> list[str]:
    """Options that turn off Triton's memory pools. Our models pass it only host memory, and need none."""
    return ["--pinned-memory-pool-byte-size=0", *(f"--cuda-memory-pool-byte-size={i}:0" for i in gpu_indices)]


def shared_memory_need(manifests: Collection[Manifest], gpu_count: int) -> int:
    """Bytes of /dev/shm when every worker holds a full batch, and pictures come as raw 4K frames."""
    return sum(
        _worker_bytes(manifest, stage)
        * manifest.serving.instances.get(stage, 1)
        * copies(manifest, gpu_count)
        for manifest in manifests
        for stage in wiring.stages(manifest)
    )


def _worker_bytes(manifest: Manifest, stage: Stage) -> int:
    ports = wiring.ports(manifest, stage)
    an_image = _size(manifest, ports.inputs + ports.outputs)
    if stage in ("fused", "preprocess"):
        an_image += _FRAME_4K_BYTES
    return _WORKER_SHM_BYTES + manifest.serving.max_batch * an_image


def copies(manifest: Manifest, gpu_count: int) -> int:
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


def predict_gpu_memory(
    folders: Mapping[str, Path], manifests: Mapping[str, Manifest], gpu_index: int
) -> Iterator[Verdict]:
    """A verdict for each GPU detector, as if they loaded in this order."""
    from boxwright.cuda.engines.provision import builds_slowly
    from boxwright.cuda.loading import free_bytes, measure_footprint  # needs CUDA's packages
    from boxwright.cuda.probe import find_gpus

    # This process's own context stands for the first runner's.
    free = free_bytes(gpu_index) - _TRITON_CONTEXT_BYTES
    for name, manifest in manifests.items():
        if manifest.serving.device != "gpu" or not isinstance(manifest.model, Detector):
            continue
        if builds_slowly(manifest, folders[name], find_gpus()[gpu_index]):
            yield "note", f"{name}'s need is known once its engine is built: run `boxwright engine`"
            continue
        try:
            footprint = measure_footprint(manifest, folders[name], gpu_index, free)
            verdict, taken = judge(name, manifest.serving, footprint, free)
        except BoxwrightError as error:
            verdict, taken = ("error", f"{name}: {error}"), 0
        free -= taken + _RUNNER_CONTEXT_BYTES
        yield verdict


def judge(name: str, serving: Serving, footprint: Footprint, free: float) -> tuple[Verdict, int]:
    """The verdict on one model, and the bytes that it takes. Raises if it does not fit at all."""
    choice = sizing.gpu_lanes(serving, footprint, free)
    taken = footprint.bytes_for(choice, serving)
    if shortfall := sizing.describe_shortfall(serving, footprint, choice):
        return ("warning", f"{name} {shortfall}, and {int(free) // MIB} MiB are free"), taken
    text = f"{name} runs {choice.lanes} x {choice.batch} images at once in up to {taken // MIB} MiB"
    return ("ok", text), taken
