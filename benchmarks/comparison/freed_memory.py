"""Gives a client process, or the bare loop, the allocator settings that every server has."""

import ctypes

from boxwright_tools.server import allocator

# From malloc.h.
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def keep_in_this_process() -> None:
    """glibc reads the environment only when a program starts."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TOP_PAD, allocator.TOP_PAD_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, allocator.MMAP_THRESHOLD_BYTES)
