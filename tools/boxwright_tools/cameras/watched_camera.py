"""One camera as the service knows it: its health and totals, and what its news adds to the history."""

import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from yaml import MappingNode, Node

from boxwright_client.counting import Places
from boxwright_client.video.camera_group import SavedCamera
from boxwright_client.video.camera_record import FRAME_COUNTS, CameraRecord
from boxwright_client.video.cameras import Camera, CameraPlan
from boxwright_client.video.news import CameraEvent, Status, iso_time
from boxwright_tools.cameras.checkpoints import checkpoint_of, resumed
from boxwright_tools.cameras.history import CameraMemory, Changes, Checkpoint, Tally

_LINE_DIRECTIONS = ("forward", "backward")
_FRAME_COUNTS = (*FRAME_COUNTS, "capped_frames")
_HEALTH_KEYS = (*_FRAME_COUNTS, "limited_by", "latency_ms", "clock")


class WatchedCamera:
    """The service's thread changes it, and any may read it."""

    def __init__(
        self,
        name: str,
        settings: Camera,
        memory: CameraMemory,
        checkpoint: Checkpoint | None,
        totals: Counter[tuple[str, str]],
    ) -> None:
        self.name, self.settings, self.memory = name, settings, memory
        self.node: Node = MappingNode("", [])  # its settings as they are written
        self.plan: CameraPlan | None = None  # the one that its worker has
        self.snapshot: bytes | None = None  # the latest
        self.health: dict[str, Any] = {"state": "connecting", "since": iso_time(time.time()), "reason": None}
        self.health |= {"fps": 0.0, **dict.fromkeys(_FRAME_COUNTS, 0), "limited_by": None, "latency_ms": {}}
        self.saved_at = 0.0  # its last checkpoint, by `time.monotonic`
        self.capped_at = -math.inf  # when an answer last reached a limit, by the same clock
        self._totals, self._inside = totals, Counter[str]()
        self._checkpoint = checkpoint
        self._saved: tuple[bytes, bytes] | None = None
        self._watched_s, self._rate_from = 0.0, (time.monotonic(), 0)

    @property
    def places(self) -> Places:
        return self.settings.places

    @property
    def size(self) -> tuple[int, int] | None:
        """Of the picture that its places are drawn on."""
        width, height = self.memory[:2]
        return self.places.size or ((width, height) if width and height else None)

    def counts(self) -> dict[str, dict[str, int]]:
        places = self.places
        counts = {name: {way: self._totals[name, way] for way in _LINE_DIRECTIONS} for name in places.lines}
        for name in places.zones:
            visits = {"inside": max(0, self._inside[name]), "entered": self._totals[name, "enter"]}
            counts[name] = counts.get(name, {}) | visits
        return counts

    def with_size(self, plan: CameraPlan) -> CameraPlan:
        return plan._replace(places=replace(plan.places, size=self.size))

    def resume(self) -> SavedCamera:
        """Whoever was in view when `watch` last ran is not counted again. Ask once."""
        saved, self._checkpoint = resumed(self.name, self.settings.source.name, self._checkpoint), None
        if not saved.record.told_events:  # a recording's second reading must give the same ids
            saved.record.last_track_id = self.memory.last_track_id
        return saved

    def note_state(self, state: str, reason: str | None = None) -> None:
        since = self.health["since"] if state == self.health["state"] else iso_time(time.time())
        self.health = self.health | {"state": state, "since": since, "reason": reason}

    def note_event(self, event: CameraEvent, changes: Changes, has_footage: bool) -> None:
        # It went offline when it was last known to be online, which may be long before anyone noticed.
        noted = (event.kind == "offline" and self.memory.online_at) or event.clock
        clock = round(noted or time.time(), 3)
        fields = event._replace(clock=clock).to_dict()
        if has_footage:
            fields |= {"snapshot": f"/events/{event.id}/snapshot.jpg", "clip": f"/events/{event.id}/clip.mp4"}
        changes.events.append((clock, fields))
        if event.kind in ("cross", "enter"):
            place, direction = event.line or event.zone or "", event.direction or "enter"
            self._totals[place, direction] += 1
            changes.count(Tally(self.name, place, direction, event.label or "?"), clock)
        if event.zone and event.kind in ("enter", "exit"):
            self._inside[event.zone] += 1 if event.kind == "enter" else -1
        if event.kind in ("online", "offline"):
            self.note_state(event.kind, event.reason)
            self.remember(changes, online_at=clock if event.kind == "online" else None)
        elif clock > (self.memory.online_at or clock):
            self.remember(changes, online_at=clock)
        if (event.track_id or 0) > self.memory.last_track_id:
            self.remember(changes, last_track_id=event.track_id)

    def note_status(self, status: Status, changes: Changes) -> None:
        entry, now = status.entry, time.monotonic()
        self._inside = Counter({name: sum(zone["inside"].values()) for name, zone in entry["zones"].items()})
        if self.memory.online_at and entry["frames"] != self.health["frames"]:
            self.remember(changes, online_at=time.time())
        if entry.get("capped_frames", 0) > self.health["capped_frames"]:
            self.capped_at = now
        self.health = self.health | {key: entry[key] for key in _HEALTH_KEYS if key in entry}
        if (elapsed_s := now - self._rate_from[0]) > 1.5:
            self.health["fps"] = round(max(0, entry["frames"] - self._rate_from[1]) / elapsed_s, 1)
            self._rate_from = now, entry["frames"]
        self.note_watched(status.watched_s - self._watched_s, changes)
        self._watched_s = status.watched_s

    def note_watched(self, seconds: float, changes: Changes) -> None:
        places = [(name, way) for name in self.places.lines for way in _LINE_DIRECTIONS]
        for place, direction in places + [(name, "enter") for name in self.places.zones]:
            changes.add_watched(self.name, place, direction, max(0.0, seconds), time.time())

    def note_stop(self, reason: str, changes: Changes) -> None:
        if self.memory.online_at:
            record = CameraRecord(self.name, health="offline", reason=reason)
            self.note_event(record.health_event(), changes, has_footage=False)

    def remember(self, changes: Changes, **facts: Any) -> None:
        self.memory = changes.cameras[self.name] = self.memory._replace(**facts)

    def save(self, pickled: tuple[bytes, bytes], changes: Changes) -> None:
        if pickled != self._saved:  # a report's events all come with the same state
            changes.checkpoints[self.name] = checkpoint_of(self.settings.source.name, *pickled)
        self._saved, self.saved_at = pickled, time.monotonic()
