"""Joins tracks into the objects that are counted.

Tracks are by class, and a detector may call one car a truck for a while, or both at once. That would count it
twice, or not at all. So boxes in the same place are one object, whatever their labels.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

from boxwright_client.counting.shapes import Point
from boxwright_client.overlap import pairwise_iou

Box = Sequence[float]

# The least IoU of one object's boxes: to join in one frame, to join across frames, and to stay joined.
_SAME_BOX, _NEXT_BOX, _PARTED = 0.8, 0.6, 0.5
_FRAMES_LOOKED_BACK = 10
_MOST_TRACKS = 8  # of one object, which may stay for days


@dataclass(slots=True)
class BorderSide:
    is_positive: bool  # the side that it was last counted on
    is_clear: bool  # it has been clear of the border since it was last counted
    strayed_at: float | None = None  # when it went over, if that is not yet counted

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


@dataclass(slots=True, eq=False)
class Sighting:
    track_id: int
    label: str
    score: float
    box: Box


@dataclass(slots=True, eq=False)
class CountedObject:
    box: Box
    earlier_box: Box = ()
    time: float = 0.0
    watched_s: float = 0.0
    # The sum of each of its tracks' scores, by id and label.
    votes: defaultdict[tuple[int, str], float] = field(default_factory=lambda: defaultdict(float))
    lines: dict[str, BorderSide] = field(default_factory=dict)
    # For each line: whether it last went over between the ends.
    went_through: dict[str, bool] = field(default_factory=dict)
    zones: dict[str, BorderSide] = field(default_factory=dict)
    visits: dict[str, tuple[float, int, str]] = field(default_factory=dict)  # since when, and as which track

    @property
    def track(self) -> tuple[int, str]:
        return max(self.votes, key=self.votes.__getitem__)


class CountedObjects:
    def __init__(self) -> None:
        self._by_track: dict[int, CountedObject] = {}
        self._in_last_frame: list[CountedObject] = []
        # For each recent frame, the boxes that had no track, and the objects' boxes.
        self._history: deque[tuple[list[Box], list[Box]]] = deque(maxlen=_FRAMES_LOOKED_BACK)

    def all(self) -> list[CountedObject]:
        return list(dict.fromkeys(self._by_track.values()))

    def see(self, sightings: Sequence[Sighting]) -> list[CountedObject]:
        """Takes one frame's boxes, and gives the objects in it, moved to their new boxes."""
        boxes: dict[CountedObject, Box] = {}
        strangers = []
        for each in sightings:
            known = self._by_track.get(each.track_id)
            if known and (known not in boxes or pairwise_iou(boxes[known], each.box).item() > _PARTED):
                boxes.setdefault(known, each.box)
                known.votes[each.track_id, each.label] += each.score
                continue
            if known:
                known.votes.pop((each.track_id, each.label), None)
            strangers.append(each)
        missing = [each for each in self._in_last_frame if each not in boxes]
        overlaps = _overlaps([each.box for each in strangers], [each.box for each in missing])
        for each, row in zip(strangers, overlaps, strict=True):
            near = [lost for lost, overlap in zip(missing, row, strict=True) if overlap > _NEXT_BOX]
            if owner := self._owner(each, boxes, near):
                boxes.setdefault(owner, each.box)
                if each.track_id:
                    self._join(owner, each)
        for seen, box in boxes.items():
            seen.earlier_box, seen.box = seen.box, box
        self._history.appendleft(([each.box for each in strangers if not each.track_id], [*boxes.values()]))
        self._in_last_frame = list(boxes)
        return self._in_last_frame

    def forget(self, watched_before: float) -> list[CountedObject]:
        gone = {key: each for key, each in self._by_track.items() if each.watched_s < watched_before}
        for key in gone:
            del self._by_track[key]
        return list(dict.fromkeys(gone.values()))

    def _owner(
        self, stranger: Sighting, boxes: dict[CountedObject, Box], near: list[CountedObject]
    ) -> CountedObject | None:
        """The object of a box with no known track. `near` are the missing objects last seen at its place."""
        if returned := next((each for each in near if each not in boxes), None):
            return returned
        if not stranger.track_id:
            return None
        for each in compress(boxes, _is_over(stranger.box, [*boxes.values()], _SAME_BOX)):
            if each.track[1] != stranger.label:  # two boxes of one label are two objects, however close
                return each
        return CountedObject(self._origin(stranger.box))

    def _join(self, owner: CountedObject, stranger: Sighting) -> None:
        if len(owner.votes) >= _MOST_TRACKS:
            del owner.votes[weakest := min(owner.votes, key=owner.votes.__getitem__)]
            self._by_track.pop(weakest[0], None)
        self._by_track[stranger.track_id] = owner
        owner.votes[stranger.track_id, stranger.label] += stranger.score

    def _origin(self, box: Box) -> Box:
        """Where a new object was first seen, since it may have crossed a line while it waited for its id."""
        for untracked, owned in self._history:
            earlier = next(compress(untracked, _is_over(box, untracked, _NEXT_BOX)), None)
            if earlier is None or any(_is_over(earlier, owned, _NEXT_BOX)):
                break
            box = earlier
        return box


def foot(box: Box) -> Point:
    return (box[0] + box[2]) / 2, box[3]


def _overlaps(first: Sequence[Box], second: Sequence[Box]) -> list[list[float]]:
    """Their table of IoUs. In most frames it is empty, and then NumPy's overhead is spared."""
    return pairwise_iou(first, second).tolist() if first and second else [[] for _ in first]


def _is_over(box: Box, others: Sequence[Box], least_iou: float) -> list[bool]:
    return [overlap > least_iou for overlap in _overlaps([box], others)[0]]
