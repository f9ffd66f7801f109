"""The GPU memory that a detector needs, read from its engines, against what is free."""

import math
import sys
from collections.abc import Iterable
from pathlib import Path

from boxwright import sizing
from boxwright.cuda.driver import call, cu
from boxwright.cuda.engines import plan_for
from boxwright.cuda.engines.execution import Engine
from boxwright.cuda.engines.network import Engines
from boxwright.cuda.stream import Stream
from boxwright.manifest import Graph, Manifest, Plan
from boxwright.sizing import MIB, Footprint, Lanes

# TensorRT's kernels and execution contexts, and nvJPEG's fixed buffers.
_LIBRARY_BYTES = 128 * MIB


def free_bytes(gpu_index: int) -> float:
    """On this GPU, which becomes the calling thread's, once this process has its CUDA context."""
    device = Stream(gpu_index).device
    # CUDA sets aside 1 kB of stack for each thread that the GPU can hold, and adds more if a kernel needs it.
    cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 0)
    if call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, device):
        return math.inf  # a Jetson counts Linux's file cache as taken
    return int(call(cu.cuMemGetInfo))


def load_engines(manifest: Manifest, folder: Path, gpu_index: int, free: float) -> tuple[Engines, Footprint]:
    gpu = Stream(gpu_index).gpu
    steps = [step for step in manifest.steps if isinstance(step, Graph | Plan)]
    plans = {step.file: plan_for(manifest, folder, step, gpu) for step in steps}
    shared = _LIBRARY_BYTES + sum(cached.plan.stat().st_size for cached in plans.values())
    # TensorRT would fail to load weights that do not fit, and not say why.
    sizing.gpu_lanes(manifest.serving, Footprint(shared, 0), free)
    engines = {file: Engine(cached, manifest.builder) for file, cached in plans.items()}
    return engines, Footprint(shared, _slot_bytes(engines.values()))


def load_within_memory(manifest: Manifest, folder: Path, gpu_index: int) -> tuple[Engines, Lanes]:
    free = free_bytes(gpu_index)
    engines, footprint = load_engines(manifest, folder, gpu_index, free)
    choice = sizing.gpu_lanes(manifest.serving, footprint, free)
    if shortfall := sizing.describe_shortfall(manifest.serving, footprint, choice):
        print(f"boxwright: {folder.parent.name} {shortfall}", file=sys.stderr)
    return engines, choice


def _slot_bytes(engines: Iterable[Engine]) -> int:
    # A step's output is the next one's input. A second stage has the same names in other sizes.
    tensors: set[tuple[str, int]] = set()
    working = 0
    for engine in engines:
        for name in (*engine.inputs, *engine.outputs):
            tensors.add((name, abs(math.prod(engine.shape(name)[1:])) * engine.dtype(name).itemsize))
        working += engine.working_bytes_an_image()
    return working + sum(nbytes for _, nbytes in tensors)
