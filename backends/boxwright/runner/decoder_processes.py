"""A pool of processes that decode files for a runner.

Threads would not do. With every core decoding, one is often set aside while it holds Python's lock, and the
whole runner then waits. The processes are forked from one that has loaded the libraries, so each takes little
memory. They read a file from its front's memory, and write its pixels to memory that the runner reads.
"""

import mmap
import os
import pickle
import socket
from typing import NamedTuple

import numpy as np

from boxwright.pictures import Picture
from boxwright.refusal import Cause
from boxwright.runner.watchdog import start_module
from boxwright_client.memory_files import create_memory_file
from boxwright_client.pixel_values import Pixels

_WORKER = "boxwright.runner.decoder_worker"
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
# Address space only: a page takes memory once it is written.
MAPPED_BYTES = 1 << 35
MOST_MESSAGE_BYTES = 1 << 16


class Order(NamedTuple):
    token: bytes
    picture: Picture  # without its content, which is from `start` to `stop` of the file that comes with this
    start: int
    stop: int
    pixels_at: int


class Answer(NamedTuple):
    token: bytes
    seconds: float = 0
    shape: tuple[int, ...] = ()
    refusal: tuple[Cause, str] | None = None


class DecoderProcesses:
    """No call waits. If one process dies, or takes over `most_seconds` for a file, they all end."""

    def __init__(self, count: int, most_seconds: int) -> None:
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.parent = start_module([_WORKER, str(count), str(most_seconds)], theirs, _ONE_THREAD)
        file = create_memory_file("boxwright-decoded")
        os.ftruncate(file, MAPPED_BYTES)
        self._pixels = mmap.mmap(file, MAPPED_BYTES)
        socket.send_fds(self._link, [b"\0"], [file])
        os.close(file)

    def send(self, order: Order, file: int) -> None:
        """It raises `OSError` if they have ended."""
        socket.send_fds(self._link, [pickle.dumps(tuple(order))], [file])

    def receive(self) -> Answer | None:
        """None if none has come. It raises `OSError` if they have ended."""
        try:
            message = self._link.recv(MOST_MESSAGE_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        if not message:
            raise ConnectionError("a process that decodes files has crashed, or took too long")
        return Answer(*pickle.loads(message))

    def pixels(self, at: int, shape: tuple[int, ...]) -> Pixels:
        return np.ndarray(shape, np.uint8, self._pixels, at)

    def release_memory(self) -> None:
        """While no pixels are in use."""
        self._pixels.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        self._link.close()
        self.parent.wait()
