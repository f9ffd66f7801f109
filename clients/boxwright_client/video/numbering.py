"""Turns what the network saw of one source into numbered and timed frames."""

import threading
import time as clock
from collections.abc import Iterable, Iterator

from boxwright_client.video.frames import DamagedVideoError, Event, Gap, Setback, VideoFrame
from boxwright_client.video.link import Seen
from boxwright_client.video.protocol import MICROSECONDS, Fate

_GAPS = {Fate.DROPPED: Gap(dropped=1), Fate.THINNED: Gap(thinned=1), Fate.DAMAGED: Gap(damaged=1)}


class Numbering:
    """It outlasts reconnections, so that numbers and times keep rising."""

    def __init__(self, name: str) -> None:
        self.detected = 0
        self.lock = threading.Lock()  # a source that is replaced may overlap its successor
        self._name = name
        self._index = 0
        self._origin: int | None = None
        self._time = -1.0
        self._numbered_at = 0.0
        self._is_in_damage = False

    def restart_clock(self) -> None:
        """The next timestamp is of another source under this name."""
        with self.lock:
            self._origin = None

    def skip(self, frames: int) -> Gap:
        self._index += frames
        return Gap(dropped=frames)

    def events(self, seen: Iterable[Seen]) -> Iterator[Event]:
        for timestamp, fate, detections, pixels in seen:
            if self._origin is None:
                start = self._time + clock.monotonic() - self._numbered_at if self._time >= 0 else 0
                self._origin = timestamp - round(start * MICROSECONDS)
            self._time = time = max((timestamp - self._origin) / MICROSECONDS, self._time + 1 / MICROSECONDS)
            if fate == Fate.DAMAGED and not self._is_in_damage:
                yield Setback(
                    DamagedVideoError(
                        f"it is damaged at {time:.2f} s: frames up to the next key frame are lost"
                    )
                )
            self._is_in_damage = fate == Fate.DAMAGED
            if detections is None:
                yield _GAPS[fate]
            else:
                self.detected += 1
                yield VideoFrame(self._name, self._index, time, detections, pixels)
            self._index += 1
            self._numbered_at = clock.monotonic()
