"""One camera's counts of tracks, crossings and visits."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from boxwright_client.counting.objects import BorderSide, CountedObject, CountedObjects, Sighting, foot
from boxwright_client.counting.shapes import Line, Zone
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking.tracker import LONGEST_UNSEEN_S

# An object is clear of a border at this share of its size, or this many pixels if that is more.
_CLEAR_SHARE, _CLEAR_PIXELS = 0.25, 8.0


class Event(NamedTuple):
    kind: Literal["forward", "backward", "enter", "exit"]
    place: str  # the line's or zone's name
    track_id: int
    label: str
    time: float
    seconds: float | None = None  # for an exit: how long it was inside


class TrackCounter:
    """Counts the tracks of one `Tracker`. An object's position is the middle of its box's lower edge."""

    def __init__(
        self, lines: Mapping[str, Line] | None = None, zones: Mapping[str, Zone] | None = None
    ) -> None:
        self.lines: Mapping[str, Line] = {}
        self.zones: Mapping[str, Zone] = {}
        self.capped_frames = 0  # those whose answer reached its cap, so that objects may have gone uncounted
        self._objects = CountedObjects()
        self._highest_id = 0
        self._time = 0.0
        self._watched_s = 0.0  # it stands still while a camera is away, as the tracker's patience does
        self._track_counts: Counter[str] = Counter()
        self._crossings: dict[str, dict[str, Counter[str]]] = {}
        self._entries: dict[str, Counter[str]] = {}
        self._finished_seconds: defaultdict[str, float] = defaultdict(float)
        self.reshape(lines or {}, zones or {})

    def reshape(self, lines: Mapping[str, Line], zones: Mapping[str, Zone]) -> list[Event]:
        """Replaces the lines and zones. Counts carry on by name, and moving a line crosses nothing."""
        events = []
        for each in self._objects.all():
            each.lines = {
                name: side for name, side in each.lines.items() if lines.get(name) == self.lines[name]
            }
            events += [self._exit(each, name) for name in list(each.visits) if name not in zones]
        self.lines, self.zones = dict(lines), dict(zones)
        for name in lines:
            self._crossings.setdefault(name, {"forward": Counter(), "backward": Counter()})
        for name in zones:
            self._entries.setdefault(name, Counter())
        return events

    def update(self, tracked: Detections, time: float) -> list[Event]:
        """What has happened since the last frame. An object that vanishes in a zone exits 5 s later."""
        if tracked.track_ids is None:
            raise InvalidInputError("counting needs track ids: pass track=True, or use a Tracker")
        self.capped_frames += tracked.capped
        step, self._time = time - self._time, time
        self._watched_s += step if step <= LONGEST_UNSEEN_S else 0
        ids, events = tracked.track_ids.tolist(), []
        if (highest := max(ids, default=0)) > self._highest_id:
            pairs = zip(ids, tracked.labels, strict=True)
            self._track_counts.update(label for track_id, label in pairs if track_id > self._highest_id)
            self._highest_id = highest
        if self.lines or self.zones:
            sightings = map(Sighting, ids, tracked.labels, tracked.scores.tolist(), tracked.boxes.tolist())
            for each in self._objects.see(list(sightings)):
                each.time, each.watched_s, (x1, y1, x2, y2) = time, self._watched_s, each.box
                margin = max(_CLEAR_PIXELS, _CLEAR_SHARE * math.sqrt(abs((x2 - x1) * (y2 - y1))))
                events += [*self._cross(each, margin), *self._visit(each, margin)]
        return events + self._forget(self._watched_s - LONGEST_UNSEEN_S)

    def finish(self) -> list[Event]:
        """Call at the end. Gives the exits of objects that have vanished, but not of those still in view."""
        return self._forget(self._watched_s)

    def summary(self) -> dict[str, Any]:
        """The counts, ready for JSON. `mean_seconds` includes visits that are still under way."""
        inside: dict[str, Counter[str]] = {name: Counter() for name in self._entries}
        seconds = self._finished_seconds.copy()
        for each in self._objects.all():
            for name, (since, _, label) in each.visits.items():
                inside[name][label] += 1
                seconds[name] += each.time - since
        lines = {
            name: {direction: dict(counts) for direction, counts in directions.items()}
            for name, directions in self._crossings.items()
        }
        zones = {
            name: {
                "entered": dict(entries),
                "mean_seconds": round(seconds[name] / entries.total(), 3) if entries else None,
                "inside": dict(inside[name]),
            }
            for name, entries in self._entries.items()
        }
        capped = {"capped_frames": self.capped_frames} if self.capped_frames else {}
        return {"tracks": dict(self._track_counts), "lines": lines, "zones": zones, **capped}

    def _cross(self, seen: CountedObject, margin: float) -> Iterator[Event]:
        point, earlier = foot(seen.box), foot(seen.earlier_box)
        for name, line in self.lines.items():
            if name not in seen.lines and (distance := line.distance(earlier)):
                seen.lines[name] = BorderSide(distance > 0, abs(distance) > margin)
            distance = line.distance(point)
            if not distance or (side := seen.lines.get(name)) is None:  # on the line is on neither side
                continue
            is_positive, is_clear = distance > 0, abs(distance) > margin
            if is_positive != side.is_positive and side.strayed_at is None:
                seen.went_through[name] = line.is_between_ends(earlier, point)
            if (time := side.move(is_positive, is_clear, seen.time)) is not None and seen.went_through[name]:
                direction: Literal["forward", "backward"] = "forward" if is_positive else "backward"
                self._crossings[name][direction][seen.track[1]] += 1
                yield Event(direction, name, *seen.track, time)

    def _visit(self, seen: CountedObject, margin: float) -> Iterator[Event]:
        for name, zone in self.zones.items():
            distance = zone.distance(foot(seen.box))
            if (side := seen.zones.get(name)) is None:
                side = seen.zones[name] = BorderSide(is_positive=False, is_clear=True)
            if (time := side.move(distance >= 0, abs(distance) > margin, seen.time)) is None:
                continue
            if side.is_positive:
                seen.visits[name] = (time, *seen.track)
                self._entries[name][seen.track[1]] += 1
                yield Event("enter", name, *seen.track, time)
            else:
                yield self._exit(seen, name, time)

    def _exit(self, seen: CountedObject, zone: str, time: float | None = None) -> Event:
        if time is None:
            time = seen.zones.pop(zone).strayed_at or seen.time
        since, track_id, label = seen.visits.pop(zone)
        self._finished_seconds[zone] += time - since
        return Event("exit", zone, track_id, label, time, round(time - since, 6))

    def _forget(self, watched_before: float) -> list[Event]:
        gone = self._objects.forget(watched_before)
        return [self._exit(each, name) for each in gone for name in list(each.visits)]
