"""Tracks one frame each of several cameras: which box is whose, and which tracks start and end."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.tracking import motion, stillness, table
from boxwright_client.tracking.pairing import Strips, cheapest_pairs
from boxwright_client.tracking.patience import LONGEST_UNSEEN_S
from boxwright_client.tracking.table import Flags, Indices, Table

# The log-odds that a box belongs to a track and not to a new object: the best, and then the penalties.
_BEST_ODDS = 13.0
_MISSED = 2.0
_UNSEEN_SECOND = 1.0
_UNCONFIRMED = 2.0
_HOPELESS = 1.0

# Boxes choose tracks in three ranks: strong ones, the other confident ones, and weak ones. One assignment
# does all three, because a box is worth too little to take a track from a higher rank.
_STRONG_SCORE = 0.5
_RANK_PENALTIES = np.array([3.0, 3.0, 0.0])
_RANK_WORTHS = np.array([1e-6, 1e-3, 1.0])

# A track gets its id once the chance that all its boxes were false, by their scores, is below this.
_CONFIRMING_DOUBT = 0.11
_MOST_DOUBT = 0.47  # so three confident boxes always do
_UNCONFIRMED_UNSEEN_S = 0.1
# One box lies in another when this much of it does.
_INSIDE = 0.7
# With fewer matches, their shared error says nothing about the camera.
_FEWEST_PEERS = 3
# Boxes match only within a group, which is a class of a camera. No class id is this high.
_CAMERA_GROUPS = 2.0**32
_NONE: Indices = np.empty(0, np.intp)


class Timing(NamedTuple):
    """One camera's, in seconds."""

    moved: float  # how far to move its tracks on
    watched: float  # how much longer a missing object has been unseen
    frame: float  # between its frames, as a rule
    since_check: float  # since its tracks were compared with their spots, or 0 if that is not due


_MOVED, _WATCHED, _FRAME, _SINCE_CHECK = range(len(Timing._fields))


class Step(NamedTuple):
    """One camera's part of a batch."""

    tracks: Table
    last_id: int
    timing: Timing
    detections: Detections
    confident: Flags


