"""The CUDA driver calls that the product makes, with cuda-python's names and results.

Queued work runs as late as a GPU may run it: when the host waits. So a result that is read too early is junk,
and a pinned input that is changed too early is wrong.
"""

import ctypes
import math
import threading
import time
from collections import deque
from functools import partial
from types import SimpleNamespace

from boxwright.cuda.driver import cu
from tests.support.emulator.kernels import CpuKernel
from tests.support.emulator.memory import DeviceFault, Memory

_OK = cu.CUresult.CUDA_SUCCESS
_MEMORY_BYTES = 16 << 30
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_MOST_THREADS = 1024
# A compiled kernel has one set of fibres and one `__shared__`.
_ONE_AT_A_TIME = threading.RLock()


class _Stream:
    def __init__(self):
        self.queue = deque()
        self.graph = None  # a list while capturing


class Driver:
    def __init__(self):
        self.memory = Memory()
        self.fault = None  # as on a GPU, it lasts
        self.layouts = {}  # of each launcher's parameters, by their address
        self._streams = {}

    def enqueue(self, handle, work):
        stream = self._streams[handle]
        (stream.queue if stream.graph is None else stream.graph).append(work)
        return (_OK,)

    def finish(self):
        for handle in list(self._streams):
            self.cuStreamSynchronize(handle)

    def cuInit(self, *_):
        return (_OK,)

    cuCtxSetCurrent = cuCtxSetLimit = cuGraphDestroy = cuGraphExecDestroy = cuInit
    cuMemHostRegister = cuMemHostUnregister = cuInit

    def cuDriverGetVersion(self):
        return _OK, cu.CUDA_VERSION

    def cuDeviceGetUuid(self, device):
        return _OK, SimpleNamespace(bytes=bytes([device] * 16))

    def cuDeviceGetCount(self):
        return _OK, 1

    def cuDeviceGet(self, index):
        return _OK, index

    cuDevicePrimaryCtxRetain = cuDeviceGet

    def cuDeviceGetName(self, length, device):
        return _OK, b"Emulated GPU"

    def cuDeviceGetAttribute(self, attribute, device):
        is_major = attribute == cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        return _OK, 9 if is_major else 0

    def cuDeviceTotalMem(self, device):
        return _OK, _MEMORY_BYTES

    def cuMemGetInfo(self):
        return _OK, _MEMORY_BYTES, _MEMORY_BYTES

    def cuMemAlloc(self, nbytes, flags=0):
        if any(stream.graph is not None for stream in self._streams.values()):
            return (cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
        return _OK, self.memory.allocate(nbytes)

    cuMemHostAlloc = cuMemAlloc

    def cuMemHostGetDevicePointer(self, address, flags):
        return _OK, address

    def cuMemFree(self, address):
        """Work that is already queued may still use the memory. A graph that is replayed later may not."""
        allocation = self.memory.free(address)
        for stream in list(self._streams.values()):
            stream.queue.append(allocation.check_margins)
        return (_OK,)

    cuMemFreeHost = cuMemFree

    def cuMemcpyAsync(self, target, source, nbytes, handle):
        if not self.memory.holds(source, nbytes) and self._streams[handle].graph is None:
            source = ctypes.string_at(source, nbytes)  # the driver stages ordinary memory at once
        self.enqueue(handle, partial(ctypes.memmove, target, source, nbytes))
        return (_OK,) if self.memory.holds(target, nbytes) else self.cuStreamSynchronize(handle)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, handle):
        for address in (target, source):
            self.memory.require(address, nbytes)
        return self.cuMemcpyAsync(target, source, nbytes, handle)

    def cuMemsetD8Async(self, target, value, nbytes, handle):
        self.memory.require(target, nbytes)
        return self.enqueue(handle, partial(ctypes.memset, target, value, nbytes))

    def cuModuleGetFunction(self, library, name):
        return _OK, CpuKernel(library, name.decode())

    def cuLaunchKernel(self, kernel, *launch):
        grid, block, (_, handle, parameters, _) = launch[:3], launch[3:6], launch[6:]
        fits = all(0 < side <= most for side, most in zip(grid, _LARGEST_GRID, strict=True))
        if not (fits and 0 < math.prod(block) <= _MOST_THREADS):
            return (cu.CUresult.CUDA_ERROR_INVALID_VALUE,)
        kernel.check_layout(self.layouts[parameters])
        return self.enqueue(handle, kernel.bind(grid, block, parameters))

    def cuStreamCreate(self, flags):
        stream = _Stream()
        self._streams[id(stream)] = stream
        return _OK, id(stream)

    def cuStreamSynchronize(self, handle):
        stream = self._streams[handle]
        if stream.graph is not None:
            return (cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)
        with _ONE_AT_A_TIME:
            try:
                while stream.queue and not self.fault:
                    stream.queue.popleft()()
                self.memory.check_margins()
            except DeviceFault as fault:
                self.fault = self.fault or str(fault)
        return (SimpleNamespace(name=self.fault) if self.fault else _OK,)

    def cuStreamQuery(self, handle):
        """Busy the first time that it is asked, so that both answers are met."""
        queue = self._streams[handle].queue
        if not queue or queue[-1] is _asked or self.fault:
            return self.cuStreamSynchronize(handle)
        queue.append(_asked)
        return (cu.CUresult.CUDA_ERROR_NOT_READY,)

    def cuEventCreate(self, flags):
        return _OK, SimpleNamespace(stream=None, time=None)

    def cuEventRecord(self, event, handle):
        event.stream, event.time = handle, None
        return self.enqueue(handle, lambda: setattr(event, "time", time.perf_counter()))

    def cuEventSynchronize(self, event):
        return self.cuStreamSynchronize(event.stream)

    def cuStreamWaitEvent(self, handle, event, flags):
        if event.stream == handle:
            return (_OK,)
        return self.enqueue(handle, partial(self.cuStreamSynchronize, event.stream))

    def cuEventElapsedTime(self, start, stop):
        if None in (start.time, stop.time):
            return (cu.CUresult.CUDA_ERROR_NOT_READY,)
        return _OK, 1000 * (stop.time - start.time)

    def cuStreamBeginCapture(self, handle, mode):
        self._streams[handle].graph = []
        return (_OK,)

    def cuStreamEndCapture(self, handle):
        stream = self._streams[handle]
        graph, stream.graph = stream.graph, None
        return _OK, graph

    def cuGraphInstantiate(self, graph, flags):
        return _OK, graph

    def cuGraphLaunch(self, graph, handle):
        for work in graph:
            self.enqueue(handle, work)
        return (_OK,)


def _asked():
    pass
