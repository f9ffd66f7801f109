"""GPU memory in which one worker leaves tensors for another, who gets a ticket for each.

Triton copies every request's GPU tensor by itself and waits for the copy. Workers take turns on the GPU, so
each wait can last a whole turn. With tickets, a batch moves in one launch.

A board in shared memory holds each locker's lease: 0 when it is free, else the time at which it was filled.
A ticket repeats the lease, so that one whose locker has since been reused is found out.
"""

import ctypes
import mmap
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.driver import call, cu
from boxwright.cuda.memory import DeviceArray
from boxwright_client.errors import BoxwrightError

# The board has no path, so that a killed worker leaves nothing behind.
_BOARD_NAME = "boxwright-lockers"
_HANDLE_BYTES = 64
_HEADER_BYTES = _HANDLE_BYTES + 8  # CUDA's handle, then the size of a locker
_POLL_S = 0.0005


class Ticket(NamedTuple):
    pid: int
    board: int  # a file descriptor of that process
    locker: int
    lease: int


TICKET_BYTES = 8 * len(Ticket._fields)


class Lockers:
    def __init__(self, count: int, locker_bytes: int, lease_seconds: int) -> None:
        """A request that is cancelled between steps never frees its locker, so leases run out."""
        self._memory = DeviceArray((count, locker_bytes), np.uint8)
        handle = call(cu.cuIpcGetMemHandle, self._memory.pointer)
        self._board = os.memfd_create(_BOARD_NAME)
        header = ctypes.string_at(handle.getPtr(), _HANDLE_BYTES) + np.int64(locker_bytes).tobytes()
        os.write(self._board, header + bytes(8 * count))
        self._leases = np.frombuffer(mmap.mmap(self._board, 0), np.int64, offset=_HEADER_BYTES)
        self._lease_ns = lease_seconds * 10**9

    def rent(self, count: int, patience_s: float = 0) -> list[Ticket] | None:
        """None when too few are free `patience_s` after the last one was rented."""
        while True:
            now = time.monotonic_ns()
            free = np.flatnonzero(self._leases <= max(0, now - self._lease_ns))[:count]
            if len(free) == count:
                self._leases[free] = now
                return [Ticket(os.getpid(), self._board, locker, now) for locker in free.tolist()]
            if now > self._leases.max() + patience_s * 1e9:
                return None
            time.sleep(_POLL_S)

    def address(self, ticket: Ticket) -> int:
        return self._memory.slot(ticket.locker)


class _Opened(NamedTuple):
    pointer: int
    locker_bytes: int
    leases: NDArray[np.int64]


class Collector:
    """Reads other workers' lockers."""

    def __init__(self) -> None:
        self._opened: dict[tuple[int, int], _Opened] = {}
        self._held: list[tuple[NDArray[np.int64], Ticket]] = []

    def address(self, ticket: Ticket, nbytes: int) -> int:
        owner = ticket.pid, ticket.board
        if owner not in self._opened:
            self._opened[owner] = _open(*owner)
        pointer, locker_bytes, leases = self._opened[owner]
        if locker_bytes != nbytes or not 0 <= ticket.locker < len(leases):
            raise BoxwrightError("a ticket is not for this tensor")
        self._held.append((leases, ticket))
        return pointer + ticket.locker * nbytes

    def release(self) -> None:
        """Call once the reading is done. It raises if what was read cannot be trusted."""
        held, self._held = self._held, []
        valid = [(leases, ticket) for leases, ticket in held if leases[ticket.locker] == ticket.lease > 0]
        for leases, ticket in valid:
            leases[ticket.locker] = 0
        if len(valid) < len(held):
            raise BoxwrightError("a request waited so long between two steps that its tensor was dropped")


def _open(pid: int, descriptor: int) -> _Opened:
    link = Path(f"/proc/{pid}/fd/{descriptor}")
    # Clients can call a step directly, and so choose these numbers.
    if not str(link.readlink()).startswith(f"/memfd:{_BOARD_NAME}"):
        raise BoxwrightError("a ticket does not come from a Boxwright worker")
    with link.open("r+b") as file:
        board = mmap.mmap(file.fileno(), 0)
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), board[:_HANDLE_BYTES], _HANDLE_BYTES)
    flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    numbers = np.frombuffer(board, np.int64, offset=_HANDLE_BYTES)
    return _Opened(int(call(cu.cuIpcOpenMemHandle, handle, flags)), int(numbers[0]), numbers[1:])