class Batch:
    """Making one does the step. Each camera's result is what it would be alone."""

    def __init__(self, steps: Sequence[Step]) -> None:
        tables, last_ids, timings, frames, confident = zip(*steps, strict=True)
        self.last_ids: list[int] = list(last_ids)
        self._count, numbers = len(steps), np.arange(len(steps))
        self._timings = np.array(timings).T
        self._tracks: Table = np.concatenate(tables, axis=1)  # a copy: earlier tables are never changed
        self._cameras = numbers.repeat([each.shape[1] for each in tables])
        self._groups = self._cameras * _CAMERA_GROUPS + self._tracks[table.CLASS]

        self._box_counts = [len(each.scores) for each in frames]
        self._boxes = table.measure(_joined([each.boxes for each in frames]))
        self._scores = _joined([each.scores for each in frames])
        self._classes = _joined([each.class_ids for each in frames])
        self._box_cameras = numbers.repeat(self._box_counts)
        self._box_groups = self._box_cameras * _CAMERA_GROUPS + self._classes
        self._is_confident: Flags = _joined(confident)
        self._ranks = np.where(self._scores >= _STRONG_SCORE, 2, self._is_confident)
        self._strips = Strips(self._box_groups, self._boxes[table.X])
        self._ids = np.zeros(len(self._scores), np.int64)
        if len(self._cameras) or np.count_nonzero(self._is_confident):
            self._run(any(each.since_check for each in timings))

    def track_ids(self) -> list[NDArray[np.int64]]:
        return _split(self._ids, self._box_counts)

    def tables(self) -> list[Table]:
        return _split(self._tracks, np.bincount(self._cameras, minlength=self._count).tolist())

    def _run(self, is_check_due: bool) -> None:
        timings = self._timings.take(self._cameras, axis=1)
        moved_s, watched_s, since_check_s = timings[_MOVED], timings[_WATCHED], timings[_SINCE_CHECK]
        prediction = motion.Prediction(self._tracks, moved_s)
        which, rows = self._match_with_cameras(prediction, moved_s)
        self._ids[rows] = self._tracks[table.ID][which]
        # These boxes may be new objects, or vouch for tracks that have no id yet.
        is_claim = self._is_confident & (self._ids == 0)
        if has_claims := np.count_nonzero(is_claim):
            which, rows = self._uncover_parked(which, rows, is_claim)
            self._dismiss_duplicates(is_claim)
        boxes = self._boxes.take(rows, axis=1)
        if len(which):
            prediction.correct(which, boxes)
        if is_check_due:
            (due,) = (since_check_s[which] * self._ids[rows]).nonzero()
            stillness.note_places(
                self._tracks, which[due], boxes.take(due, axis=1), since_check_s[which[due]]
            )
        has_ended = self._note_seen(which, watched_s, prediction.odds)
        if has_claims:
            self._confirm(*self._start(which, rows, is_claim), is_claim)
        if len(has_ended) < len(self._cameras) or np.count_nonzero(has_ended):
            self._cameras[has_ended.nonzero()] = -1
            order = self._cameras.argsort(kind="stable")[np.count_nonzero(has_ended) :]
            self._tracks, self._cameras = self._tracks.take(order, axis=1), self._cameras[order]

    def _match(self, prediction: motion.Prediction, reach: Table) -> tuple[Indices, Indices]:
        """The likeliest pairs of tracks and boxes."""
        which, rows = self._strips.within(self._groups, self._tracks[table.X], reach)
        ranks = self._ranks[rows]
        costs = prediction.costs(which, self._boxes.take(rows, axis=1)) + _RANK_PENALTIES[ranks]
        (possible,) = (costs < 0).nonzero()
        return cheapest_pairs(which[possible], rows[possible], (costs * _RANK_WORTHS[ranks])[possible])

    def _match_with_cameras(self, prediction: motion.Prediction, seconds: Table) -> tuple[Indices, Indices]:
        """The error that a camera's matches share is its own motion, which may find spare boxes a match."""
        if not len(self._ids):
            return _NONE, _NONE
        reach = prediction.reach()
        which, rows = self._match(prediction, reach)
        if len(which) < _FEWEST_PEERS:
            return which, rows
        errors = self._boxes[table.CENTRE].take(rows, axis=1) - self._tracks[table.CENTRE].take(which, axis=1)
        cameras = self._cameras[which]
        counts = np.bincount(cameras, minlength=self._count)
        # With few matches, more of the shift is the objects' own motion, so less of it is applied.
        applied = [count / (count + 4) if count >= _FEWEST_PEERS else 0.0 for count in counts.tolist()]
        shifts = table.medians(cameras, errors, counts) * applied
        is_jolted = prediction.follow_cameras(shifts.take(self._cameras, axis=1), seconds)
        if len(rows) == len(self._ids) or not np.count_nonzero(is_jolted):
            return which, rows
        has_shaken = (np.bincount(self._cameras, is_jolted, self._count) > 0) & (counts < self._box_counts)
        again, kept = self._match(prediction, reach * has_shaken[self._cameras]), ~has_shaken[cameras]
        return np.concatenate([which[kept], again[0]]), np.concatenate([rows[kept], again[1]])

    def _uncover_parked(self, which: Indices, rows: Indices, is_claim: Flags) -> tuple[Indices, Indices]:
        """Pairs a parked track with a spare box inside its spot, as when a bus uncovers part of a car."""
        is_parked = self._tracks[table.STILL_S] >= stillness.PARKED_S
        is_parked[which] = False
        if not len(parked := is_parked.nonzero()[0]):
            return which, rows
        is_spare = is_claim.copy()
        is_spare[rows] = False
        spots = self._tracks[table.SPOT].take(parked, axis=1)
        places, near = self._strips.within(
            self._groups[parked], spots[table.X], np.exp(spots[table.LOG_WIDTH]) / 2
        )
        inside, filled = table.shares(self._boxes.take(near, axis=1), spots.take(places, axis=1))
        (parts,) = (is_spare[near] & (inside > _INSIDE)).nonzero()
        found, part_rows = cheapest_pairs(parked[places[parts]], near[parts], -filled[parts])
        motion.halt(self._tracks, found)
        self._ids[part_rows], is_claim[part_rows] = self._tracks[table.ID][found], False
        return np.concatenate([which, found]), np.concatenate([rows, part_rows])

    def _dismiss_duplicates(self, is_claim: Flags) -> None:
        """A detector often adds a lesser box for a part of an object, or for it and its neighbour together.

        A track that grew from one would trade boxes with the object's own, and the object's id would flicker.
        """
        is_lesser = is_claim & (self._ranks < 2)
        if not np.count_nonzero(is_lesser):
            return
        # If one box lies in another, so does its centre.
        boxes, is_tracked = self._boxes, self._ids > 0
        outer, inner = self._strips.within(
            self._box_groups, boxes[table.X], np.exp(boxes[table.LOG_WIDTH]) / 2
        )
        first, second = np.concatenate([outer, inner]), np.concatenate([inner, outer])
        (pairs,) = (is_lesser[first] & is_tracked[second]).nonzero()
        if len(pairs):
            lesser = first[pairs]
            ours, theirs = table.shares(boxes.take(lesser, axis=1), boxes.take(second[pairs], axis=1))
            is_claim[lesser[np.maximum(ours, theirs) > _INSIDE]] = False

    def _note_seen(self, which: Indices, watched_s: Table, odds: Table) -> Flags:
        """Sets each track's odds for the next frame, by whether it was seen. Gives those that have ended."""
        tracks, unseen_s = self._tracks, self._tracks[table.UNSEEN_S]
        seen_odds = np.where(tracks[table.ID], _BEST_ODDS, _BEST_ODDS - _UNCONFIRMED)
        if len(which) == len(odds):
            tracks[table.UNSEEN_S], tracks[table.ODDS] = 0.0, seen_odds
            return np.zeros(len(odds), bool)
        unseen_s += watched_s
        unseen_s[which] = 0.0
        tracks[table.ODDS] = (_BEST_ODDS - _MISSED) - unseen_s * _UNSEEN_SECOND
        tracks[table.ODDS][which] = seen_odds[which]
        is_hopeless = (odds < _HOPELESS) & (tracks[table.STILL_S] < stillness.STILL_S)
        is_hopeless[which] = False
        stillness.hold_covered(tracks)
        return np.asarray(is_hopeless | (unseen_s > tracks[table.PATIENCE_S]))

    def _start(self, which: Indices, rows: Indices, is_claim: Flags) -> tuple[Indices, Indices]:
        """Starts a track for each claim that has none, and adds them to the pairs."""
        is_new = is_claim.copy()
        is_new[rows] = False
        if not len(new_rows := is_new.nonzero()[0]):
            return which, rows
        cameras, first = self._box_cameras[new_rows], len(self._cameras)
        velocities = self._common_velocities(which, cameras)
        boxes = self._boxes.take(new_rows, axis=1)
        new = motion.start(boxes, velocities, self._timings[_FRAME][cameras])
        new[table.CLASS], new[table.SPOT], new[table.DOUBT] = self._classes[new_rows], boxes, 1.0
        new[table.ODDS], new[table.PATIENCE_S] = _BEST_ODDS - _UNCONFIRMED, _UNCONFIRMED_UNSEEN_S
        self._tracks = np.concatenate([self._tracks, new], axis=1)
        self._cameras = np.concatenate([self._cameras, cameras])
        return np.concatenate([which, np.arange(first, len(self._cameras))]), np.concatenate([rows, new_rows])

    def _common_velocities(self, seen: Indices, cameras: Indices) -> Table:
        """New objects are expected to move as their camera's others do, since the camera moves them all."""
        peers = seen[np.bincount(cameras, minlength=self._count)[self._cameras[seen]] > 0]
        if not len(peers):
            return np.zeros((2, len(cameras)))
        counts = np.bincount(self._cameras[peers], minlength=self._count)
        medians = table.medians(
            self._cameras[peers], self._tracks[table.VELOCITY].take(peers, axis=1), counts
        )
        return np.asarray((medians * (counts >= _FEWEST_PEERS)).take(cameras, axis=1))

    def _confirm(self, which: Indices, rows: Indices, is_claim: Flags) -> None:
        """Counts each claim's box for its track, which gets an id when it is no longer in doubt."""
        (claims,) = is_claim[rows].nonzero()
        tracks, doubts = self._tracks, self._tracks[table.DOUBT]
        for row, column in sorted(zip(rows[claims].tolist(), which[claims].tolist(), strict=True)):
            doubts[column] *= min(1 - self._scores.item(row), _MOST_DOUBT)
            if doubts[column] < _CONFIRMING_DOUBT:
                camera = self._cameras[column]
                self.last_ids[camera] += 1
                self._ids[row] = tracks[table.ID, column] = self.last_ids[camera]
                tracks[table.ODDS, column], tracks[table.PATIENCE_S, column] = _BEST_ODDS, LONGEST_UNSEEN_S


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _split(array: NDArray[Any], counts: Sequence[int]) -> list[NDArray[Any]]:
    """Views of each camera's columns."""
    if len(counts) == 1:
        return [array]
    return [array[..., start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
