"""Hears of the frames in which NVDEC has concealed damage.

PyNvVideoCodec asks NVDEC about each frame, but only prints the answer, with C's `printf`, on the thread that
decodes. So C's `stdout` is replaced by a stream that notes such a line and passes on any other. Python's own
output does not go through it.
"""

import atexit
import ctypes
import os
import threading
from contextlib import suppress
from functools import cache

_REPORT = b"Decode Error occurred"
_UNBUFFERED = 2
_Write = ctypes.CFUNCTYPE(ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_reported: set[int] = set()  # threads


class _StreamFunctions(ctypes.Structure):
    _fields_ = (
        ("read", ctypes.c_void_p),
        ("write", _Write),
        ("seek", ctypes.c_void_p),
        ("close", ctypes.c_void_p),
    )


def take_report() -> bool:
    """Whether damage has been reported on this thread since it last asked."""
    if not _reported or (thread := threading.get_ident()) not in _reported:
        return False
    _reported.remove(thread)
    return True


@cache
def listen() -> None:
    libc = ctypes.CDLL(None)
    libc.fopencookie.argtypes = (ctypes.c_void_p, ctypes.c_char_p, _StreamFunctions)
    libc.fopencookie.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopencookie(None, b"w", _StreamFunctions(write=_WRITE)))
    libc.setvbuf(stream, None, _UNBUFFERED, ctypes.c_size_t(0))
    stdout = ctypes.c_void_p.in_dll(libc, "stdout")
    atexit.register(setattr, stdout, "value", stdout.value)  # C may print after Python has ended
    stdout.value = stream.value


def _write(_: int, address: int, size: int) -> int:
    if (text := ctypes.string_at(address, size)).startswith(_REPORT):
        _reported.add(threading.get_ident())
    else:
        with suppress(OSError):
            os.write(1, text)
    return size


_WRITE = _Write(_write)  # it must outlive the stream
