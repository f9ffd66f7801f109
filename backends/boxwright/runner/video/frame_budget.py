"""Holds decoders back while the network is behind, since decoded frames are large."""

import threading
from collections import Counter
from collections.abc import Hashable

from boxwright.pictures import Picture


class FrameBudget:
    """A stream with no frame in the network never waits, so one cannot starve another."""

    def __init__(self, most_bytes: int, most_frames_each: int) -> None:
        self._most_bytes, self._most_frames_each = most_bytes, most_frames_each
        self._lock = threading.Lock()
        self._bytes = 0
        self._frames: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, threading.Event] = {}

    def take(self, stream: Hashable, picture: Picture) -> None:
        nbytes, freed = _bytes_of(picture), None
        with self._lock:
            frames = self._frames[stream]
            if frames >= self._most_frames_each or (frames and self._bytes + nbytes > self._most_bytes):
                freed = self._waiting[stream] = threading.Event()
            self._frames[stream] += 1
            self._bytes += nbytes
        if freed:
            freed.wait()

    def give_back(self, stream: Hashable, picture: Picture) -> None:
        """Its own stream may then pass on another frame. Waking them all would cost more than it gains."""
        with self._lock:
            self._bytes -= _bytes_of(picture)
            self._frames[stream] -= 1
            if not self._frames[stream]:
                del self._frames[stream]
            if freed := self._waiting.pop(stream, None):
                freed.set()


def _bytes_of(picture: Picture) -> int:
    return len(picture.content) if isinstance(picture.content, bytes) else picture.content.nbytes
