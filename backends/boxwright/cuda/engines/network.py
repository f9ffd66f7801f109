"""Runs a detector's network steps as one CUDA graph for each batch size."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from boxwright.cuda.engines.execution import Engine
from boxwright.cuda.kernels.roi_align import RoiAlignStep
from boxwright.cuda.kernels.select import SelectStep
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import Placement
from boxwright.manifest import PROMPTS, WINDOW, Detector, Graph, Plan, Prompting, RoiAlign, Select
from boxwright.progress import say
from boxwright.prompts import vector_rows
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError

Engines = Mapping[Graph | Plan, Engine]


class WorkingMemory:
    """TensorRT's, for contexts that run one at a time on one stream. The largest should ask first."""

    def __init__(self) -> None:
        self._array: DeviceArray | None = None

    def at_least(self, nbytes: int) -> DeviceArray:
        if self._array is None or self._array.nbytes < nbytes:
            self._array = DeviceArray((nbytes,), np.uint8)
        return self._array


class PromptSlots:
    """PROMPTS on the device. Only the rows that change are copied, since most of a slot's are empty."""

    def __init__(self, stream: CudaStream, prompting: Prompting, slots: int) -> None:
        shape = (slots, prompting.most_prompts, prompting.vector_size)
        self.array = stream.zeros(shape, np.float32)
        self._stream, self._prompting = stream, prompting
        self._host = PinnedArray(shape, np.float32)
        self._held = [b""] * slots

    def fill(self, parameters: Sequence[Parameters]) -> None:
        """Not while the last batch's copies may still be queued."""
        for slot, each in enumerate(parameters):
            if each.prompt_vectors != self._held[slot]:
                new, old = (vector_rows(self._prompting, v) for v in (each.prompt_vectors, self._held[slot]))
                rows = self._host.array[slot, : max(len(new), len(old))]
                rows[: len(new)], rows[len(new) :] = new, 0
                self._stream.upload(self.array.slot(slot), rows)
                self._held[slot] = each.prompt_vectors


