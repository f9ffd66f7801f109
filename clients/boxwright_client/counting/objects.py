"""Joins tracks into the objects that are counted.

Tracks are by class, and a detector may call one car a truck for a while, or both at once. That would count it
twice, or not at all. So boxes in the same place are one object, whatever their labels. A part that a chain's
stage found is never joined to a thing, even if it fills that thing's box.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import compress
from math import hypot
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.counting.boxes import Box, BoxIndex, holds_centre, overlap
from boxwright_client.counting.events import Event, Kind
from boxwright_client.detections import Detections
from boxwright_client.tracking.patience import patience_s

# The least IoU of one object's boxes: to join in one frame, to join across frames, and to stay joined.
_SAME_BOX, _NEXT_BOX, _PARTED = 0.8, 0.6, 0.5
# An object has stood still for as long as its box has overlapped an earlier one by this much.
_STILL = 0.5
_SETTLED_S = 3.0
_FRAMES_LOOKED_BACK = 10
_MOST_TRACKS = 8  # of one object, which may stay for days


@dataclass(slots=True)
class Moment:
    time: float
    watched_s: float  # it hardly moves while a camera is away, as the tracker's patience does

    def __reduce__(self) -> tuple[Any, ...]:
        """A counter is pickled with each event. Python's own way is slower."""
        return Moment, (self.time, self.watched_s)


@dataclass(slots=True)
class BorderSide:
    is_positive: bool  # the side that it was last counted on
    is_clear: bool  # it has been clear of the border since it was last counted
    strayed_at: float | None = None  # when it went over, if that is not yet counted
    went_through: bool = False  # it last went over between a line's ends

    def __reduce__(self) -> tuple[Any, ...]:
        return BorderSide, (self.is_positive, self.is_clear, self.strayed_at, self.went_through)

    def move(self, is_positive: bool, is_clear: bool, time: float) -> float | None:
        """Notes where the object is. If it has changed sides, gives the time at which it went over."""
        if is_positive == self.is_positive:
            self.is_clear |= is_clear
            self.strayed_at = None
            return None
        crossed_at = time if self.strayed_at is None else self.strayed_at
        if not (is_clear or self.is_clear):
            self.strayed_at = crossed_at
            return None
        self.is_positive, self.is_clear, self.strayed_at = is_positive, is_clear, None
        return crossed_at


@dataclass(eq=False, slots=True)
class CountedObject:
    box: Box
    seen: Moment
    first_time: float
    spot: Box
    still_since: float
    earlier_box: Box = ()
    score: float = 0.0
    is_part: bool = False
    # Until its foot is `leeway` pixels from this point, nothing can happen to it at any line or zone.
    x: float = 0.0
    y: float = 0.0
    leeway: float = 0.0
    # The sum of each of its tracks' scores, by id and label.
    votes: dict[tuple[int, str], float] = field(default_factory=dict)
    lines: dict[str, BorderSide] = field(default_factory=dict)
    zones: dict[str, BorderSide] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return CountedObject, _values_of(self)

    def vote(self, track_id: int, label: str, score: float) -> None:
        self.votes[track_id, label] = self.votes.get((track_id, label), 0.0) + score

    @property
    def track(self) -> tuple[int, str]:
        return max(self.votes, key=self.votes.__getitem__)

    def is_on_its_spot(self) -> bool:
        """As something passes in front of one that has stood for a while, its box may shrink or swell."""
        if self.seen.watched_s - self.still_since < _SETTLED_S:
            return overlap(self.box, self.spot) > _STILL
        return holds_centre(self.spot, self.box) or holds_centre(self.box, self.spot)

    def event(self, kind: Kind, place: str, time: float, since: float | None = None) -> Event:
        seconds = None if since is None else round(time - since, 6)
        box = tuple([round(value, 2) for value in self.box])
        score, ids = round(self.score, 4), tuple([track_id for track_id, _ in self.votes])
        return Event(kind, place, *self.track, time, seconds, box, score, None, self.seen.time, None, ids)


_values_of = attrgetter(*CountedObject.__slots__)


class _Frame(NamedTuple):
    places: BoxIndex
    ids: list[int]  # 0 for a box that belongs to no object
    labels: list[str]
    scores: list[float]
    part_rows: frozenset[int]


