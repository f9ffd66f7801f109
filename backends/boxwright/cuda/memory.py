"""GPU and pinned memory, freed with the objects that own it."""

import copy
import ctypes
import math
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from boxwright.cuda.driver import call, cu


class Address(NamedTuple):
    """A place inside an array, as a kernel's argument."""

    pointer: int


class DevicePicture(NamedTuple):
    """Upright, packed RGB."""

    pointer: int
    height: int
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width


class DeviceArray:
    """A C-ordered array on the current GPU. Its content starts undefined."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.slot_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        self.nbytes = shape[0] * self.slot_bytes
        self.pointer = int(call(cu.cuMemAlloc, max(self.nbytes, 1)))
        self._owner: DeviceArray | None = None  # of the memory, if it is another array's
        weakref.finalize(self, cu.cuMemFree, self.pointer).atexit = False

    def slot(self, index: int) -> int:
        """The address of one entry along the first axis."""
        return self.pointer + index * self.slot_bytes

    def with_smaller_slots(self, shape: tuple[int, ...]) -> "DeviceArray":
        """An array of as many slots, each of this shape, in the same memory."""
        view = copy.copy(self)
        view.shape, view.slot_bytes = (self.shape[0], *shape), math.prod(shape) * self.dtype.itemsize
        view.nbytes, view._owner = self.shape[0] * view.slot_bytes, self
        if view.nbytes > self.nbytes:
            raise ValueError(f"slots of {shape} do not fit in an array of {self.shape}")
        return view


class PinnedArray:
    """A host array that copies at full speed, and that kernels can write to directly."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        host = int(call(cu.cuMemHostAlloc, max(self.nbytes, 1), cu.CU_MEMHOSTALLOC_DEVICEMAP))
        self.pointer = int(call(cu.cuMemHostGetDevicePointer, host, 0))
        memory = (ctypes.c_char * self.nbytes).from_address(host)
        # Tied to the buffer, so that a view keeps the memory alive.
        weakref.finalize(memory, cu.cuMemFreeHost, host).atexit = False
        self.array: NDArray[Any] = np.ndarray(shape, dtype, memoryview(memory))


class GrowingBuffers:
    """Byte buffers that are reused from batch to batch, and replaced when one is too small."""

    def __init__(self, usual_limit: float = math.inf) -> None:
        """A buffer is given room to grow only up to `usual_limit` bytes."""
        self._usual_limit = usual_limit
        self._device: dict[str, DeviceArray] = {}
        self._pinned: dict[str, PinnedArray] = {}

    def device(self, name: str, nbytes: int) -> DeviceArray:
        if name not in self._device or self._device[name].nbytes < nbytes:
            self._device.pop(name, None)
            self._device[name] = DeviceArray((self._with_headroom(nbytes),), np.uint8)
        return self._device[name]

    def pinned(self, name: str, nbytes: int) -> PinnedArray:
        if name not in self._pinned or self._pinned[name].nbytes < nbytes:
            self._pinned.pop(name, None)
            self._pinned[name] = PinnedArray((self._with_headroom(nbytes),), np.uint8)
        return self._pinned[name]

    def clear(self) -> None:
        self._device.clear()
        self._pinned.clear()

    def _with_headroom(self, nbytes: int) -> int:
        """Allocating stalls the whole GPU, so a buffer is made larger than is needed now."""
        return int(max(min(nbytes + nbytes // 2, self._usual_limit), nbytes, 1 << 20))
