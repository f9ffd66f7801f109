"""Paints a video's frames on several cores.

Drawing is hundreds of short calls, so more than two threads would only pass Python's lock to each other.
Processes draw instead, each on its own frame of shared memory.
"""

import math
import signal
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cv2
import numpy as np

from boxwright_client.pixel_values import Pixels
from boxwright_tools.detecting.picture_pool import process_context, start_imports
from boxwright_tools.detecting.video import overlay
from boxwright_tools.detecting.video.yuv import Paint, Planes, YuvFormat, YuvPainter

_IMPORTS = (__name__, overlay.__name__)
_THREADS_ALONE = 2


def prepare_processes() -> None:
    """Call it early: their imports take as long as a GPU's first answer."""
    start_imports(*_IMPORTS)


class Painters:
    """Processes start as frames need them. Threads paint if there may be none, or once one has failed."""

    def __init__(self, target: YuvFormat, most_processes: int) -> None:
        self.target, self.frames_at_once = target, most_processes or _THREADS_ALONE
        self._has_processes = most_processes > 0
        self._threads = ThreadPoolExecutor(self.frames_at_once)
        self._idle_processes: deque[_PainterProcess] = deque()
        self._idle_painters: deque[YuvPainter] = deque()
        cv2.setNumThreads(1)  # its pool spins between frames, on cores that the encoder needs

    def submit(self, frame: Planes, paint: Paint | None) -> Future[Pixels]:
        return self._threads.submit(self._painted, frame, paint)

    def close(self) -> None:
        self._threads.shutdown()
        while self._idle_processes:
            self._idle_processes.pop().close()

    def _painted(self, frame: Planes, paint: Paint | None) -> Pixels:
        if self._has_processes and sum(plane.size for plane in frame) <= _shared_bytes(self.target):
            try:
                return self._on_idle(self._idle_processes, _PainterProcess, frame, paint)
            except (EOFError, OSError):  # if the frame was the cause, painting it here raises the reason
                self._has_processes = False
        return self._on_idle(self._idle_painters, YuvPainter, frame, paint)

    def _on_idle(self, idle: deque[Any], kind: type, frame: Planes, paint: Paint | None) -> Pixels:
        try:
            painter = idle.pop()  # the latest, whose caches are warm
        except IndexError:
            painter = kind(self.target)
        result: Pixels = painter.painted(frame, paint)
        idle.append(painter)
        return result


class _PainterProcess:
    def __init__(self, target: YuvFormat) -> None:
        context = process_context(*_IMPORTS)
        self._target, self._memory = target, context.RawArray("B", _shared_bytes(target))
        self._connection, theirs = context.Pipe()
        with theirs:
            context.Process(target=_paint_frames, args=(theirs, self._memory, target), daemon=True).start()

    def painted(self, frame: Planes, paint: Paint | None) -> Pixels:
        shapes = [plane.shape for plane in frame]
        for plane, shared in zip(frame, _arrays_in(self._memory, shapes), strict=True):
            np.copyto(shared, plane)
        self._connection.send((shapes, paint))
        self._connection.recv_bytes()
        return _arrays_in(self._memory, [self._target.shape])[0].copy()

    def close(self) -> None:
        self._connection.close()


def _paint_frames(connection: Connection, memory: Any, target: YuvFormat) -> None:
    """Until the command closes the connection, or dies."""
    # A terminal signals the whole group, and the parent decides when this ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    cv2.setNumThreads(1)
    painter, (result,) = YuvPainter(target), _arrays_in(memory, [target.shape])
    with suppress(Exception):
        while True:
            shapes, paint = connection.recv()
            painter.painted(_arrays_in(memory, shapes), paint, result)
            connection.send_bytes(b"")


def _shared_bytes(target: YuvFormat) -> int:
    """Enough for RGB."""
    return 3 * target.height * target.width


def _arrays_in(memory: Any, shapes: Iterable[tuple[int, ...]]) -> list[Pixels]:
    arrays: list[Pixels] = []
    start = 0
    for shape in shapes:
        arrays.append(np.ndarray(shape, np.uint8, memory, start))
        start += math.prod(shape)
    return arrays
