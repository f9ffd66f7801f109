"""What one opening of a source has under way: runs of packets go out, and numbered frames come back."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import av

from boxwright_client.detections import Detections
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.backlog import Backlog, Recording, Run
from boxwright_client.video.protocol import MICROSECONDS, Fate, Limit
from boxwright_client.video.updates import (
    Damaged,
    DamagedVideoError,
    Frame,
    Skipped,
    Stream,
    Update,
)

# Runs grow while their answers come quicker than this, so a GPU's batches fill and a CPU's queue stays short.
_RECORDING_ANSWER_S, _LIVE_ANSWER_S = 1.0, 0.2


class Seen(NamedTuple):
    """What became of one frame."""

    timestamp: int
    fate: Fate
    detections: Detections | None = None
    pixels: Pixels | av.VideoFrame | None = None


class Numbering:
    """Gives a stream's frames numbers and times, which keep rising across its reconnections."""

    def __init__(self, stream: Stream) -> None:
        self.detected = 0
        self.origin: int | None = None  # the timestamp of time 0
        self.opening: list[Update] = []  # to go before the next answer
        # Weak, or a removed stream's video would wait for a full garbage collection, and those are rare.
        self._stream, self._index = weakref.ref(stream), 0
        self._time = -1.0
        self._is_in_damage = False

    def updates(
        self, discarded: int, seen: Iterable[Seen], packets: Backlog | Recording, limit: Limit
    ) -> list[Update]:
        if (stream := self._stream()) is None:
            return []
        updates, self.opening = self.opening, []
        unix_offset = time.time() - time.monotonic()
        self._index += discarded
        skipped = [0, 0, discarded, 0]  # by fate
        for timestamp, fate, detections, pixels in seen:
            if self.origin is None:
                self.origin = timestamp
            seconds, arrived = (timestamp - self.origin) / MICROSECONDS, packets.arrival_of(timestamp)
            if fate == Fate.DAMAGED and not self._is_in_damage:
                reason = f"it is damaged at {seconds:.2f} s: frames up to the next key frame are lost"
                updates.append(Damaged(stream, DamagedVideoError(reason)))
            self._is_in_damage = fate == Fate.DAMAGED
            if detections is None:
                skipped[fate] += 1
            else:
                if any(skipped):
                    updates.append(_skipped(stream, skipped, limit))
                    skipped = [0] * len(Fate)
                self._time = max(seconds, self._time + 1 / MICROSECONDS)
                clock = arrived and arrived + unix_offset
                updates.append(Frame(stream, self._index, self._time, clock, detections, pixels))
                self.detected += 1
            self._index += 1
        return [*updates, _skipped(stream, skipped, limit)] if any(skipped) else updates


def _skipped(stream: Stream, counts: list[int], limit: Limit) -> Skipped:
    _, thinned, dropped, damaged = counts
    return Skipped(stream, dropped, thinned, damaged, limit if dropped else None)


class SendWindow:
    """The unanswered runs, and how long the next may be. Any thread may `finish` it."""

    def __init__(self, packets: Backlog | Recording, numbering: Numbering, most_frames: int) -> None:
        self.packets = packets
        self.is_live = isinstance(packets, Backlog)
        self.finished = threading.Event()
        self.failure: Exception | None = None
        self.unanswered: deque[tuple[Run, float]] = deque()  # each with when it was taken
        self.limit: Limit = "network"
        self.has_ended = False  # its last run has been answered
        self._numbering = numbering
        self.most_frames, self._frames = most_frames, 1
        self._repeats: deque[Run] = deque()
        self._has_given_last = False

    @property
    def has_run(self) -> bool:
        return bool(self._repeats) or (self.packets.is_ready and not self._has_given_last)

    def next_run(self, may_shed: bool) -> Run:
        run = self._repeats.popleft() if self._repeats else self._new_run(may_shed)
        self.unanswered.append((run, time.monotonic()))
        return run

    def repeat(self, earlier: Iterable[Run]) -> None:
        """Give these, and then the unanswered runs, again."""
        self._repeats = deque([*earlier, *(run for run, _ in self.unanswered), *self._repeats])
        self.unanswered.clear()

    def answer(self, seen: Iterable[Seen], held_up_s: float, lacks_cores: bool) -> list[Update]:
        """Of the oldest run. `held_up_s` is the last wait for the caller, who may be the slow one."""
        run, taken_at = self.unanswered.popleft()
        took_s = time.monotonic() - taken_at
        is_quick = took_s + held_up_s < _LIVE_ANSWER_S if self.is_live else took_s < _RECORDING_ANSWER_S
        self._frames = min(self._frames + 1, self.most_frames) if is_quick else -(-self._frames // 2)
        self.has_ended = run.is_last
        is_starting = self.limit == "start"
        limit: Limit = "cores" if lacks_cores and not is_starting else self.limit
        updates = self._numbering.updates(run.discarded, seen, self.packets, limit)
        if is_starting and updates and type(updates[-1]) is Frame:
            self.limit = "network"
        return updates

    def finish(self, failure: Exception | None = None) -> None:
        if not self.finished.is_set():
            self.failure = failure
            self.finished.set()

    def _new_run(self, may_shed: bool) -> Run:
        run = self.packets.take(None if may_shed else self._frames)
        self._has_given_last = run.is_last
        return run
