"""Loads a model's engines, and fits a detector's lanes into the GPU's free memory."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

from boxwright import sizing
from boxwright.cuda.driver import call, cu
from boxwright.cuda.engines import plan_cache, plan_for, provision
from boxwright.cuda.engines.execution import Engine, TensorContext
from boxwright.cuda.engines.network import Engines
from boxwright.cuda.engines.plan_cache import CachedEngine
from boxwright.cuda.engines.provision import FirstPlans
from boxwright.cuda.probe import Gpu
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Detector, Graph, Manifest, Plan, Tensors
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


class ModelEngines:
    """A detector's loaded engines, which its lanes share."""

    def __init__(self, manifest: Manifest, folder: Path, gpu: Gpu, first: FirstPlans, free: float) -> None:
        self._manifest, self._folder, self._gpu, self._stopgaps = manifest, folder, gpu, first.stopgaps
        shared = _LIBRARY_BYTES + sum(cached.plan.stat().st_size for cached in first.plans.values())
        # TensorRT would fail to load weights that do not fit, and not say why.
        sizing.gpu_lanes(manifest.serving, Footprint(shared, 0), free)
        self.by_step: Engines = self._loaded(first.plans)
        self.is_large = not all(provision.is_small(folder, step) for step in first.plans)
        # The further shapes use the first one's tensors and working memory.
        model, batch = manifest.detector, manifest.serving.largest_lane_batch
        slot_bytes = self._slot_bytes(model) + sum(
            self._slot_bytes(stage.model) * stage.batch_for(batch) // batch for stage in model.stages
        )
        to_come = provision.copied_bytes(manifest, folder, first.stopgaps)
        self.footprint = Footprint(shared + to_come, slot_bytes, bool(manifest.shape_steps))

    def replace_stopgaps(self) -> bool:
        """Waits for the exact engines, and loads them in place of general ones. False if there are none."""
        steps, self._stopgaps = self._stopgaps, []
        if steps:
            say(f"{self._folder.parent.name} is served by a general engine while faster ones are made")
            exact = provision.exact_plans(self._manifest, self._folder, steps, self._gpu)
            self.by_step = {**self.by_step, **self._loaded(exact)}
        return bool(steps)

    def _slot_bytes(self, detector: Detector) -> int:
        tensors: dict[str, int] = {}  # a step's output is the next one's input
        working = 0
        for engine in (self.by_step[step] for step in detector.network if isinstance(step, Graph | Plan)):
            for name in (*engine.inputs, *engine.outputs):
                tensors[name] = abs(math.prod(engine.shape(name)[1:])) * engine.dtype(name).itemsize
            working += engine.working_bytes_an_image()
        return working + sum(tensors.values())

    def _loaded(self, plans: Mapping[Graph | Plan, CachedEngine]) -> Engines:
        return {step: Engine(cached, self._manifest.builder) for step, cached in plans.items()}


def measure_footprint(manifest: Manifest, folder: Path, gpu_index: int, free: float) -> Footprint:
    gpu = CudaStream(gpu_index).gpu
    first = provision.first_plans(manifest, folder, gpu, free, in_a_hurry=True)
    return ModelEngines(manifest, folder, gpu, first, free).footprint


def load_within_memory(
    manifest: Manifest, folder: Path, gpu_index: int, in_a_hurry: bool
) -> tuple[ModelEngines, Lanes]:
    """Loads the engines, and chooses the lanes. Memory is read last, as other models load meanwhile."""
    gpu = CudaStream(gpu_index).gpu
    first = provision.first_plans(manifest, folder, gpu, free_bytes(gpu_index), in_a_hurry)

    def load(on_shortfall: Callable[[str], None]) -> tuple[ModelEngines, Lanes]:
        free = free_bytes(gpu_index)
        engines = ModelEngines(manifest, folder, gpu, first, free)
        choice = sizing.gpu_lanes(manifest.serving, engines.footprint, free)
        if shortfall := sizing.describe_shortfall(manifest.serving, engines.footprint, choice):
            on_shortfall(shortfall)
        return engines, choice

    # Another model's build takes memory for a while. If this model does not fit, it waits for that to end.
    is_crowded = plan_cache.is_building_on(gpu)
    if is_crowded:
        with suppress(BoxwrightError):
            return load(_refuse)
    with plan_cache.turn_on(gpu) if is_crowded else nullcontext():
        return load(lambda shortfall: say(f"{folder.parent.name} {shortfall}"))


def _refuse(shortfall: str) -> None:
    raise BoxwrightError(shortfall)


class CudaTensorModel(TensorContext):
    def __init__(self, manifest: Manifest, folder: Path, gpu_index: int) -> None:
        assert isinstance(manifest.model, Tensors)
        stream = CudaStream(gpu_index)
        cached = plan_for(manifest, folder, manifest.model.network, stream.gpu)
        super().__init__(stream, Engine(cached, manifest.builder))
