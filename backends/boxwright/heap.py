"""`serve` has glibc keep freed memory, which is quicker. This gives back what a burst has left."""

import ctypes

RELEASE_INTERVAL_S = 15


def release_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)
