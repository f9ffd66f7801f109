"""Linux's files in memory, which have no path.

conda's Python is built against an old C library, so it has neither `os.memfd_create` nor the names of seals.
"""

import ctypes
import os

# From linux/memfd.h and linux/fcntl.h.
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
ADD_SEALS, GET_SEALS, SEAL_SHRINK = 1033, 1034, 2


def create_memory_file(name: str) -> int:
    """Its descriptor."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if file < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return file
