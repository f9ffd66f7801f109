"""A GPU, the one stream that a lane queues its work on, and the clock that times that work."""

import weakref
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda import quick_calls
from boxwright.cuda.driver import CudaError, call, cu
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.probe import check_card, find_gpus
from boxwright.usage import Usage


class CudaStream:
    def __init__(self, gpu_index: int = 0) -> None:
        self.gpu = find_gpus()[gpu_index]
        check_card(self.gpu)
        self.device = call(cu.cuDeviceGet, gpu_index)
        # The primary context is the one that TensorRT and the decoders use.
        self._context = call(cu.cuDevicePrimaryCtxRetain, self.device)
        self.activate()
        self.handle = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._done: Any = None

    @property
    def context(self) -> int:
        return int(self._context)

    def activate(self) -> None:
        """Make this GPU the calling thread's."""
        call(quick_calls.cuCtxSetCurrent, self._context)

    def synchronize(self) -> None:
        if quick_calls.cuStreamQuery(self.handle)[0]:
            call(cu.cuStreamSynchronize, self.handle)

    def is_idle(self) -> bool:
        """Whether the queued work is over. That includes a fault, which `synchronize` then raises."""
        return bool(quick_calls.cuStreamQuery(self.handle)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)

    def sleep_until_idle(self) -> None:
        """Waits without using the CPU, whereas `synchronize` keeps a core busy."""
        call(cu.cuEventSynchronize, self.mark())

    def mark(self) -> Any:
        """An event that fires when all the work queued so far is done. The next call reuses it."""
        if self._done is None:
            flags = cu.CUevent_flags
            self._done = call(
                cu.cuEventCreate, flags.CU_EVENT_DISABLE_TIMING.value | flags.CU_EVENT_BLOCKING_SYNC.value
            )
        call(quick_calls.cuEventRecord, self._done, self.handle)
        return self._done

    def wait_for(self, mark: Any) -> None:
        """Makes work that is queued from now on wait for another stream's `mark`. The host does not wait."""
        call(quick_calls.cuStreamWaitEvent, self.handle, mark, 0)

    def is_usable(self) -> bool:
        """False once a fault has poisoned the context, which only a new process cures."""
        try:
            self.synchronize()
        except CudaError:
            return False
        return True

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queues a copy between any two addresses, on the host or a GPU."""
        if nbytes:
            call(cu.cuMemcpyAsync, target, source, nbytes, self.handle)

    def copy_on_device(self, target: int, source: int, nbytes: int) -> None:
        call(quick_calls.cuMemcpyDtoDAsync, target, source, nbytes, self.handle)

    def upload(self, target: int, values: NDArray[Any]) -> None:
        """An ordinary array may be changed once this returns; a pinned one only after `synchronize`."""
        packed = np.ascontiguousarray(values)
        self.copy(target, packed.ctypes.data, packed.nbytes)

    def download(self, source: DeviceArray, slots: int | None = None, first: int = 0) -> NDArray[Any]:
        return self.read(source.slot(first), (slots or source.shape[0], *source.shape[1:]), source.dtype)

    def read(self, source: int, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
        """Waits for the stream, and gives a copy of the array at this address."""
        values = np.empty(shape, dtype)
        self.copy(values.ctypes.data, source, values.nbytes)
        self.synchronize()
        return values

    def clear(self, target: int, nbytes: int) -> None:
        call(cu.cuMemsetD8Async, target, 0, nbytes, self.handle)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray(shape, dtype)
        self.clear(array.pointer, array.nbytes)
        return array

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        """Record what `enqueue` queues as a CUDA graph, and give a function that replays it."""
        call(cu.cuStreamBeginCapture, self.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            graph = call(cu.cuStreamEndCapture, self.handle)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        call(cu.cuGraphDestroy, graph)

        def replay() -> None:
            call(quick_calls.cuGraphLaunch, executable, self.handle)

        weakref.finalize(replay, cu.cuGraphExecDestroy, executable).atexit = False
        return replay


class StageClock:
    def __init__(self, stream: CudaStream, usage: Usage) -> None:
        self._stream = stream
        self._usage = usage
        self._spare: list[Any] = []
        self._marks: list[tuple[str, Any]] = []
        self._passed: list[tuple[str, Any]] = []

    def begin(self, stage: str) -> None:
        """Work queued from here on counts towards `stage`, or towards nothing if that is empty."""
        if self._marks and self._marks[-1][0] == stage:
            return
        event = self._spare.pop() if self._spare else call(cu.cuEventCreate, 0)
        call(quick_calls.cuEventRecord, event, self._stream.handle)
        self._marks.append((stage, event))

    def wait(self, sleep: bool) -> None:
        """Waits for the stream. Meanwhile it adds up the previous batch's times, which then costs nothing."""
        self.begin("")
        marks, self._marks = self._marks, []
        self.add_up()
        if sleep:
            self._stream.sleep_until_idle()
        else:
            self._stream.synchronize()
        self._passed = marks

    def add_up(self) -> None:
        marks, self._passed = self._passed, []
        self._spare += [event for _, event in marks]
        for (stage, start), (_, stop) in pairwise(marks):
            if stage:
                self._usage.spend(stage, call(quick_calls.cuEventElapsedTime, start, stop) / 1000)
