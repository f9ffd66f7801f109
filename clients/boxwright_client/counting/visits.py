"""Who is in one zone and who has been, and the alerts that it gives."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from boxwright_client.counting.events import Event, Kind
from boxwright_client.counting.objects import CountedObject, Moment
from boxwright_client.counting.shapes import Zone

# A crowd is over when it has not been seen for this long, so that one who steps in and out raises one alert.
_CROWD_OVER_S = 5.0


@dataclass
class Visit:
    since: float
    track_id: int  # its events all name the track that came in
    label: str
    has_lingered: bool = False


class Visits:
    def __init__(self, name: str) -> None:
        self.inside: dict[CountedObject, Visit] = {}
        self._name = name
        self._entered: Counter[str] = Counter()
        self._finished_seconds = 0.0
        self._earliest = math.inf  # no visit that is yet to linger began before this
        self.crowded_at: float | None = None  # when a crowd that is not yet over was last seen

    def enter(self, visitor: CountedObject, time: float) -> Event:
        self.add(visitor, visit := Visit(time, *visitor.track))
        self._entered[visit.label] += 1
        return visitor.event("enter", self._name, time)

    def add(self, visitor: CountedObject, visit: Visit) -> None:
        """Without counting it."""
        self.inside[visitor] = visit
        self._earliest = min(self._earliest, visit.since)

    def exit(self, visitor: CountedObject, time: float) -> Event:
        event = self._event("exit", visitor, time)
        self._finished_seconds += time - self.inside.pop(visitor).since
        return event

    def alerts(self, zone: Zone, now: Moment) -> list[Event]:
        """Only objects that are in view raise one: the others may have left."""
        events = []
        if zone.linger_seconds is not None and now.time - self._earliest >= zone.linger_seconds:
            events += self._lingerers(now.time - zone.linger_seconds, now)
        if zone.crowd is not None:
            events += self._crowd(zone.crowd, now)
        return events

    def summary(self) -> dict[str, Any]:
        visits = self.inside.items()
        seconds = self._finished_seconds + sum(visitor.seen.time - visit.since for visitor, visit in visits)
        return {
            "entered": dict(self._entered),
            "mean_seconds": round(seconds / self._entered.total(), 3) if self._entered else None,
            "inside": dict(Counter(visit.label for _, visit in visits)),
        }

    def _lingerers(self, came_by: float, now: Moment) -> list[Event]:
        events, self._earliest = [], math.inf
        for visitor, visit in self.inside.items():
            if visit.has_lingered:
                continue
            if visit.since <= came_by and self._is_in_view(visitor, now):
                visit.has_lingered = True
                events.append(self._event("linger", visitor, now.time))
            else:
                self._earliest = min(self._earliest, visit.since)
        return events

    def _crowd(self, most: int, now: Moment) -> list[Event]:
        in_view = (
            [each for each in self.inside if self._is_in_view(each, now)] if len(self.inside) > most else []
        )
        is_over = self.crowded_at is None or abs(now.time - self.crowded_at) > _CROWD_OVER_S
        if is_over and len(self.inside) <= most:
            self.crowded_at = None
        if len(in_view) <= most:
            return []
        is_new, self.crowded_at = self.crowded_at is None, now.time
        if not is_new:
            return []
        return [self._event("crowd", in_view[-1], now.time)._replace(seconds=None, count=len(in_view))]

    def note_emptied(self) -> None:
        """The camera's tracks have all ended, so the next crowd is another."""
        self.crowded_at = None

    def _is_in_view(self, visitor: CountedObject, now: Moment) -> bool:
        return visitor.seen is now and visitor.zones[self._name].strayed_at is None

    def _event(self, kind: Kind, visitor: CountedObject, time: float) -> Event:
        visit = self.inside[visitor]
        event = visitor.event(kind, self._name, time, visit.since)
        return event._replace(track_id=visit.track_id, label=visit.label)
