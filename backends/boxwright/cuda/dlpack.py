"""Just enough DLPack to pass GPU tensors to and from Triton without torch."""

import ctypes
import math
from typing import Any, NamedTuple

from boxwright.cuda.memory import DeviceArray

_CUDA = 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2}
_CAPSULE_NAME = b"dltensor"
_Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# The memory belongs to the workspace, but Triton calls the deleter without checking for null.
_DO_NOTHING = _Deleter(lambda _: None)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", _Deleter),
    )


class Borrowed(NamedTuple):
    pointer: int
    slots: int
    slot_bytes: int
    gpu_index: int | None  # None on the host


def borrow(capsule: object) -> Borrowed:
    """Where a C-ordered tensor is. The address is good for as long as the capsule's owner lives."""
    tensor = _ManagedTensor.from_address(_open_capsule(capsule, _CAPSULE_NAME))
    gpu_index = tensor.device_id if tensor.device_type == _CUDA else None
    slots, *sides = tensor.shape[: tensor.ndim]
    return Borrowed(tensor.data + tensor.byte_offset, slots, math.prod(sides) * tensor.bits // 8, gpu_index)


class Lender:
    """Makes capsules for runs of an array's slots, each flattened. They last as long as the lender."""

    def __init__(self, array: DeviceArray, gpu_index: int) -> None:
        self._array = array
        self._gpu_index = gpu_index
        self._tensors: dict[tuple[int, int], _ManagedTensor] = {}

    def lend(self, start: int, stop: int) -> Any:
        if (start, stop) not in self._tensors:
            array = self._array
            self._tensors[start, stop] = _ManagedTensor(
                data=array.slot(start),
                device_type=_CUDA,
                device_id=self._gpu_index,
                ndim=2,
                type_code=_TYPE_CODES[array.dtype.kind],
                bits=8 * array.dtype.itemsize,
                lanes=1,
                shape=(ctypes.c_int64 * 2)(stop - start, math.prod(array.shape[1:])),
                deleter=_DO_NOTHING,
            )
        return _new_capsule(ctypes.addressof(self._tensors[start, stop]), _CAPSULE_NAME, None)
