"""Reads a small file from one of Linux's own disks without giving up Python's lock.

Python gives it up for each system call. Among many callers, passing it to and fro costs several times what
reading a photo does. So these calls go through `ctypes.PyDLL`, which keeps it. Nothing that may wait for long
is read this way: not a pipe, not a network's file, and not a page that the kernel has yet to fetch.
"""

import ctypes
import os
import stat
import struct
import sys
from typing import Any

_MOST_BYTES = 2_000_000  # copied in a fraction of a millisecond
_MOST_FOLDERS = 10_000
# From linux/magic.h: ext4, XFS, Btrfs, F2FS, ZFS, tmpfs and overlayfs.
_LOCAL_SYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x2FC12FC1, 0x01021994, 0x794C7630}
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _STATX_TYPE_AND_SIZE = -100, 0x100, 0x1000, 0x201
_RWF_NOWAIT = 8  # conda's Python does not name it
_STATX_MODE_AND_SIZE = struct.Struct("=28xH10xQ")
_Status = ctypes.c_char * 256  # a `struct statx` or `struct statfs`

_libc: Any = ctypes.PyDLL(None) if sys.platform == "linux" else None
_IS_USABLE = sys.maxsize > 2**32 and hasattr(_libc, "statx") and hasattr(_libc, "preadv2")
_local_folders: dict[str, bool] = {}
# Given no source, it leaves the bytes for its caller to fill, which saves clearing and copying them.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class _IoVector(ctypes.Structure):
    _fields_ = (("start", ctypes.c_char_p), ("size", ctypes.c_size_t))


def note_folder(path: str) -> None:
    """Of a file that was read in the usual way. Asking what kind of disk it is on may wait too."""
    if _IS_USABLE and (folder := _folder_of(path)) not in _local_folders:
        if len(_local_folders) >= _MOST_FOLDERS:
            _local_folders.clear()
        ctypes.CDLL(None).statfs(os.fsencode(folder or "."), status := _Status())
        _local_folders[folder] = int.from_bytes(status.raw[:8], sys.byteorder) in _LOCAL_SYSTEMS


def read_local_file(path: str, may_wait: bool) -> bytes | None:
    """None if it must be read in the usual way, which also explains any failure."""
    if not (_local_folders.get(_folder_of(path)) and path.isprintable()):
        return None
    # A link may lead to any disk, and even opening a pipe would wake its writer.
    if not _size_if_small(_AT_FDCWD, name := os.fsencode(path), _AT_SYMLINK_NOFOLLOW):
        return None
    if (descriptor := _libc.open(name, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)) < 0:
        return None
    try:
        # Asked again, since a new file may just have taken the name.
        if not (size := _size_if_small(descriptor, b"", _AT_EMPTY_PATH)):
            return None
        content: bytes = _new_bytes(None, size)
        vector = ctypes.byref(_IoVector(content, size))
        if _libc.preadv2(descriptor, vector, 1, ctypes.c_long(0), _RWF_NOWAIT) == size:
            return content
        return os.read(descriptor, size) if may_wait else None
    finally:
        _libc.close(descriptor)


def _size_if_small(descriptor: int, name: bytes, flags: int) -> int:
    """0 for anything but a small, regular file."""
    _libc.statx(descriptor, name, flags, _STATX_TYPE_AND_SIZE, status := _Status())
    mode, size = _STATX_MODE_AND_SIZE.unpack_from(status)
    return size if stat.S_ISREG(mode) and size <= _MOST_BYTES else 0


def _folder_of(path: str) -> str:
    return path[: path.rfind("/") + 1]
