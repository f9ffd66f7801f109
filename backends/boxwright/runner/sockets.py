"""How fronts find their runner, pass it whole messages, and wait. Linux's abstract sockets leave no file.

`multiprocessing.connection` reads a large one in pieces, and waits for Python's lock after each. Beside a
hundred decoders' threads, that leaves a runner's loop no time for anything else.
"""

import os
import select
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

from boxwright import sizing
from boxwright.cache import digest

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_LENGTH = struct.Struct("Q")
_LONGEST_BUSY_WAIT_S = 0.005
# A run of this many short waits means a light load on a quick network. Any other load needs the core more.
_SHORT_WAITS = 8


def address_of(server_pid: int, model: str, manifest: bytes, device: int) -> str:
    """`model` names one version of one model. The result is the same for all of its fronts."""
    server = server_pid, Path("/proc/self/ns/pid").stat().st_ino  # containers may share a network
    return f"\0boxwright-runner-{digest(server, model, manifest, device)}"


def listen(address: str) -> socket.socket | None:
    """None if another has the address. So of several fronts that miss their runner, one starts it."""
    try:
        return socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    except OSError:
        return None


def connect(address: str) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    if link.connect_ex(address) == 0 and is_our_user(link):
        return link
    link.close()
    return None


def is_our_user(link: socket.socket) -> bool:
    """An abstract socket has no permissions, so each end checks the other."""
    _, user, _ = _CREDENTIALS.unpack(
        link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return bool(user == os.geteuid())


def shut_down(file: int) -> None:
    """Both ends then find it closed, though its descriptor stays open."""
    with suppress(OSError), socket.socket(fileno=os.dup(file)) as link:
        link.shutdown(socket.SHUT_RDWR)


class Channel:
    """One thread may send while another receives. It closes with its last reference."""

    def __init__(self, link: socket.socket) -> None:
        """It takes over the descriptor of `link`."""
        self._link = socket.socket(fileno=link.detach())
        self._readable = select.poll()
        self._readable.register(self._link, select.POLLIN)

    def send(self, message: bytes) -> None:
        self._link.sendall(_LENGTH.pack(len(message)) + message)

    def receive(self) -> bytes:
        """It raises `EOFError` once the other end has gone."""
        return self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))

    def receive_file(self) -> int:
        _, files, _, _ = socket.recv_fds(self._link, 1, 1, socket.MSG_CMSG_CLOEXEC)
        if not files:
            raise EOFError
        return files[0]

    def poll(self, seconds: float = 0) -> bool:
        """Whether a message, or the end, has begun to arrive."""
        return bool(self._readable.poll(1000 * seconds))

    def fileno(self) -> int:
        return self._link.fileno()

    def close(self) -> None:
        self._link.close()

    __del__ = close

    def _read(self, nbytes: int) -> bytes:
        content = b""
        while len(content) < nbytes:  # a signal cuts the wait short
            if not (more := self._link.recv(nbytes - len(content), socket.MSG_WAITALL)):
                raise EOFError
            content += more
        return content


class BusyWait:
    """Polls through waits while they stay short. Waking a core that sleeps adds up to 0.2 ms to a request."""

    def __init__(self) -> None:
        self._is_allowed = sizing.has_core_to_spare()
        self._short_waits = 0
        self._until = 0.0

    def begin(self) -> None:
        self._until = time.monotonic() + _LONGEST_BUSY_WAIT_S

    def is_on(self) -> bool:
        return self._short_waits >= _SHORT_WAITS and time.monotonic() < self._until

    def end(self) -> None:
        """Without a `begin`, it counts as a long wait."""
        was_short = self._is_allowed and time.monotonic() < self._until
        self._short_waits, self._until = self._short_waits + 1 if was_short else 0, 0.0
