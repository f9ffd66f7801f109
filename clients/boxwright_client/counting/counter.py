"""One camera's counts of tracks, crossings and visits."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from boxwright_client.counting.boxes import Box, foot
from boxwright_client.counting.events import Event, Kind
from boxwright_client.counting.objects import BorderSide, CountedObject, CountedObjects, Moment
from boxwright_client.counting.shapes import Line, Place, Places, Size, Zone
from boxwright_client.counting.visits import Visit, Visits
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking.patience import LONGEST_OUTAGE_S, LONGEST_UNSEEN_S, OUTAGE_COUNTS_S

# An object is clear of a border at this share of its size, or this many pixels if that is more.
_CLEAR_SHARE, _CLEAR_PIXELS = 0.25, 8.0
# How often to look for objects that have been unseen for too long.
_SWEEP_S = 0.5


@dataclass
class ObjectHandover:
    box: Box
    score: float
    is_part: bool
    votes: list[tuple[int, str, float]]
    first_time: float
    last_time: float
    still_s: float
    unseen_s: float
    visits: dict[str, Visit]  # by zone


@dataclass
class CounterHandover:
    """Who is in view and where, in plain values, which outlast a change to the code. It has no totals."""

    time: float
    size: Size | None
    first_size: Size | None
    objects: list[ObjectHandover]
    crowded_at: dict[str, float | None]  # by zone


class TrackCounter:
    """Counts the tracks of one `Tracker`. An object's position is the middle of its box's lower edge.

    `size` is the width and height of the picture that the lines and zones were drawn on, by default the first
    frame's. They scale with the picture. With `appearances`, each object has an `appear` and a `leave` event.
    """

    def __init__(
        self,
        lines: Mapping[str, Line] | None = None,
        zones: Mapping[str, Zone] | None = None,
        *,
        size: Size | None = None,
        appearances: bool = False,
    ) -> None:
        self.appearances = appearances
        self.capped_frames = 0  # those whose answer reached its cap, so that objects may have gone uncounted
        self._drawn = self._places = Places()  # as they were given, and scaled to the latest frame
        self._first_size: Size | None = None
        self._size: Size | None = None
        self._objects = CountedObjects()
        self._highest_id = 0
        self._now = Moment(0.0, 0.0)
        self._swept_at = 0.0
        self._track_counts: Counter[str] = Counter()
        self._crossings: dict[str, dict[str, Counter[str]]] = {}
        self._visits: dict[str, Visits] = {}
        self.reshape(Places(dict(lines or {}), dict(zones or {}), size=size))

    @property
    def lines(self) -> Mapping[str, Line]:
        """In pixels of the latest frame, as `zones` are."""
        return self._places.lines

    @property
    def zones(self) -> Mapping[str, Zone]:
        return self._places.zones

    def reshape(self, places: Places) -> list[Event]:
        """Replaces the lines and zones. Counts carry on by name, and moving a line crosses nothing."""
        earlier, self._drawn = self._places, places
        self._scale_places()
        events = []
        for each in self._objects.all:
            each.lines = {
                name: side for name, side in each.lines.items() if self.lines.get(name) == earlier.lines[name]
            }
            for name in list(each.zones):
                zone = self.zones.get(name)
                if not (zone and zone.admits(each.track[1], math.inf, each.is_part)):
                    events += self._drop_from_zone(each, name)
        for name in places.lines:
            self._crossings.setdefault(name, {"forward": Counter(), "backward": Counter()})
        for name in places.zones:
            self._visits.setdefault(name, Visits(name))
        return events

    def without_ignored(self, found: Detections) -> Detections:
        """The objects of the next frame that stand in no ignored area."""
        if not self._drawn.ignore:
            return found
        is_same_size = found.image_size[::-1] == self._size
        return (self._places if is_same_size else self._sized()).without_ignored(found)

    def update(self, tracked: Detections, time: float) -> list[Event]:
        """What has happened since the last frame. An object that vanishes in a zone exits 5 s later."""
        if tracked.with_weak is not None:  # someone who is half hidden has not left a zone
            tracked = tracked.with_weak
        if tracked.track_ids is None:
            raise InvalidInputError("counting needs track ids: pass track=True, or use a Tracker")
        self.capped_frames += tracked.capped
        events = self._advance_clock(time)
        if (size := tracked.image_size[::-1]) != self._size:
            self._resize(size)
        ids, now, places = tracked.track_ids.tolist(), self._now, self._places
        if ids and (highest := max(ids)) > self._highest_id:
            pairs = zip(ids, tracked.labels, strict=True)
            self._track_counts.update([label for track_id, label in pairs if track_id > self._highest_id])
            self._highest_id = highest
        if places.lines or places.zones or self.appearances:
            new, moved = self._objects.see(tracked, ids, now)
            if self.appearances:
                events += [each.event("appear", "", time) for each in new]
            for each in moved:
                events += self._locate(each)
            for name, zone in places.zones.items():
                events += self._visits[name].alerts(zone, now)
        if now.watched_s - self._swept_at >= _SWEEP_S:
            self._swept_at = now.watched_s
            events += self._forget(self._objects.overdue(now.watched_s))
        return events

    def finish(self) -> list[Event]:
        """Call at a file's end. Gives the exits of objects that have vanished, but not of those in view."""
        return self._forget([each for each in self._objects.all if each.seen is not self._now])

    def end(self, spared_ids: Collection[int] = ()) -> list[Event]:
        """Call when a camera stops. Its objects exit at their last sightings."""
        objects = self._objects.all
        events = self._forget(
            [each for each in objects if all(vote[0] not in spared_ids for vote in each.votes)]
        )
        if not objects:
            for visits in self._visits.values():
                visits.note_emptied()
        return events

    def summary(self) -> dict[str, Any]:
        """The counts, ready for JSON. `mean_seconds` includes visits that are still under way."""
        lines = {
            name: {direction: dict(counts) for direction, counts in directions.items()}
            for name, directions in self._crossings.items()
        }
        zones = {name: visits.summary() for name, visits in self._visits.items()}
        capped = {"capped_frames": self.capped_frames} if self.capped_frames else {}
        return {"tracks": dict(self._track_counts), "lines": lines, "zones": zones, **capped}

    def hand_over(self) -> CounterHandover:
        objects = [
            ObjectHandover(
                each.box,
                each.score,
                each.is_part,
                [(*track, total) for track, total in each.votes.items()],
                each.first_time,
                each.seen.time,
                each.seen.watched_s - each.still_since,
                self._now.watched_s - each.seen.watched_s,
                {name: zone.inside[each] for name, zone in self._visits.items() if each in zone.inside},
            )
            for each in self._objects.all
        ]
        crowded_at = {name: visits.crowded_at for name, visits in self._visits.items()}
        return CounterHandover(self._now.time, self._size, self._first_size, objects, crowded_at)

    @classmethod
    def take_over(cls, given: CounterHandover) -> "TrackCounter":
        """Give it its lines and zones with `reshape`."""
        counter = cls()
        counter._now, counter._size, counter._first_size = Moment(given.time, 0), given.size, given.first_size
        for name, crowded_at in given.crowded_at.items():
            counter._visits[name] = Visits(name)
            counter._visits[name].crowded_at = crowded_at
        for each in given.objects:
            seen = Moment(each.last_time, -each.unseen_s)
            still_since = seen.watched_s - each.still_s
            known = CountedObject(
                each.box, seen, each.first_time, each.box, still_since, each.box, each.score, each.is_part
            )
            for vote in each.votes:
                known.vote(*vote)
            for name, visit in each.visits.items():
                known.zones[name] = BorderSide(is_positive=True, is_clear=False)
                counter._visits[name].add(known, visit)
            counter._objects.add(known)
        return counter

    def _advance_clock(self, time: float) -> list[Event]:
        step = time - self._now.time
        is_gap = not 0 <= step <= LONGEST_UNSEEN_S
        self._now = Moment(time, self._now.watched_s + (OUTAGE_COUNTS_S if is_gap else step))
        if is_gap:
            self._objects.note_gap()
        return [] if 0 <= step <= LONGEST_OUTAGE_S else self.end()

    def _resize(self, size: Size) -> None:
        if self._size:
            self._objects.scale(size[0] / self._size[0], size[1] / self._size[1])
        self._first_size, self._size = self._first_size or size, size
        self._scale_places()

    def _sized(self) -> Places:
        return replace(self._drawn, size=self._drawn.size or self._first_size)

    def _scale_places(self) -> None:
        self._places = self._sized().scaled(self._size) if self._size else self._drawn
        for each in self._objects.all:
            each.leeway = 0.0

    def _locate(self, seen: CountedObject) -> list[Event]:
        """Checks an object against every line and zone, and notes how far it can go until the next check."""
        x1, y1, x2, y2 = seen.box
        margin = max(_CLEAR_PIXELS, _CLEAR_SHARE * math.sqrt(abs((x2 - x1) * (y2 - y1))))
        (seen.x, seen.y), seen.leeway, events = foot(seen.box), math.inf, []
        for name, line in self._places.lines.items():
            if (name in seen.lines or _admits(line, seen)) and (
                event := self._cross(seen, name, line, margin)
            ):
                events.append(event)
        for name, zone in self._places.zones.items():
            if (name in seen.zones or _admits(zone, seen)) and (
                event := self._visit(seen, name, zone, margin)
            ):
                events.append(event)
        return events

    def _cross(self, seen: CountedObject, name: str, line: Line, margin: float) -> Event | None:
        if name not in seen.lines and (distance := line.distance(foot(seen.earlier_box))):
            seen.lines[name] = BorderSide(distance > 0, abs(distance) > margin)
        distance = line.distance((seen.x, seen.y))
        if not distance or (side := seen.lines.get(name)) is None:  # on the line is on neither side
            seen.leeway = 0.0
            return None
        is_positive = distance > 0
        if is_positive != side.is_positive and side.strayed_at is None:
            side.went_through = line.is_between_ends(foot(seen.earlier_box), (seen.x, seen.y))
        if (time := _move(seen, side, is_positive, abs(distance), margin)) is None or not side.went_through:
            return None
        direction: Kind = "forward" if is_positive else "backward"
        self._crossings[name][direction][seen.track[1]] += 1
        return seen.event(direction, name, time)

    def _visit(self, seen: CountedObject, name: str, zone: Zone, margin: float) -> Event | None:
        if (side := seen.zones.get(name)) is None:
            side = seen.zones[name] = BorderSide(is_positive=False, is_clear=True)
        distance = zone.distance((seen.x, seen.y))
        if (time := _move(seen, side, distance >= 0, abs(distance), margin)) is None:
            return None
        visits = self._visits[name]
        return visits.enter(seen, time) if side.is_positive else visits.exit(seen, time)

    def _drop_from_zone(self, gone: CountedObject, name: str) -> list[Event]:
        side = gone.zones.pop(name)
        time = gone.seen.time if side.strayed_at is None else side.strayed_at
        return [self._visits[name].exit(gone, time)] if side.is_positive else []

    def _forget(self, gone: list[CountedObject]) -> list[Event]:
        events = []
        for each in gone:
            for name in list(each.zones):
                events += self._drop_from_zone(each, name)
            if self.appearances:
                events.append(each.event("leave", "", each.seen.time, each.first_time))
        if gone:
            self._objects.forget(gone)
        return events


def _admits(place: Place, seen: CountedObject) -> bool:
    if place.classes is None:
        return not seen.is_part
    if place.admits(seen.track[1], seen.score):
        return True
    if any(label in place.classes for _, label in seen.votes):
        seen.leeway = 0.0  # its score or its likeliest label may change without its moving
    return False


def _move(
    seen: CountedObject, side: BorderSide, is_positive: bool, distance: float, margin: float
) -> float | None:
    time = side.move(is_positive, distance > margin, seen.seen.time)
    # Once it is clear of a border, only reaching that border again can change anything.
    seen.leeway = min(seen.leeway, distance if side.is_clear else 0.0)
    return time