class CudaNetwork:
    """Reads PIXELS from `tensors`, and adds to it every tensor that the steps make."""

    def __init__(
        self,
        stream: CudaStream,
        detector: Detector,
        engines: Engines,
        sizes: Sequence[int],
        tensors: dict[str, DeviceArray],
        memory: WorkingMemory | None = None,
    ) -> None:
        """A batch is rounded up to one of `sizes`."""
        memory = memory or WorkingMemory()
        self.only_queues = True
        self._stream = stream
        self._sizes = sizes
        self._host_windows = PinnedArray((sizes[-1], 4), np.float32)  # a copy from other memory may wait
        self._windows = tensors[WINDOW] = stream.zeros((sizes[-1], 4), np.float32)
        self._prompts = PromptSlots(stream, detector.prompting, sizes[-1]) if detector.prompting else None
        if self._prompts:
            tensors[PROMPTS] = self._prompts.array
        self._steps: list[EngineStep | SelectStep | RoiAlignStep] = []
        for step in detector.network:
            if isinstance(step, Select):
                self._steps.append(SelectStep(stream, step, tensors, len(detector.labels)))
            elif isinstance(step, RoiAlign):
                self._steps.append(RoiAlignStep(stream, step, tensors))
            else:
                self._steps.append(EngineStep(stream, engines[step], step.batched, sizes, tensors, memory))
        self.selectors = [step for step in self._steps if isinstance(step, SelectStep)]
        used = [engines[step] for step in detector.network if isinstance(step, Graph | Plan)]
        self._reads_windows = any(WINDOW in each.inputs for each in used)
        self._replays = [self._capture(size) for size in self._sizes]

    def run(self, placements: Sequence[Placement], parameters: Sequence[Parameters]) -> None:
        if self._reads_windows:
            windows = self._host_windows.array[: len(placements)]
            windows[:] = [placement.window for placement in placements]
            self._stream.upload(self._windows.pointer, windows)
        if self._prompts:
            self._prompts.fill(parameters)
        for select in self.selectors:
            select.set_thresholds(parameters)
        self.replay(len(placements))

    def replay(self, batch: int) -> None:
        """Run on whatever the tensors hold."""
        self._replays[bisect_left(self._sizes, batch)]()

    def _capture(self, batch: int) -> Callable[[], None]:
        enqueue = partial(_enqueue, self._steps, batch)
        try:
            replay = self._capture_twice(enqueue)
        except BoxwrightError as error:  # shapes that depend on the data make TensorRT wait for the GPU
            say(f"batches of {batch} run without a CUDA graph: {error}")
            replay, self.only_queues = enqueue, False
        replay()
        self._stream.synchronize()
        return replay

    def _capture_twice(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        try:
            return self._stream.capture(enqueue)
        except BoxwrightError:  # a library on another thread may have waited for the whole GPU just then
            return self._stream.capture(enqueue)


def _enqueue(steps: Sequence["EngineStep | SelectStep | RoiAlignStep"], batch: int) -> None:
    for step in steps:
        step.enqueue(batch)


class EngineStep:
    def __init__(
        self,
        stream: CudaStream,
        engine: Engine,
        batched: bool,
        sizes: Sequence[int],
        tensors: dict[str, DeviceArray],
        memory: WorkingMemory,
    ) -> None:
        self._stream = stream
        self._engine = engine
        self._tensors = tensors
        self._batched = batched
        # An engine with a batch of one has tensors of its own, and each slot is copied through them.
        self._bound = tensors if batched else {}
        if not batched:
            for name in self._engine.inputs:
                self._bound[name] = stream.zeros((1, *tensors[name].shape[1:]), tensors[name].dtype)
        self._slots = sizes[-1]
        # TensorRT ties a captured graph to its context's shapes, so each size has a context.
        with self._engine.compiling(eager=True):
            self._contexts = {size: self._bind(size) for size in (sizes if batched else [1])}
            needs = [context.update_device_memory_size_for_shapes() for context in self._contexts.values()]
            self._scratch = memory.at_least(max(needs))
            for context in self._contexts.values():
                context.set_device_memory(self._scratch.pointer, self._scratch.nbytes)
                # The first run sets things up in ways that a capture cannot record.
                self._engine.enqueue(context, stream)
                stream.synchronize()

    def enqueue(self, batch: int) -> None:
        if self._batched:
            self._engine.enqueue(self._contexts[batch], self._stream)
            return
        for slot in range(batch):
            for name in self._engine.inputs:
                own = self._bound[name]
                self._stream.copy(own.pointer, self._tensors[name].slot(slot), own.nbytes)
            self._engine.enqueue(self._contexts[1], self._stream)
            for name in self._engine.outputs:
                own = self._bound[name]
                self._stream.copy(self._tensors[name].slot(slot), own.pointer, own.nbytes)

    def _bind(self, batch: int) -> Any:
        context = self._engine.new_context(self._stream, batch)
        for name in self._engine.inputs:
            array = self._bound[name]
            shape = (batch, *array.shape[1:])
            if array.dtype != self._engine.dtype(name) or not context.set_input_shape(name, shape):
                raise BoxwrightError(f"the engine's input {name!r} does not take {array.dtype} {list(shape)}")
        for name in self._engine.outputs:
            self._make_output(name, tuple(context.get_tensor_shape(name)), batch)
        for name in (*self._engine.inputs, *self._engine.outputs):
            context.set_tensor_address(name, self._bound[name].pointer)
        return context

    def _make_output(self, name: str, shape: tuple[int, ...], batch: int) -> None:
        if shape[:1] != (batch,) or min(shape) < 0:
            raise BoxwrightError(
                f"the engine's output {name!r} has the shape {list(shape)} for a batch of {batch}"
            )
        for arrays, slots in ((self._tensors, self._slots), (self._bound, 1)):
            if name not in arrays:
                arrays[name] = self._stream.zeros((slots, *shape[1:]), self._engine.dtype(name))
        if (self._tensors[name].shape[1:], self._tensors[name].dtype) != (
            shape[1:],
            self._engine.dtype(name),
        ):
            raise BoxwrightError(f"the network does not give the {name!r} of its manifest: build it again")
