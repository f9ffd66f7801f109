"""How much work waits in each front of one runner, and that runner's pace, in memory that they all see."""

import math
import mmap
import os
import struct

_ENTRY = struct.Struct("qq")  # requests, bytes
_MOST_FRONTS = 64
_PACE, _PACE_AT = struct.Struct("d"), _MOST_FRONTS * _ENTRY.size
_BYTES = _PACE_AT + _PACE.size


def create_ledger() -> int:
    """The runner's part: a file that it hands to each front."""
    file = os.memfd_create("boxwright-ledger")
    os.ftruncate(file, _BYTES)
    return file


def post_pace(ledger: int, seconds_a_picture: float) -> None:
    os.pwrite(ledger, _PACE.pack(seconds_a_picture), _PACE_AT)


class Ledger:
    """One front's view. It writes only its own entry, so it needs no lock, and until `share` it is alone."""

    def __init__(self, front: int) -> None:
        self._offset = front % _MOST_FRONTS * _ENTRY.size
        self._memory = mmap.mmap(-1, _BYTES)

    def share(self, file: int) -> None:
        self._memory = mmap.mmap(file, _BYTES)

    def post(self, requests: int, nbytes: int) -> None:
        _ENTRY.pack_into(self._memory, self._offset, requests, nbytes)

    def seconds_a_picture(self) -> float:
        """In the runner's last batch, without the wait for a lane."""
        return float(_PACE.unpack_from(self._memory, _PACE_AT)[0]) or math.inf

    def totals(self) -> tuple[int, int]:
        """The requests and the bytes of all fronts."""
        values = memoryview(self._memory)[:_PACE_AT].cast("q").tolist()
        return sum(values[::2]), sum(values[1::2])
