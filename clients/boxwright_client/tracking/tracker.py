"""Gives each object an id that lasts from frame to frame."""

import math
from collections.abc import Sequence

import lap
import numpy as np
from numpy.typing import NDArray

from boxwright_client.class_filter import Classes, class_ids, format_classes, parse_classes
from boxwright_client.contract import Parameters
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking.motion import Motion, Table, measure

Indices = NDArray[np.intp]
# An object that is half hidden or blurred scores low, but seldom lower than this.
WEAK_SCORE = 0.1


# A track ends when frames have lacked its object for this long.
LONGEST_UNSEEN_S = 5.0
# When no frames come at all, as while a camera reconnects, the tracks of still objects last this long.
_LONGEST_OUTAGE_S = 30.0
_STILL_SPEED = 0.1  # sizes a second

# The log-odds that a box belongs to a track and not to a new object: the best, and then the penalties.
_BEST_ODDS = 13.0
_MISSED = 2.0
_UNSEEN_SECOND = 1.0
_UNCONFIRMED = 2.0
_SECOND_STAGE = 3.0
_HOPELESS = 1.0

_FIRST_STAGE_SCORE = 0.5
_STARTING_SCORE = Parameters().score_threshold
# A track gets its id once the chance that all its boxes were false, by their scores, is below this.
_CONFIRMING_DOUBT = 0.11
_MOST_DOUBT = 0.47  # so three confident boxes always do
_UNCONFIRMED_UNSEEN_S = 0.1
# With fewer matches, their shared error says nothing about the camera.
_FEWEST_PEERS = 3

_ID, _CLASS, _SEEN, _DOUBT, _ODDS = range(5)
_NONE: Indices = np.empty(0, np.intp)


class Tracker:
    """Follows one camera's objects by their motion, each within its class. No id is given twice.

    `frame_rate` spaces the frames that come without a time.
    """

    def __init__(self, frame_rate: float = 30.0) -> None:
        if not 0 < frame_rate < math.inf:
            raise InvalidInputError(f"frame_rate must be a number above 0, not {frame_rate}")
        self._frame_seconds = 1 / frame_rate
        self._time: float | None = None
        self._last_id = 0
        self._motion = Motion()
        self._tracks = np.empty((_ODDS + 1, 0))

    def update(
        self, detections: Detections, time: float | None = None, *, confident: NDArray[np.bool_] | None = None
    ) -> Detections:
        """The same objects in the same order, with `track_ids`: from 1, and 0 where there is no track yet.

        Call it for frames with no objects too. `time` is in seconds. Only `confident` objects start a track,
        by default those that score above 0.25; the others can continue one.
        """
        boxes, scores = measure(detections.boxes), detections.scores
        if not math.isfinite(boxes.sum()):
            raise InvalidInputError("a box that is not finite cannot be tracked")
        seconds, now = self._advance_clock(time)
        odds = self._predict(seconds)
        tracks, rows = self._match(odds, boxes, detections)
        has_peers = len(tracks) >= _FEWEST_PEERS
        has_shaken = has_peers and self._motion.follow_camera(tracks, boxes.take(rows, axis=1), seconds)
        if has_shaken and len(rows) < len(scores):
            tracks, rows = self._match(odds, boxes, detections)
        if len(tracks):
            self._motion.correct(tracks, boxes.take(rows, axis=1))
        if len(rows) < len(scores):
            starts = scores > _STARTING_SCORE if confident is None else confident.copy()
            starts[rows] = False
            if len(new := starts.nonzero()[0]):
                self._motion.add(boxes.take(new, axis=1), tracks if has_peers else None, self._frame_seconds)
                tracks = np.concatenate([tracks, self._add(detections.class_ids.take(new))])
                rows = np.concatenate([rows, new])
        track_ids = np.zeros(len(scores), np.int64)
        ids = self._note_seen(tracks, now)
        for place in (ids == 0).nonzero()[0].tolist():
            score = float(scores[rows[place]])
            is_confident = score > _STARTING_SCORE if confident is None else confident[rows[place]]
            ids[place] = self._confirm(tracks[place], min(1 - score, _MOST_DOUBT) if is_confident else 1)
        track_ids[rows] = ids
        if len(tracks) < self._tracks.shape[1]:
            self._note_missed(odds, now)
        return detections.with_track_ids(track_ids)

    def _advance_clock(self, time: float | None) -> tuple[float, float]:
        earlier = self._time
        if time is None:
            time = 0.0 if earlier is None else earlier + self._frame_seconds
        if not math.isfinite(time):
            raise InvalidInputError(f"time must be a number of seconds, not {time}")
        if earlier is not None and time < earlier:
            raise InvalidInputError(
                f"time went back from {earlier} to {time}: give each video its own Tracker"
            )
        self._time = time
        return 0.0 if earlier is None else float(time - earlier), time

    def _predict(self, seconds: float) -> Table:
        """The log-odds that each track would give to a box just where it expects one."""
        if seconds > LONGEST_UNSEEN_S:
            self._keep((self._motion.speeds() < _STILL_SPEED) & (seconds <= _LONGEST_OUTAGE_S))
            self._tracks[_SEEN] += seconds
            seconds = self._frame_seconds
        odds: Table = self._tracks[_ODDS] - self._motion.predict(seconds)
        return odds

    def _match(self, odds: Table, boxes: Table, detections: Detections) -> tuple[Indices, Indices]:
        """The likeliest pairs of tracks and boxes, in the order of the boxes."""
        if not len(odds) or not len(detections):
            return _NONE, _NONE
        rows, tracks, costs = self._motion.likely_pairs(boxes, odds)
        # One assignment does both stages: a weak box is worth too little to take a strong one's track.
        is_second = detections.scores[rows] < _FIRST_STAGE_SCORE
        costs = np.where(is_second, (costs + _SECOND_STAGE) * 1e-3, costs)
        is_possible = (costs < 0) & (self._tracks[_CLASS][tracks] == detections.class_ids[rows])
        return cheapest_pairs(tracks[is_possible], rows[is_possible], costs[is_possible])

    def _add(self, class_ids: NDArray[np.int32]) -> Indices:
        new, first = np.zeros((_ODDS + 1, len(class_ids))), self._tracks.shape[1]
        new[_CLASS], new[_DOUBT] = class_ids, 1
        self._tracks = np.concatenate([self._tracks, new], axis=1)
        return np.arange(first, first + len(class_ids))

    def _note_seen(self, tracks: Indices, now: float) -> Table:
        """Marks these tracks as seen, and gives their ids."""
        table = self._tracks
        table[_SEEN][tracks], table[_ODDS][tracks] = now, _BEST_ODDS
        ids: Table = table[_ID].take(tracks)
        return ids

    def _confirm(self, column: int, doubt: float) -> int:
        """Counts one more box for a track that has no id. Gives its new id, or 0 if it is still in doubt."""
        track = self._tracks[:, column]
        track[_DOUBT] *= doubt
        if track[_DOUBT] >= _CONFIRMING_DOUBT:
            track[_ODDS] -= _UNCONFIRMED
            return 0
        track[_ID] = self._last_id = self._last_id + 1
        return self._last_id

    def _note_missed(self, odds: Table, now: float) -> None:
        """Lowers the odds of unseen tracks, and ends hopeless ones. `odds` leaves out the newest tracks."""
        table = self._tracks[:, : len(odds)]
        unseen = now - table[_SEEN]
        is_missed = unseen > 0
        np.copyto(table[_ODDS], _BEST_ODDS - _MISSED - _UNSEEN_SECOND * unseen, where=is_missed)
        patience = np.where(table[_ID], LONGEST_UNSEEN_S, _UNCONFIRMED_UNSEEN_S)
        ended = (unseen > patience) | (is_missed & (odds < _HOPELESS))
        if np.count_nonzero(ended):
            self._keep(np.concatenate([~ended, np.ones(self._tracks.shape[1] - len(odds), bool)]))

    def _keep(self, tracks: NDArray[np.bool_]) -> None:
        self._tracks = self._tracks.compress(tracks, axis=1)
        self._motion.keep(tracks)


