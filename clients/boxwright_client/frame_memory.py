"""Memory in which a client lends its pictures to a server of the same user on the same machine.

It is a file with no path. A request holds a `FrameReference` in place of a picture file, and the server opens
the memory through /proc, which the kernel allows only to that user. The file's name is a secret that the
reference must repeat, so no other client can make the server read it.
"""

import math
import mmap
import os
import secrets
import struct
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from boxwright_client.memory_files import ADD_SEALS, SEAL_SHRINK, create_memory_file
from boxwright_client.pixel_values import Pixels

MARK, JPEG_MARK = b"\x89BWFRAME", b"\x89BWJPEG "
# Address space only: a page takes memory once it is written.
MEMORY_BYTES = 1 << 30
_REFERENCE = struct.Struct(f"<{len(MARK)}x16s5I")


class FrameReference(NamedTuple):
    """Where RGB pixels are or, after `JPEG_MARK`, a file of `height` bytes."""

    secret: bytes
    pid: int
    descriptor: int
    start: int
    height: int
    width: int

    def pack(self) -> bytes:
        return MARK + _REFERENCE.pack(*self)[len(MARK) :]

    @classmethod
    def unpack(cls, data: bytes) -> "FrameReference":
        """It raises `struct.error` if the length is wrong."""
        return cls(*_REFERENCE.unpack(data))


def memory_name(secret: bytes) -> str:
    return f"boxwright-frames-{secret.hex()}"


class FrameMemory:
    """Threads may share it. It makes its file for the first array."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memory: mmap.mmap | None = None
        self._secret, self._pid, self._descriptor = b"", 0, 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # starts, by size
        self._end = 0
        self._is_closed = False

    def take(self, shape: tuple[int, ...]) -> tuple[Pixels, bytes] | None:
        """An array to fill, and its packed reference. Its place is free again once the array is gone."""
        size = max(1 << (math.prod(shape) - 1).bit_length(), mmap.PAGESIZE)
        with self._lock:
            if not self._is_usable():
                return None
            if free := self._free[size]:
                start = free.pop()  # the latest, whose pages are warm
            elif self._end + size <= MEMORY_BYTES:
                start, self._end = self._end, self._end + size
            else:
                return None
            pixels: Pixels = np.ndarray(shape, np.uint8, self._memory, start)
        weakref.finalize(pixels, free.append, start)
        return pixels, FrameReference(self._secret, self._pid, self._descriptor, start, *shape[:2]).pack()

    def hold_jpeg(self, file: bytes | memoryview) -> tuple[memoryview, bytes] | None:
        """A copy, and its packed reference. Its place is free again once the copy is gone."""
        if not (taken := self.take((len(file), 1))):
            return None
        copy = taken[0].data.cast("B")
        copy[:] = file  # NumPy would hand Python's lock to another thread, which takes longer than this
        return copy, JPEG_MARK + taken[1][len(MARK) :]

    def close(self) -> None:
        """Arrays that are still in use stay whole."""
        with self._lock:
            if self._memory and self._is_usable():
                for size, free in self._free.items():
                    while free:
                        self._memory.madvise(mmap.MADV_REMOVE, free.pop(), size)
                self._close_file()
            self._is_closed, self._memory = True, None

    def _is_usable(self) -> bool:
        if not (self._memory or self._is_closed):
            with suppress(AttributeError, ImportError, OSError):  # only Linux has such files
                self._open()
            self._is_closed = not self._memory
        # A forked child would write over its parent's pictures.
        return not self._is_closed and self._pid == os.getpid()

    def _open(self) -> None:
        import fcntl

        self._secret, self._pid = secrets.token_bytes(16), os.getpid()
        self._descriptor = create_memory_file(memory_name(self._secret))
        self._close_file = weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, MEMORY_BYTES)
        fcntl.fcntl(self._descriptor, ADD_SEALS, SEAL_SHRINK)
        self._memory = mmap.mmap(self._descriptor, MEMORY_BYTES)
