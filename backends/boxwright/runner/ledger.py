"""How much work waits in each front of one runner, in memory that they all see."""

import mmap
import os
import struct

_ENTRY = struct.Struct("qq")  # requests, bytes
_MOST_FRONTS = 64
_BYTES = _MOST_FRONTS * _ENTRY.size


def create_ledger() -> int:
    """The runner's part: a file that it hands to each front."""
    file = os.memfd_create("boxwright-ledger")
    os.ftruncate(file, _BYTES)
    return file


class Ledger:
    """One front's view. It writes only its own entry, so it needs no lock, and until `share` it is alone."""

    def __init__(self, front: int) -> None:
        self._offset = front % _MOST_FRONTS * _ENTRY.size
        self._memory = mmap.mmap(-1, _BYTES)

    def share(self, file: int) -> None:
        self._memory = mmap.mmap(file, _BYTES)

    def post(self, requests: int, nbytes: int) -> None:
        _ENTRY.pack_into(self._memory, self._offset, requests, nbytes)

    def totals(self) -> tuple[int, int]:
        """The requests and the bytes of all fronts."""
        values = memoryview(self._memory).cast("q").tolist()
        return sum(values[::2]), sum(values[1::2])