def cheapest_pairs(tracks: Indices, rows: Indices, costs: NDArray[np.float64]) -> tuple[Indices, Indices]:
    """The pairs with the least total cost that use no track or row twice. Every cost must be below 0."""
    # Most pairs have no rival, and the solver's time grows with the square of its table.
    is_contested = (np.bincount(tracks)[tracks] + np.bincount(rows)[rows]) > 2
    (contested,) = is_contested.nonzero()
    if not len(contested):
        return tracks, rows
    (down, height), (across, width) = _renumbered(tracks[contested]), _renumbered(rows[contested])
    table = np.zeros((max(height, width),) * 2)  # a pair that costs nothing is no pair
    table[down, across] = costs[contested]
    is_chosen = ~is_contested
    is_chosen[contested] = lap.lapjv(table, return_cost=False)[0][down] == across
    return tracks[is_chosen], rows[is_chosen]


def _renumbered(indices: Indices) -> tuple[Indices, int]:
    """The indices numbered again from 0 with no gaps, and how many different ones there are."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in indices.tolist()]), len(numbers)


class TrackingThresholds:
    """The low thresholds to ask the server for while tracking, and the caller's own.

    Weak objects keep their tracks alive. `wanted` then hides them, so the caller sees the same objects as
    without tracking.
    """

    def __init__(self, score_threshold: float, classes: Classes | None, labels: Sequence[str]) -> None:
        own = {} if classes is None else parse_classes(format_classes(classes))
        self.score_threshold = min(score_threshold, WEAK_SCORE)
        lowered = {label: score and min(score, WEAK_SCORE) for label, score in own.items()}
        self.classes = format_classes(lowered) if own else None
        # The last entry stands for classes that a rebuilt model has added.
        self._by_class = np.full(len(labels) + 1, score_threshold, np.float32)
        for label, ids in class_ids(own, labels).items():
            if (score := own[label]) is not None:
                self._by_class[ids] = score

    def wanted(self, found: Detections) -> NDArray[np.bool_]:
        """Which objects pass the caller's own thresholds."""
        return found.scores > self._by_class.take(found.class_ids, mode="clip")
