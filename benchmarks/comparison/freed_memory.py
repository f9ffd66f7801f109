"""Has glibc reuse the rivals' freed tensors, where it would fault in new pages for each image."""

import ctypes

_TOP_PAD_BYTES = 128 << 20
_MMAP_THRESHOLD_BYTES = 32 << 20
# From malloc.h.
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

ENVIRONMENT = {"MALLOC_TOP_PAD_": str(_TOP_PAD_BYTES), "MALLOC_MMAP_THRESHOLD_": str(_MMAP_THRESHOLD_BYTES)}


def keep_in_this_process() -> None:
    """For a forked process, since glibc reads the environment only when a program starts."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TOP_PAD, _TOP_PAD_BYTES)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
