"""A source's packets as runs: a recording's as they are asked for, and a camera's as they have come."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from boxwright_client.errors import InvalidInputError
from boxwright_client.video.protocol import MICROSECONDS

MOST_RUN_BYTES = 4 << 20
MOST_RUN_PACKETS = 256

# A frame that has waited this long is dropped, though it must still be decoded.
_STALE_S = 0.25
# After this long even decoding is behind, so everything before the newest key frame goes.
_HOPELESS_S = 2.0
_MOST_BYTES = 64 << 20
# A burst, such as an HLS segment, is due a little faster than it plays, so that a head start wears off.
_PACE = 0.9
_LONGEST_BURST_S = 12.0
_MOST_ARRIVALS = 4096


class Run(NamedTuple):
    """Packets that follow each other: FFmpeg's own, or `RawPacket`s."""

    packets: list[Any]
    newest: int | None = None  # only this many of the last frames are wanted
    is_last: bool = False
    discarded: int = 0  # packets before these
    due_at: float | None = None  # of its first packet, if the server may shed it


class Recording:
    """It is read by the thread that takes its runs."""

    is_ready, ready_at = True, 0.0

    def __init__(self, packets: Iterator[Any]) -> None:
        self.failure: InvalidInputError | None = None  # why it ended too soon
        self._packets = packets

    def take(self, frames: int | None) -> Run:
        taken, nbytes = [], 0
        try:
            for packet in self._packets:
                taken.append(packet)
                nbytes += packet.size
                if len(taken) == frames or nbytes >= MOST_RUN_BYTES:
                    return Run(taken)
        except InvalidInputError as error:
            self.failure = error
        return Run(taken, is_last=True)

    def arrival_of(self, timestamp: int) -> None:
        return None


class Backlog:
    """A camera's packets, between the thread that reads them and the one that sends them."""

    def __init__(self) -> None:
        self.ready_at = math.inf  # when its packets are to be sent
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Any, float]] = deque()  # each with when it is due
        self._arrivals: dict[int, float] = {}
        self._bytes = self._discarded = self._latest = 0
        self._needs_key_frame = self._has_ended = False
        self._due = self._arrived = 0.0

    @property
    def is_ready(self) -> bool:
        return self.ready_at <= time.monotonic()

    def add(self, packet: Any, arrived: float, send_by: float) -> None:
        now, timestamp = time.monotonic(), packet.pts or 0
        played_s = max(0, timestamp - self._latest) / MICROSECONDS if self._due else 0
        self._due = min(max(now, self._due + _PACE * played_s), now + _LONGEST_BURST_S)
        self._latest, self._arrived = max(self._latest, timestamp), arrived
        with self._lock:
            waiting, arrivals = self._waiting, self._arrivals
            is_hopeless = packet.is_keyframe and waiting and now - waiting[0][1] > _HOPELESS_S
            if is_hopeless or self._bytes > _MOST_BYTES:
                self._discarded += len(waiting)
                waiting.clear()
                self._bytes, self._needs_key_frame, self.ready_at = 0, True, math.inf
            if self._needs_key_frame and not packet.is_keyframe:
                self._discarded += 1
                return
            waiting.append((packet, self._due))
            self._needs_key_frame, self.ready_at = False, min(self.ready_at, send_by)
            self._bytes += packet.size
            arrivals[timestamp] = arrived
            if len(arrivals) > _MOST_ARRIVALS:  # of packets that gave no frame
                del arrivals[next(iter(arrivals))]

    def end(self) -> None:
        with self._lock:
            self._has_ended, self.ready_at = True, 0

    def take(self, frames: int | None) -> Run:
        """A run with at most `frames` to detect, less any stale ones. With None, the server is to choose."""
        stale_before, most = time.monotonic() - _STALE_S, frames or MOST_RUN_PACKETS
        packets: list[Any] = []
        fresh = nbytes = 0
        with self._lock:
            waiting = self._waiting
            due_at = waiting[0][1] if waiting and frames is None else None
            while waiting and fresh < most and nbytes < MOST_RUN_BYTES and len(packets) < MOST_RUN_PACKETS:
                packet, due = waiting.popleft()
                packets.append(packet)
                fresh += due >= stale_before
                nbytes += packet.size
            self._bytes -= nbytes
            discarded, self._discarded = self._discarded, 0
            if not waiting:
                self.ready_at = math.inf
            newest = None if frames is None or fresh == len(packets) else max(1, fresh)
            return Run(packets, newest, self._has_ended and not waiting, discarded, due_at)

    def arrival_of(self, timestamp: int) -> float:
        """By `time.monotonic`. It answers once for each frame."""
        with self._lock:
            return self._arrivals.pop(timestamp, self._arrived)
