"""Gives freed memory back to the system after a load or a burst. Under `serve`, glibc would keep it all."""

import ctypes

import psutil

RELEASE_INTERVAL_S = 15
# Ordinary requests use about this much, so releasing less would only cause page faults.
_WORTH_RELEASING_BYTES = 32 << 20


class Heap:
    def __init__(self) -> None:
        _release()  # building an engine frees over 100 MiB, which would otherwise count as settled
        self._settled_bytes = _private_bytes()

    def release_if_grown(self) -> None:
        if _private_bytes() > self._settled_bytes + _WORTH_RELEASING_BYTES:
            _release()


def _release() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)
