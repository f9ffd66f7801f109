"""Processes that decode files for a GPU's runner.

Threads would not do. With every core decoding, one is often set aside while it holds Python's lock, and the
whole runner then waits. Each process is forked from one that has loaded the libraries, so it takes little
memory and starts in milliseconds.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections import deque

import cv2
import numpy as np

from boxwright.pictures import Picture, decode_or_refuse
from boxwright.refusal import RefusalError
from boxwright.runner.sockets import Channel
from boxwright.runner.watchdog import start_module
from boxwright_client.pixel_values import Pixels

# They give way to the work that every other picture needs.
_NICENESS = 10
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class _DecoderProcess:
    """Files and pixels pass through `memory`, the rest through `channel`. Closing it ends the process."""

    def __init__(self, channel: Channel, memory: int) -> None:
        self._channel, self._memory = channel, memory

    def decode(self, picture: Picture) -> Pixels | RefusalError:
        assert isinstance(picture.content, bytes | memoryview)
        nbytes = os.pwrite(self._memory, picture.content, 0)
        self._channel.send(pickle.dumps((picture._replace(content=b""), nbytes)))
        shape, refusal = pickle.loads(self._channel.receive())
        if refusal:
            return RefusalError(*refusal)
        pixels = np.empty(shape, np.uint8)
        os.preadv(self._memory, [pixels.data.cast("B")], 0)
        return pixels

    def close(self) -> None:
        self._channel.close()
        os.close(self._memory)


class DecoderProcesses:
    """Threads may share it. There are as many processes as there have been calls at once."""

    def __init__(self, most_seconds: int) -> None:
        """A process that takes longer over one file ends, even if the runner has gone."""
        self._most_seconds = most_seconds
        self._idle: deque[_DecoderProcess] = deque()
        self._lock = threading.Lock()
        self._start_parent()

    def decode(self, picture: Picture, keep_process: bool) -> Pixels | RefusalError:
        """A process keeps the memory that its largest file needed. It raises if the process dies."""
        try:
            process = self._idle.pop()
        except IndexError:
            process = self._fork()
        try:
            decoded = process.decode(picture)
        except BaseException:
            process.close()
            raise
        if keep_process:
            self._idle.append(process)
        else:
            process.close()
        return decoded

    def end_idle(self) -> None:
        """While no call is under way."""
        while self._idle:
            self._idle.pop().close()

    def _start_parent(self) -> None:
        self._orders, theirs = socket.socketpair()
        with theirs:
            self._parent = start_module([__name__, str(self._most_seconds)], theirs, _ONE_THREAD)

    def _fork(self) -> _DecoderProcess:
        ours, theirs = socket.socketpair()
        memory = os.memfd_create("boxwright-decoding")
        with ours, theirs, self._lock:
            process = _DecoderProcess(Channel(ours), memory)
            if self._parent.poll() is not None:
                self._orders.close()
                self._start_parent()
            socket.send_fds(self._orders, [b"\0"], [theirs.fileno(), memory])
        return process


def _fork_on_order(orders: socket.socket, most_seconds: int) -> None:
    """Until the runner has gone."""
    import imagecodecs

    imagecodecs.png_decode(imagecodecs.png_encode(np.zeros((1, 1, 3), np.uint8)))  # it loads on first use
    cv2.setNumThreads(1)
    os.nice(_NICENESS)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while files := socket.recv_fds(orders, 1, 2)[1]:
        if os.fork() == 0:
            orders.close()
            try:
                _decode_files(Channel(socket.socket(fileno=files[0])), files[1], most_seconds)
            except (EOFError, ConnectionError):
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        for file in files:
            os.close(file)


def _decode_files(channel: Channel, memory: int, most_seconds: int) -> None:
    while True:
        picture, nbytes = pickle.loads(channel.receive())
        signal.alarm(most_seconds)
        decoded = decode_or_refuse(picture._replace(content=os.pread(memory, nbytes, 0)))
        signal.alarm(0)
        if isinstance(decoded, RefusalError):
            channel.send(pickle.dumps((None, (decoded.cause, str(decoded)))))
        else:
            os.pwrite(memory, np.ascontiguousarray(decoded).data.cast("B"), 0)
            channel.send(pickle.dumps((decoded.shape, None)))


if __name__ == "__main__":
    _fork_on_order(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[1]))
