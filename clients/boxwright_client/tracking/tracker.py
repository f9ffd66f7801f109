"""Gives each object an id that lasts from frame to frame."""

import math

import lap
import numpy as np
from numpy.typing import NDArray

from boxwright_client.contract import Thresholds
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking.motion import Motion, Table, measure

Indices = NDArray[np.intp]


def cheapest_pairs(tracks: Indices, rows: Indices, costs: NDArray[np.float64]) -> tuple[Indices, Indices]:
    """Those with the least total cost that use no track or row twice, in their order. Costs are below 0."""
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
    """From 0, with no gaps; and how many differ."""
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in indices.tolist()]), len(numbers)


# No track outlasts this long in frames that lack its object.
LONGEST_UNSEEN_S = 5.0
# With no frames at all, as while a camera reconnects, what stood still is waited for this long.
_LONGEST_OUTAGE_S = 30.0
_STILL_SPEED = 0.1  # sizes a second

# Log-odds that a box is a track's rather than a new object's: at best, and what counts against it.
_BEST_ODDS = 13.0
_MISSED = 2.0
_UNSEEN_SECOND = 1.0
_UNCONFIRMED = 2.0
_SECOND_STAGE = 3.0
_HOPELESS = 1.0

_FIRST_STAGE_SCORE = 0.5
_STARTING_SCORE = Thresholds().score_threshold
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
        """Gives their ids."""
        table = self._tracks
        table[_SEEN][tracks], table[_ODDS][tracks] = now, _BEST_ODDS
        ids: Table = table[_ID].take(tracks)
        return ids

    def _confirm(self, column: int, doubt: float) -> int:
        """The id of a track that had none, or 0 if one more box is not enough."""
        track = self._tracks[:, column]
        track[_DOUBT] *= doubt
        if track[_DOUBT] >= _CONFIRMING_DOUBT:
            track[_ODDS] -= _UNCONFIRMED
            return 0
        track[_ID] = self._last_id = self._last_id + 1
        return self._last_id

    def _note_missed(self, odds: Table, now: float) -> None:
        """`odds` lacks the tracks that this frame has started."""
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
