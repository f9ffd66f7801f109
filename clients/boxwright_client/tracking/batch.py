"""Tracks one frame each of several cameras: which box is whose, and which tracks start and end."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.tracking import motion, stillness, table
from boxwright_client.tracking.pairing import Strips, cheapest_pairs
from boxwright_client.tracking.patience import LONGEST_UNSEEN_S
from boxwright_client.tracking.table import Flags, Indices, Table

# The odds of a track that has just been seen: without an id, and with one.
_SEEN_ODDS = np.array([motion.BEST_ODDS - 2.0, motion.BEST_ODDS])
_HOPELESS_ODDS = 1.0

# Boxes choose tracks in three ranks: strong ones, the other confident ones, and weak ones. One assignment
# does all three, because a box is worth too little to take a track from a higher rank.
_STRONG, _STRONG_SCORE = 2, np.float32(0.5)
_RANK_PENALTIES = np.array([3.0, 3.0, 0.0])
_RANK_WORTHS = np.array([1e-6, 1e-3, 1.0])

# A track gets its id once the chance that all its boxes were false, by their scores, is below this.
_CONFIRMING_DOUBT = 0.11
_MOST_DOUBT = 0.47  # so three confident boxes always do
_UNCONFIRMED_UNSEEN_S = 0.1
# One box lies in another when this much of it does.
_INSIDE = 0.7
# A box of which a tracked object fills less is a nearer object's, and no duplicate.
_LEAST_FILLED = 1 / 64
# With fewer matches, their shared error says nothing about the camera.
_FEWEST_PEERS = 3
# Boxes match only within a group, which is a class of a camera. No class id is this high.
_CAMERA_GROUPS = 2.0**32

_NEW_TRACK = np.zeros((table.ROWS, 1))
_NEW_TRACK[table.ONE] = _NEW_TRACK[table.DOUBT] = 1
_NEW_TRACK[table.ODDS], _NEW_TRACK[table.PATIENCE_S] = _SEEN_ODDS[0], _UNCONFIRMED_UNSEEN_S


class Step(NamedTuple):
    """One camera's part of a batch."""

    tracks: Table
    last_id: int
    detections: Detections
    confident: Flags
    moved_s: float  # how far to move its tracks on
    watched_s: float  # how much longer a missing object has been unseen
    frame_s: float  # between its frames, as a rule
    since_check_s: float  # since its tracks were compared with their spots, or 0 if that is not due


