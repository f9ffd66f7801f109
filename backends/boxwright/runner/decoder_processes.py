"""A pool of processes that decode files for a runner.

Threads would not do. With every core decoding, one is often set aside while it holds Python's lock, and the
whole runner then waits. The processes are forked from one that has loaded the libraries, so each takes little
memory. They read a file from its front's memory, and write its pixels to memory that the runner reads.
"""

import mmap
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from boxwright.heap import Heap
from boxwright.pictures import Picture, decode
from boxwright.refusal import Cause, RefusalError
from boxwright.runner.watchdog import start_module
from boxwright_client.picture_files import plain_png_size
from boxwright_client.pixel_values import Pixels

# They give way to the work that every other picture needs.
_NICENESS = 10
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
# Address space only: a page takes memory once it is written.
_MAPPED_BYTES = 1 << 35
_MOST_MESSAGE_BYTES = 1 << 16
# After a larger picture, a process gives its spare memory back.
_USUAL_PIXELS = 4_000_000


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
            self.parent = start_module([__name__, str(count), str(most_seconds)], theirs, _ONE_THREAD)
        file = os.memfd_create("boxwright-decoded")
        os.ftruncate(file, _MAPPED_BYTES)
        self._pixels = mmap.mmap(file, _MAPPED_BYTES)
        socket.send_fds(self._link, [b"\0"], [file])
        os.close(file)

    def send(self, order: Order, file: int) -> None:
        """It raises `OSError` if they have ended."""
        socket.send_fds(self._link, [pickle.dumps(tuple(order))], [file])

    def receive(self) -> Answer | None:
        """None if none has come. It raises `OSError` if they have ended."""
        try:
            message = self._link.recv(_MOST_MESSAGE_BYTES, socket.MSG_DONTWAIT)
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


def main() -> None:
    count, most_seconds, descriptor = map(int, sys.argv[1:])
    link = socket.socket(fileno=descriptor)
    for number in (signal.SIGINT, signal.SIGTERM):  # they end with the runner, which first drains
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(1)
    os.nice(_NICENESS)
    pixels = mmap.mmap(socket.recv_fds(link, 1, 1)[1][0], _MAPPED_BYTES)
    children = set()
    for _ in range(count):
        if (child := os.fork()) == 0:
            try:
                _decode_files(link, pixels, most_seconds)
            except ConnectionError:
                pass
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        children.add(child)
    for child in children - {os.wait()[0]}:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    os._exit(0)


def _decode_files(link: socket.socket, pixels: mmap.mmap, most_seconds: int) -> None:
    """Until the runner has gone."""
    heap = Heap()
    while (received := socket.recv_fds(link, _MOST_MESSAGE_BYTES, 1))[1]:
        order, (file,) = Order(*pickle.loads(received[0])), received[1]
        began = time.monotonic()
        signal.alarm(most_seconds)
        try:
            answer = Answer(order.token, shape=_decode(order, file, pixels))
        except RefusalError as refusal:
            answer = Answer(order.token, refusal=(refusal.cause, str(refusal)))
        signal.alarm(0)
        os.close(file)
        link.send(pickle.dumps(tuple(answer._replace(seconds=time.monotonic() - began))))
        if order.picture.pixel_count > _USUAL_PIXELS:
            heap.release_if_grown()


def _decode(order: Order, file: int, pixels: mmap.mmap) -> tuple[int, ...]:
    content = os.pread(file, order.stop - order.start, order.start)
    if (decoded := _decode_plain_png(content)) is None:
        decoded = decode(order.picture._replace(content=content))
    if decoded.size > 3 * order.picture.pixel_count:
        raise RefusalError("corrupt", "the image does not decode to the size in its header")
    np.ndarray(decoded.shape, np.uint8, pixels, order.pixels_at)[...] = decoded
    return decoded.shape


def _decode_plain_png(content: bytes) -> Pixels | None:
    """In half of libpng's time. Kornia keeps Python's lock, so it would hold up any other thread."""
    if size := plain_png_size(content):
        import kornia_rs

        with suppress(Exception):  # the only type that it raises. `decode` then judges the file
            return np.asarray(kornia_rs.io.decode_image_png_u8(content, size, "rgb"))
    return None


if __name__ == "__main__":
    main()
