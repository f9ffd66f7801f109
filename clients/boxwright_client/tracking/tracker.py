"""Gives each object an id that lasts from frame to frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.class_filter import Classes, class_ids, format_classes, parse_classes
from boxwright_client.contract import Parameters
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking import motion, stillness, table
from boxwright_client.tracking.batch import Batch, Step
from boxwright_client.tracking.patience import LONGEST_OUTAGE_S, LONGEST_UNSEEN_S, OUTAGE_COUNTS_S, patience_s
from boxwright_client.tracking.votes import TrackVotes

# An object that is half hidden or blurred scores low, but seldom lower than this.
WEAK_SCORE = 0.1
_STARTING_SCORE = Parameters().score_threshold
# More cameras in one batch are no cheaper.
_MOST_CAMERAS = 32


@dataclass
class TrackerHandover:
    """A tracker in plain values, which outlast a change to its code. Each list has a value for each track."""

    frame_rate: float
    last_id: int
    time: float | None
    image_size: tuple[int, int]
    ids: list[int]
    class_ids: list[int]
    boxes: list[list[float]]  # corners
    velocities: list[list[float]]  # in pixels a second
    still_s: list[float]
    unseen_s: list[float]


class Tracker:
    """Follows one camera's objects by their motion, each within its class. No id is given twice.

    `frame_rate` spaces the frames that come without a time.
    """

    def __init__(self, frame_rate: float = 30.0) -> None:
        if not 0 < frame_rate < math.inf:
            raise InvalidInputError(f"frame_rate must be a number above 0, not {frame_rate}")
        self.frame_rate = frame_rate
        self.last_id = 0
        self.votes = TrackVotes()
        self._time: float | None = None
        self._since_check_s = 0.0
        self._image_size = (0, 0)
        self._tracks = np.empty((table.ROWS, 0))

    def update(
        self, detections: Detections, time: float | None = None, *, confident: NDArray[np.bool_] | None = None
    ) -> Detections:
        """The same objects in the same order, with `track_ids`: from 1, and 0 where there is no track yet.

        Call it for frames with no objects too. `time` is in seconds. Only `confident` objects start a track,
        by default those that score above 0.25; the others can continue one. A stage's answers are
        combined over each track.
        """
        if not math.isfinite(detections.boxes.sum()):
            raise InvalidInputError("a box that is not finite cannot be tracked")
        if time is None:
            time = 0.0 if self._time is None else self._time + 1 / self.frame_rate
        if not math.isfinite(time):
            raise InvalidInputError(f"time must be a number of seconds, not {time}")
        if self._time is not None and time < self._time:
            raise InvalidInputError(
                f"time went back from {self._time} to {time}: give each video its own Tracker"
            )
        (tracked,) = track_together([TrackerInput(self, detections, time, confident)])
        return tracked

    def outlast(self, seconds: float) -> set[int]:
        """Ends the tracks that cannot last through so long with no frames. Gives the ids of the others."""
        if seconds > LONGEST_UNSEEN_S:
            lasts = stillness.are_still(self._tracks) & (seconds <= LONGEST_OUTAGE_S)
            self._tracks = self._tracks.compress(lasts, axis=1)
        return set(map(int, self._tracks[table.ID].tolist()))

    def hand_over(self) -> TrackerHandover:
        tracks = self._tracks.compress(self._tracks[table.ID] > 0, axis=1)
        ids, classes = tracks[[table.ID, table.CLASS]].astype(int).tolist()
        return TrackerHandover(
            self.frame_rate,
            self.last_id,
            self._time,
            self._image_size,
            ids,
            classes,
            table.corners(tracks).tolist(),
            tracks[table.VELOCITY].T.tolist(),
            tracks[table.STILL_S].tolist(),
            tracks[table.UNSEEN_S].tolist(),
        )

    @classmethod
    def take_over(cls, given: TrackerHandover) -> "Tracker":
        tracker, count = cls(given.frame_rate), len(given.ids)
        if count:
            # Objects that are certain each start a track, in their order.
            boxes, classes = np.array(given.boxes, np.float32), np.array(given.class_ids, np.int32)
            certain = Detections(boxes, np.ones(count, np.float32), classes, [""] * count, given.image_size)
            tracker.update(certain, given.time)
            tracks = tracker._tracks
            motion.halt(tracks, np.arange(count))
            tracks[table.ID], tracks[table.VELOCITY] = given.ids, np.transpose(given.velocities)
            tracks[table.STILL_S], tracks[table.UNSEEN_S] = given.still_s, given.unseen_s
            tracks[table.PATIENCE_S] = patience_s(given.still_s)
            table.summarise(tracks)
        tracker.last_id = given.last_id
        return tracker

    def _step(self, detections: Detections, time: float, confident: NDArray[np.bool_] | None) -> Step:
        moved_s = watched_s = 0.0 if self._time is None else float(time - self._time)
        self._time = time
        if not 0 <= moved_s <= LONGEST_UNSEEN_S:
            self.outlast(moved_s if moved_s > 0 else math.inf)
            moved_s, watched_s = 1 / self.frame_rate, OUTAGE_COUNTS_S
        if (size := detections.image_size) != self._image_size:
            if all(self._image_size):
                self._tracks = self._tracks.copy()
                table.scale(self._tracks, size[1] / self._image_size[1], size[0] / self._image_size[0])
            self._image_size = size
        self._since_check_s += watched_s
        since_check_s = self._since_check_s if self._since_check_s >= stillness.CHECK_S else 0.0
        self._since_check_s -= since_check_s
        confident = detections.scores > _STARTING_SCORE if confident is None else confident
        return Step(
            self._tracks,
            self.last_id,
            detections,
            confident,
            moved_s,
            watched_s,
            1 / self.frame_rate,
            since_check_s,
        )


class TrackerInput(NamedTuple):
    tracker: Tracker
    detections: Detections
    time: float
    confident: NDArray[np.bool_] | None


def track_together(inputs: Sequence[TrackerInput]) -> list[Detections]:
    """As `Tracker.update` would give for each of these different trackers, at a fraction of the cost.

    A time that goes back ends a tracker's tracks.
    """
    tracked = []
    for start in range(0, len(inputs), _MOST_CAMERAS):
        some = inputs[start : start + _MOST_CAMERAS]
        batch = Batch([tracker._step(found, time, confident) for tracker, found, time, confident in some])
        for each, tracks, last_id, ids in zip(
            some, batch.tables(), batch.last_ids, batch.track_ids(), strict=True
        ):
            each.tracker._tracks, each.tracker.last_id = tracks, last_id
            found = each.detections.with_track_ids(ids)
            if found.stages:
                each.tracker.votes, found = each.tracker.votes.after(found, each.tracker.outlast(0))
            tracked.append(found)
    return tracked


class TrackingThresholds:
    """The low thresholds to ask the server for while tracking, and the caller's own.

    Weak objects keep their tracks alive. `wanted` then hides them, so the caller sees the same objects as
    without tracking. `least_score` is the lowest that the model gives.
    """

    def __init__(
        self, score_threshold: float, classes: Classes | None, labels: Sequence[str], least_score: float = 0.0
    ) -> None:
        own = {} if classes is None else parse_classes(format_classes(classes))
        weak = max(WEAK_SCORE, least_score)
        self.score_threshold = min(score_threshold, weak)
        lowered = {label: score and min(score, weak) for label, score in own.items()}
        self.classes = format_classes(lowered) if own else None
        # The last entry stands for classes that a rebuilt model has added.
        self._by_class = np.full(len(labels) + 1, score_threshold, np.float32)
        for label, ids in class_ids(own, labels).items():
            if (score := own[label]) is not None:
                self._by_class[ids] = score

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TrackingThresholds)
            and (self.score_threshold, self.classes) == (other.score_threshold, other.classes)
            and np.array_equal(self._by_class, other._by_class)
        )

    def wanted(self, found: Detections) -> NDArray[np.bool_]:
        """Which objects pass the caller's own thresholds."""
        return found.scores > self._by_class.take(found.class_ids, mode="clip")