class CountedObjects:
    def __init__(self) -> None:
        self.all: dict[CountedObject, None] = {}
        self._by_track: dict[int, CountedObject] = {}
        self._in_last_frame: list[CountedObject] = []
        self._history: deque[tuple[NDArray[np.float32], list[int]]] = deque(maxlen=_FRAMES_LOOKED_BACK)

    def __getstate__(self) -> dict[str, Any]:
        """Recent frames would be most of a copy's cost, and are stale by the time that it is used."""
        return vars(self) | {"_history": deque(maxlen=_FRAMES_LOOKED_BACK)}

    def see(
        self, tracked: Detections, ids: list[int], now: Moment
    ) -> tuple[list[CountedObject], list[CountedObject]]:
        """Moves the objects to one frame's boxes. Gives the new ones, and all that are past their leeway."""
        boxes, scores, labels = tracked.boxes.tolist(), tracked.scores.tolist(), tracked.labels
        present, moved, strangers, find = [], [], [], self._by_track.get
        # Nearly every box of every frame takes only this loop, so it calls as little as it can.
        for row, track_id in compress(enumerate(ids), ids):
            each = find(track_id)
            if each is None or each.seen is now:
                strangers.append(row)
                continue
            each.earlier_box = each.box
            each.box = x1, _, x2, y2 = boxes[row]
            each.seen = now
            each.score = score = scores[row]
            votes, vote = each.votes, (track_id, labels[row])
            votes[vote] = votes.get(vote, 0.0) + score
            present.append(each)
            if hypot((x1 + x2) / 2 - each.x, y2 - each.y) >= each.leeway:
                moved.append(each)
        new: list[CountedObject] = []
        missing = [each for each in self._in_last_frame if each.seen is not now]
        if strangers or missing:
            frame = _Frame(BoxIndex(boxes), ids, labels, scores, tracked.part_rows())
            strangers = [self._part(frame, row, moved) for row in strangers]
            returned = [each for each in missing if self._find_again(each, frame, now)]
            new = [each for row in strangers if (each := self._adopt(frame, row, now))]
            self._trace_origins(new)
            present += returned + new
            moved += returned + new
        self._history.appendleft((tracked.boxes, ids))
        self._in_last_frame = present
        return new, moved

    def add(self, known: CountedObject) -> None:
        """One that has its tracks already."""
        self.all[known] = None
        self._by_track |= {track_id: known for track_id, _ in known.votes}

    def scale(self, across: float, down: float) -> None:
        def scaled(box: Box) -> Box:
            return box[0] * across, box[1] * down, box[2] * across, box[3] * down

        for each in self.all:
            each.box, each.spot = scaled(each.box), scaled(each.spot)
        self._history.clear()

    def note_gap(self) -> None:
        """After a gap in the frames, a box where an object was need not be that object."""
        self._in_last_frame = []
        self._history.clear()

    def overdue(self, watched_s: float) -> list[CountedObject]:
        """Notes which objects stand still, and gives those that have been unseen for too long."""
        for each in self.all:
            if not each.is_on_its_spot():
                each.spot, each.still_since = each.box, each.seen.watched_s
        unseen = [each for each in self.all if each.seen.watched_s < watched_s]
        waits = patience_s([each.seen.watched_s - each.still_since for each in unseen]).tolist()
        return [
            each for each, wait in zip(unseen, waits, strict=True) if watched_s - each.seen.watched_s > wait
        ]

    def forget(self, gone: Collection[CountedObject]) -> None:
        for each in gone:
            del self.all[each]
            for track_id, _ in each.votes:
                self._by_track.pop(track_id, None)
        self._in_last_frame = [each for each in self._in_last_frame if each in self.all]

    def _part(self, frame: _Frame, row: int, moved: list[CountedObject]) -> int:
        """Handles a second track of an object, which may have gone its own way. Gives the spare row."""
        if (each := self._by_track.get(frame.ids[row])) is None:
            return row
        boxes = frame.places.boxes
        each.vote(frame.ids[row], frame.labels[row], frame.scores[row])
        if overlap(each.box, boxes[row]) > _PARTED:
            return row
        if overlap(each.earlier_box, boxes[row]) > overlap(each.earlier_box, each.box):
            other = next(place for place, box in enumerate(boxes) if box is each.box)
            each.box, each.score, row = boxes[row], frame.scores[row], other
            moved.append(each)
        if any(track_id != frame.ids[row] for track_id, _ in each.votes):
            self._drop_track(each, frame.ids[row])
        return row

    def _find_again(self, lost: CountedObject, frame: _Frame, now: Moment) -> bool:
        """Gives a missing object the box in its place, if that belongs to no other."""
        for row in frame.places.over(lost.box, _NEXT_BOX):
            if frame.ids[row] not in self._by_track and lost.is_part == (row in frame.part_rows):
                if frame.ids[row]:
                    self._join(lost, frame, row)
                frame.ids[row] = frame.ids[row] or lost.track[0]
                lost.earlier_box, lost.box = lost.box, frame.places.boxes[row]
                lost.seen, lost.score = now, frame.scores[row]
                return True
        return False

    def _adopt(self, frame: _Frame, row: int, now: Moment) -> CountedObject | None:
        """Finds an object for a track that has none. Gives it, if it is a new one."""
        if frame.ids[row] in self._by_track:
            return None
        box, is_part = frame.places.boxes[row], row in frame.part_rows
        for other in frame.places.over(box, _SAME_BOX):
            twin = self._by_track.get(frame.ids[other])
            # Two boxes of one label are two objects.
            if twin and twin.track[1] != frame.labels[row] and twin.is_part == is_part:
                self._join(twin, frame, row)
                return None
        new = CountedObject(box, now, now.time, box, now.watched_s, box, frame.scores[row], is_part)
        self.all[new] = None
        self._join(new, frame, row)
        return new

    def _join(self, owner: CountedObject, frame: _Frame, row: int) -> None:
        if len(owner.votes) >= _MOST_TRACKS:
            self._drop_track(owner, min(owner.votes, key=owner.votes.__getitem__)[0])
        self._by_track[frame.ids[row]] = owner
        owner.vote(frame.ids[row], frame.labels[row], frame.scores[row])
        owner.leeway = 0.0

    def _drop_track(self, owner: CountedObject, track_id: int) -> None:
        del self._by_track[track_id]
        for vote in [vote for vote in owner.votes if vote[0] == track_id]:
            del owner.votes[vote]

    def _trace_origins(self, new: list[CountedObject]) -> None:
        """Finds where new objects were first seen: one may have crossed a line while it waited for its id."""
        for boxes, ids in self._history:
            if not new:
                return
            index, traced = BoxIndex(boxes.tolist()), []
            for each in new:
                rows = [row for row in index.over(each.earlier_box, _NEXT_BOX) if not ids[row]]
                if rows and not any(ids[row] for row in index.over(index.boxes[rows[0]], _NEXT_BOX)):
                    each.earlier_box = index.boxes[rows[0]]
                    traced.append(each)
            new = traced