class Batch:
    """Making one does the step. Each camera's result is what it would be alone.

    Pairs of tracks and boxes are two arrays, `which` and `rows`, in the order of the tracks.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps, self.last_ids = steps, [step.last_id for step in steps]
        self._track_counts = [step.tracks.shape[1] for step in steps]
        self._box_counts = [len(step.confident) for step in steps]
        self._is_confident: Flags = _joined([step.confident for step in steps])
        self._ids = np.zeros(len(self._is_confident), np.int64)
        if not any(self._track_counts) and not np.count_nonzero(self._is_confident):
            self._tracks = steps[0].tracks
            return
        # A copy: earlier tables are never changed.
        moved = _joined([motion.moved_on(step.tracks, step.moved_s, step.watched_s) for step in steps], 1)
        self._tracks, self._prediction = moved[: table.ROWS], motion.Prediction(moved)
        self._cameras, self._groups = _grouped(moved[table.CLASS], self._track_counts)

        self._boxes = table.measure(_joined([step.detections.boxes for step in steps]))
        self._scores = _joined([step.detections.scores for step in steps])
        self._classes = _joined([step.detections.class_ids for step in steps])
        self._box_cameras, self._box_groups = _grouped(self._classes, self._box_counts)
        self._ranks = self._is_confident.astype(np.intp)
        self._ranks[self._scores >= _STRONG_SCORE] = _STRONG
        self._strips = Strips(self._box_groups, self._boxes[table.X])
        self._run()

    def track_ids(self) -> list[NDArray[np.int64]]:
        return _split(self._ids, self._box_counts)

    def tables(self) -> list[Table]:
        return _split(self._tracks, self._track_counts)

    def _run(self) -> None:
        which, rows = self._match(self._prediction.reach)
        if len(which) >= _FEWEST_PEERS:
            which, rows = self._follow_cameras(which, rows)
        self._ids[rows] = self._tracks[table.ID][which]
        # These boxes may be new objects, or vouch for tracks that have no id yet.
        is_claim = self._is_confident & np.logical_not(self._ids)
        if np.count_nonzero(is_claim):
            which, rows = self._uncover_parked(which, rows, is_claim)
            self._dismiss_duplicates(is_claim)
        if len(which):
            self._note_seen(which, rows)
        ended = self._ended(which)
        if np.count_nonzero(is_claim):
            self._confirm(*self._start(which, rows, is_claim), is_claim)
        if len(ended) or len(self._cameras) > len(self._groups):
            self._cameras[ended] = -1
            order = self._cameras.argsort(kind="stable")[len(ended) :]
            self._tracks, self._track_counts = self._tracks.take(order, 1), self._counts(order)
        table.summarise(self._tracks)

    def _counts(self, which: Indices) -> list[int]:
        """How many of these tracks each camera has."""
        if len(self._steps) == 1:
            return [len(which)]
        counts: list[int] = np.bincount(self._cameras[which], minlength=len(self._steps)).tolist()
        return counts

    def _match(self, reach: Table) -> tuple[Indices, Indices]:
        """The likeliest pairs."""
        which, rows = self._strips.within(self._groups, self._tracks[table.X], reach)
        costs, ranks = self._prediction.costs(which, self._boxes.take(rows, 1)), self._ranks[rows]
        costs = (costs + _RANK_PENALTIES[ranks]) * _RANK_WORTHS[ranks]
        (possible,) = (costs < 0).nonzero()
        return cheapest_pairs(which[possible], rows[possible], costs[possible])

    def _follow_cameras(self, which: Indices, rows: Indices) -> tuple[Indices, Indices]:
        """The error that a camera's matches share is its own motion, which may find spare boxes a match."""
        errors = self._boxes[table.CENTRE].take(rows, 1) - self._tracks[table.CENTRE].take(which, 1)
        counts, areas = self._counts(which), _split(self._tracks[table.AREA], self._track_counts)
        shifts, has_shaken = [], []
        for camera, shared in enumerate(_split(errors, counts)):
            count, (across, down) = counts[camera], _shared(shared)
            # With few matches, more of the shift is the objects' own motion, so less of it is applied.
            across, down = across * count / (count + 4), down * count / (count + 4)
            shifts.append(motion.shift(across, down, self._steps[camera].moved_s))
            has_spare_boxes = _FEWEST_PEERS <= count < self._box_counts[camera]
            has_shaken.append(has_spare_boxes and motion.is_jolt(across, down, areas[camera]))
        means = self._tracks[table.MEANS]
        means += np.array(shifts).T.take(self._cameras, 1)
        if not any(has_shaken):
            return which, rows
        if all(has_shaken):
            return self._match(self._prediction.reach)
        is_shaken = np.array(has_shaken)[self._cameras]
        is_kept = ~is_shaken[which]
        return _merged((which[is_kept], rows[is_kept]), self._match(self._prediction.reach * is_shaken))

    def _uncover_parked(self, which: Indices, rows: Indices, is_claim: Flags) -> tuple[Indices, Indices]:
        """Pairs a parked track with a spare box inside its spot, as when a bus uncovers part of a car."""
        is_parked = self._tracks[table.STILL_S] >= stillness.PARKED_S
        is_parked[which] = False
        if not len(parked := is_parked.nonzero()[0]):
            return which, rows
        is_spare = is_claim.copy()
        is_spare[rows] = False
        spots = self._tracks[table.SPOT].take(parked, 1)
        places, near = self._strips.within(
            self._groups[parked], spots[table.X], np.exp(spots[table.LOG_WIDTH]) / 2
        )
        if not np.count_nonzero(is_spare[near]):
            return which, rows
        inside, filled = table.shares(self._boxes.take(near, 1), spots.take(places, 1))
        (parts,) = (is_spare[near] & (inside > _INSIDE)).nonzero()
        found, part_rows = cheapest_pairs(parked[places[parts]], near[parts], -filled[parts])
        motion.halt(self._tracks, found)
        self._ids[part_rows], is_claim[part_rows] = self._tracks[table.ID][found], False
        return _merged((which, rows), (found, part_rows))

    def _dismiss_duplicates(self, is_claim: Flags) -> None:
        """A detector often adds a lesser box for a part of an object, or for it and its neighbour together.

        A track that grew from one would trade boxes with the object's own, and the object's id would flicker.
        """
        (claims,) = is_claim.nonzero()
        if not len(lesser := claims[self._ranks[claims] < _STRONG]):
            return
        # If one box lies in another, so does its centre.
        boxes, widths = self._boxes, self._boxes[table.LOG_WIDTH]
        reach = math.exp(widths[widths.argmax()]) / 2
        places, near = self._strips.within(self._box_groups[lesser], boxes[table.X][lesser], reach)
        if len(tracked := self._ids[near].nonzero()[0]):
            lesser = lesser[places[tracked]]
            ours, theirs = table.shares(boxes.take(lesser, 1), boxes.take(near[tracked], 1))
            is_claim[lesser[(np.maximum(ours, theirs) > _INSIDE) & (ours > _LEAST_FILLED)]] = False

    def _note_seen(self, which: Indices, rows: Indices) -> None:
        tracks, boxes, ids = self._tracks, self._boxes.take(rows, 1), self._ids[rows]
        motion.correct(tracks, which, boxes)
        tracks[table.UNSEEN_S][which], tracks[table.ODDS][which] = 0.0, _SEEN_ODDS.take(ids, mode="clip")
        if any(waits := [step.since_check_s for step in self._steps]):
            since_check_s = np.array(waits)[self._cameras[which]]
            (due,) = np.logical_and(since_check_s, ids).nonzero()
            stillness.note_places(tracks, which[due], boxes.take(due, 1), since_check_s[due])

    def _ended(self, seen: Indices) -> Indices:
        """Decides what becomes of the tracks that were missed. Gives those that end."""
        tracks = self._tracks
        if len(seen) == tracks.shape[1]:
            return seen[:0]
        has_ended = self._prediction.odds < _HOPELESS_ODDS
        has_stood = tracks[table.STILL_S] >= stillness.STILL_S
        has_ended[seen] = has_ended[has_stood] = False
        stillness.hold_covered(tracks, has_stood)
        has_ended[tracks[table.UNSEEN_S] > tracks[table.PATIENCE_S]] = True
        return has_ended.nonzero()[0]

    def _start(self, which: Indices, rows: Indices, is_claim: Flags) -> tuple[Indices, Indices]:
        """Starts a track for each claim that has none, and adds them to the end of the pairs."""
        is_new = is_claim.copy()
        is_new[rows] = False
        if not len(new_rows := is_new.nonzero()[0]):
            return which, rows
        cameras, first = self._box_cameras[new_rows], len(self._cameras)
        # New objects are expected to move as their camera's others do, since the camera moves them all.
        velocities = _split(self._tracks[table.VELOCITY].take(which, 1), self._counts(which))
        motions = {
            camera: motion.first_motion(*_shared(velocities[camera]), self._steps[camera].frame_s)
            for camera in set(cameras.tolist())
        }
        new = _NEW_TRACK.repeat(len(new_rows), 1)
        new[table.BOX] = new[table.SPOT] = self._boxes.take(new_rows, 1)
        new[table.MOTION] = np.array([motions[camera] for camera in cameras.tolist()]).T
        new[table.CLASS] = self._classes[new_rows]
        self._tracks = np.concatenate([self._tracks, new], 1)
        self._cameras = np.concatenate([self._cameras, cameras])
        return np.concatenate([which, np.arange(first, len(self._cameras))]), np.concatenate([rows, new_rows])

    def _confirm(self, which: Indices, rows: Indices, is_claim: Flags) -> None:
        """Counts each claim's box for its track, which gets an id when it is no longer in doubt."""
        (claims,) = is_claim[rows].nonzero()
        tracks, doubts = self._tracks, self._tracks[table.DOUBT]
        for row, column in sorted(zip(rows[claims].tolist(), which[claims].tolist(), strict=True)):
            doubts[column] = doubt = doubts.item(column) * min(1 - self._scores.item(row), _MOST_DOUBT)
            if doubt < _CONFIRMING_DOUBT:
                camera = self._cameras.item(column)
                self.last_ids[camera] += 1
                self._ids[row] = tracks[table.ID, column] = self.last_ids[camera]
                tracks[table.ODDS, column] = motion.BEST_ODDS
                tracks[table.PATIENCE_S, column] = LONGEST_UNSEEN_S


def _shared(vectors: Table) -> tuple[float, float]:
    """What these [2,N] vectors of one camera have in common."""
    if vectors.shape[1] < _FEWEST_PEERS:
        return 0.0, 0.0
    across, down = vectors.tolist()
    return median(across), median(down)


def _merged(first: tuple[Indices, Indices], second: tuple[Indices, Indices]) -> tuple[Indices, Indices]:
    which, rows = map(np.concatenate, zip(first, second, strict=True))
    order = which.argsort(kind="stable")
    return which[order], rows[order]


def _grouped(classes: NDArray[Any], counts: Sequence[int]) -> tuple[Indices, NDArray[Any]]:
    """The camera and the group of each track or box."""
    if len(counts) == 1:
        return np.zeros(counts, np.intp), classes
    cameras = np.arange(len(counts)).repeat(counts)
    return cameras, cameras * _CAMERA_GROUPS + classes


def _joined(arrays: Sequence[NDArray[Any]], axis: int = 0) -> NDArray[Any]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _split(array: NDArray[Any], counts: Sequence[int]) -> list[NDArray[Any]]:
    """Views of each camera's columns."""
    if len(counts) == 1:
        return [array]
    return [array[..., start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
