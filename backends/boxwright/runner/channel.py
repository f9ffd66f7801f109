"""Whole messages over a socket.

`multiprocessing.connection` reads a large one in pieces, and waits for Python's lock after each. Beside a
hundred decoders' threads, that leaves a runner's loop no time for anything else.
"""

import select
import socket
import struct

_LENGTH = struct.Struct("Q")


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
