"""Gives each object an id that lasts from frame to frame."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import lap
import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError


class Tracker:
    """One camera's tracks. `ids` gives the ids of new tracks; by default they count from 1."""

    def __init__(self, frame_rate: float = 30.0, *, ids: Iterator[int] | None = None) -> None:
        self._frame_seconds = 1 / frame_rate
        self._next_ids = itertools.count(1) if ids is None else ids
        self._time = -self._frame_seconds
        self._boxes = np.empty((0, 4))
        self._seen = np.empty(0)
        self._classes = np.empty(0, np.int32)
        self._ids = np.empty(0, np.int64)

    def update(
        self, detections: Detections, time: float | None = None, *, confident: NDArray[np.bool_] | None = None
    ) -> Detections:
        """The same objects in the same order, with `track_ids`. Only `confident` ones start a track."""
        self._time = self._time + self._frame_seconds if time is None else time
        if not math.isfinite(self._time):
            raise InvalidInputError(f"time must be a number of seconds, not {time}")
        if confident is None:
            confident = detections.scores > 0.25
        alive = self._time - self._seen < 1
        self._boxes, self._seen = self._boxes[alive], self._seen[alive]
        self._classes, self._ids = self._classes[alive], self._ids[alive]
        ids = np.zeros(len(detections), np.int64)
        if len(self._ids) and len(ids):
            ours, theirs = self._boxes[:, None], detections.boxes[None]
            sides = np.minimum(ours, theirs)[..., 2:] - np.maximum(ours, theirs)[..., :2]
            shared = sides.clip(0).prod(axis=2)
            areas = (ours[..., 2:] - ours[..., :2]).prod(2) + (theirs[..., 2:] - theirs[..., :2]).prod(2)
            gain = (shared / (areas - shared + 1e-9) - 0.2).clip(0)
            gain *= self._classes[:, None] == detections.class_ids
            for stage in (confident, ~confident):
                rows = lap.lapjv(-gain * stage, extend_cost=True)[1]
                tracks = np.flatnonzero((rows >= 0) & stage[rows] & (gain[np.arange(len(rows)), rows] > 0))
                ids[rows[tracks]], gain[tracks] = self._ids[tracks], 0
                self._boxes[tracks], self._seen[tracks] = detections.boxes[rows[tracks]], self._time
        new = np.flatnonzero((ids == 0) & confident)
        ids[new] = [next(self._next_ids) for _ in new]
        self._boxes = np.concatenate([self._boxes, detections.boxes[new]])
        self._seen = np.concatenate([self._seen, np.full(len(new), self._time)])
        self._classes = np.concatenate([self._classes, detections.class_ids[new]])
        self._ids = np.concatenate([self._ids, ids[new]])
        return replace(detections, track_ids=ids)
