"""What is known of one camera apart from its objects: its frames, its times and its health."""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from boxwright_client.counting import Event
from boxwright_client.video.news import CameraEvent, Entry, EventKind, iso_time
from boxwright_client.video.updates import Frame, Skipped

Health = Literal["connecting", "online", "offline", "removed", "stopped"]

FRAME_COUNTS = ("frames", "dropped", "thinned", "damaged", "reconnects")
# A stalled camera catches up within this long, and clocks drift apart by too little to matter.
_CLOCK_WINDOW_S = 15.0
_RECENT_DROPS = 200
_LATENCY_STEP_MS, _MOST_STEPPED_MS = 10, 500
_RANDOM = random.Random()  # a program may seed the shared one


@dataclass(slots=True)
class SourceStatistics:
    """Up to date with the frames that the caller has been given."""

    frames: int = 0
    dropped: int = 0  # to keep up with a live source
    thinned: int = 0  # by `max_fps`
    damaged: int = 0  # frames lost to damaged packets
    reconnects: int = 0
    # These are known once it has opened.
    frame_rate: float = 0.0
    stated_frames: int = 0  # 0 where the source does not say
    is_live: bool = False
    has_ended: bool = False
    has_failed: bool = False  # it ended before its end, or was never read


@dataclass
class LastFrame:
    number: int
    time: float
    clock: float | None
    seen_at: float | None


@dataclass
class CameraRecord:
    """It outlasts the camera's streams and workers, so that frame numbers and times keep rising."""

    name: str
    statistics: SourceStatistics = field(default_factory=SourceStatistics)
    is_camera: bool = False  # it is live, or is an address that has not yet shown that it is a recording
    health: Health = "connecting"
    since: float = field(default_factory=time.time)
    reason: str | None = None
    first_size: tuple[int, int] | None = None  # height, width
    index: int = -1  # of the latest frame
    time: float = 0.0
    seen_at: float | None = None  # when that was answered, in Unix time
    watched_s: float = 0.0
    last_track_id: int = 0  # of earlier runs
    events: int = 0
    capped_frames: int = 0
    latencies: Counter[int] = field(default_factory=Counter)  # frames, by upper bound in milliseconds
    limits: Counter[str] = field(
        default_factory=Counter
    )  # recently dropped frames, by what could not keep up
    # A recording whose worker died is read again from its start. This much of it was told before.
    told_frames: int = 0
    told_events: int = 0
    # The least that a frame's arrival was ahead of its time, in this window and in the one before.
    _lead: float = math.inf
    _earlier_lead: float = math.inf
    _window_ends: float = -math.inf

    @classmethod
    def after_frame(cls, name: str, frame: LastFrame) -> "CameraRecord":
        """For a camera's next run. Its frame numbers and times carry on, and its statistics start again."""
        record = cls(name, is_camera=True, index=frame.number, time=frame.time, seen_at=frame.seen_at)
        record._lead = math.inf if frame.clock is None else frame.clock - frame.time
        return record

    @property
    def last_frame(self) -> LastFrame:
        return LastFrame(self.index, self.time, self._clock_at(self.time), self.seen_at)

    def note_health(self, health: Health, reason: str | None = None) -> None:
        if health != self.health:
            self.since = time.time()
        if health == "online":
            self._window_ends, self._lead = -math.inf, math.inf
        self.health, self.reason = health, reason

    def note_frame(self, frame: Frame, now: float) -> None:
        self.statistics.frames += 1
        self.capped_frames += frame.detections.capped
        self.index, self.time, self.seen_at = frame.index, frame.time, now
        if frame.clock is None:
            return
        self.latencies[_latency_bound(1000 * (now - frame.clock))] += 1
        if frame.time > self._window_ends:
            self._earlier_lead, self._lead = self._lead, math.inf
            self._window_ends = frame.time + _CLOCK_WINDOW_S
        self._lead = min(self._lead, frame.clock - frame.time)

    def note_skipped(self, skipped: Skipped) -> None:
        self.statistics.dropped += skipped.dropped
        self.statistics.thinned += skipped.thinned
        self.statistics.damaged += skipped.damaged
        if skipped.limit and skipped.limit != "start":
            self.limits[skipped.limit] += skipped.dropped
            if self.limits.total() > _RECENT_DROPS:
                self.limits = Counter({limit: frames // 2 for limit, frames in self.limits.items()})

    def object_event(self, event: Event) -> CameraEvent:
        details: dict[str, Any] = {"zone": event.place or None}
        if event.kind == "forward" or event.kind == "backward":
            kind: EventKind = "cross"
            details = {"line": event.place, "direction": event.kind}
        else:
            kind = event.kind
        return CameraEvent(
            _event_id(),
            self.name,
            self.index,
            event.time,
            self._clock_at(event.time),
            kind,
            **details,
            seconds=event.seconds,
            count=event.count,
            track_id=event.track_id,
            label=event.label,
            box=event.box,
            score=event.score,
            box_time=event.box_time,
            answers=event.answers,
        )

    def health_event(self) -> CameraEvent:
        kind: EventKind = "online" if self.health == "online" else "offline"
        reason = None if kind == "online" else self.reason or self.health
        return CameraEvent(
            _event_id(), self.name, max(self.index, 0), self.time, self.since, kind, reason=reason
        )

    def entry(self, counts: Entry) -> Entry:
        """The camera's part of the summary. `counts` are its counter's."""
        entry = {key: getattr(self.statistics, key) for key in FRAME_COUNTS} | counts
        if self.capped_frames:
            entry["capped_frames"] = self.capped_frames
        if not self.is_camera:
            return entry
        return entry | {
            "state": self.health,
            "since": iso_time(self.since),
            "reason": self.reason,
            "clock": iso_time(time.time()),
            "limited_by": self.limits.most_common(1)[0][0] if self.limits else None,
            "latency_ms": {str(bound): frames for bound, frames in sorted(self.latencies.items())},
        }

    def for_second_reading(self) -> "CameraRecord":
        told_frames, told_events = max(self.told_frames, self.index + 1), max(self.told_events, self.events)
        return CameraRecord(self.name, told_frames=told_frames, told_events=told_events)

    def _clock_at(self, moment: float) -> float | None:
        """It follows from the camera's own time, so it is right even for a frame that came late."""
        lead = min(self._lead, self._earlier_lead)
        return moment + lead if self.is_camera and lead < math.inf else None


def _event_id() -> str:
    """Ids sort by the millisecond at which they were made."""
    return f"{time.time_ns() // 1_000_000:011x}{_RANDOM.getrandbits(56):014x}"


def _latency_bound(milliseconds: float) -> int:
    if milliseconds <= _MOST_STEPPED_MS:
        return _LATENCY_STEP_MS * max(1, math.ceil(milliseconds / _LATENCY_STEP_MS))
    return _MOST_STEPPED_MS << math.ceil(math.log2(milliseconds / _MOST_STEPPED_MS))
