"""Loads a model's engines, and fits a detector's lanes into the GPU's free memory."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from boxwright import sizing
from boxwright.cuda.driver import call, cu
from boxwright.cuda.engines import plan_cache, plan_for
from boxwright.cuda.engines.execution import Engine, TensorContext
from boxwright.cuda.engines.network import Engines
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.probe import Gpu
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Graph, Manifest, Plan, Tensors
from boxwright.progress import say
from boxwright.sizing import MIB, Footprint, Lanes
from boxwright_client.errors import BoxwrightError

# TensorRT's kernels and execution contexts, and nvJPEG's fixed buffers.
_LIBRARY_BYTES = 128 * MIB


def free_bytes(gpu_index: int) -> float:
    """This GPU's free memory, less this process's CUDA context. It becomes the calling thread's GPU."""
    device = CudaStream(gpu_index).device
    # CUDA sets aside 1 kB of stack for each thread that the GPU can hold, and adds more if a kernel needs it.
    cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 0)
    if call(cu.cuDeviceGetAttribute, cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, device):
        return math.inf  # a Jetson counts Linux's file cache as taken
    return int(call(cu.cuMemGetInfo))


def load_engines(manifest: Manifest, folder: Path, gpu_index: int, free: float) -> tuple[Engines, Footprint]:
    return _load(manifest, _plans(manifest, folder, CudaStream(gpu_index).gpu), free)


def load_within_memory(manifest: Manifest, folder: Path, gpu_index: int) -> tuple[Engines, Lanes]:
    """Loads the engines, and chooses the lanes. Memory is read last, as other models load meanwhile."""
    gpu = CudaStream(gpu_index).gpu
    plans = _plans(manifest, folder, gpu)
    # Another model's build takes memory for a while. If this model does not fit, it waits for that to end.
    is_crowded = plan_cache.is_building_on(gpu)
    if is_crowded:
        with suppress(BoxwrightError):
            return _load_lanes(manifest, plans, gpu, _refuse)
    with plan_cache.turn_on(gpu) if is_crowded else nullcontext():
        return _load_lanes(manifest, plans, gpu, lambda shortfall: say(f"{folder.parent.name} {shortfall}"))


def _plans(manifest: Manifest, folder: Path, gpu: Gpu) -> dict[str, CachedEngine]:
    steps = [step for step in manifest.steps if isinstance(step, Graph | Plan)]
    return {step.file: plan_for(manifest, folder, step, gpu) for step in steps}


def _load_lanes(
    manifest: Manifest, plans: Mapping[str, CachedEngine], gpu: Gpu, on_shortfall: Callable[[str], None]
) -> tuple[Engines, Lanes]:
    free = free_bytes(gpu.index)
    engines, footprint = _load(manifest, plans, free)
    choice = sizing.gpu_lanes(manifest.serving, footprint, free)
    if shortfall := sizing.describe_shortfall(manifest.serving, footprint, choice):
        on_shortfall(shortfall)
    return engines, choice


def _refuse(shortfall: str) -> None:
    raise BoxwrightError(shortfall)


def _load(manifest: Manifest, plans: Mapping[str, CachedEngine], free: float) -> tuple[Engines, Footprint]:
    shared = _LIBRARY_BYTES + sum(cached.plan.stat().st_size for cached in plans.values())
    # TensorRT would fail to load weights that do not fit, and not say why.
    sizing.gpu_lanes(manifest.serving, Footprint(shared, 0), free)
    engines = {file: Engine(cached, manifest.builder) for file, cached in plans.items()}
    return engines, Footprint(shared, _slot_bytes(engines.values()))


def _slot_bytes(engines: Iterable[Engine]) -> int:
    # A step's output is the next one's input. A second stage has the same names in other sizes.
    tensors: set[tuple[str, int]] = set()
    working = 0
    for engine in engines:
        for name in (*engine.inputs, *engine.outputs):
            tensors.add((name, abs(math.prod(engine.shape(name)[1:])) * engine.dtype(name).itemsize))
        working += engine.working_bytes_an_image()
    return working + sum(nbytes for _, nbytes in tensors)


class CudaTensorModel(TensorContext):
    def __init__(self, manifest: Manifest, folder: Path, gpu_index: int) -> None:
        assert isinstance(manifest.model, Tensors)
        stream = CudaStream(gpu_index)
        cached = plan_for(manifest, folder, manifest.model.network, stream.gpu)
        super().__init__(stream, Engine(cached, manifest.builder))
