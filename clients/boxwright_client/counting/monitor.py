"""Tracks and counts the objects of many cameras at once."""

import copy
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from boxwright_client.counting.counter import TrackCounter
from boxwright_client.counting.events import Event
from boxwright_client.counting.shapes import Places
from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.tracking.patience import LONGEST_UNSEEN_S
from boxwright_client.tracking.tracker import Tracker, TrackerInput, TrackingThresholds, track_together

# More ids than a camera gives between two copies of its state.
_IDS_SKIPPED = 10_000


@dataclass(frozen=True)
class CameraState:
    """A copy of one camera's tracks, visits and counts, from which any `Monitor` can carry on."""

    tracker: Tracker
    pickled_counter: bytes

    def counter(self) -> TrackCounter:
        counter: TrackCounter = pickle.loads(self.pickled_counter)
        return counter

    def after_crash(self) -> "CameraState":
        """The same, but its new ids will be past any that were given after the copy was made."""
        tracker = copy.copy(self.tracker)
        tracker.last_id = (tracker.last_id // _IDS_SKIPPED + 2) * _IDS_SKIPPED
        return replace(self, tracker=tracker)


@dataclass(slots=True)
class Observation:
    """What came of one frame."""

    events: list[Event]
    _tracked: Detections
    _is_wanted: NDArray[np.bool_] | None

    @property
    def detections(self) -> Detections:
        """The objects that pass the caller's thresholds, with their ids. It takes time, so ask only once."""
        if self._is_wanted is None or np.count_nonzero(self._is_wanted) == len(self._is_wanted):
            return self._tracked
        return self._tracked[self._is_wanted]._changed(with_weak=self._tracked)


@dataclass(slots=True)
class _Camera:
    tracker: Tracker
    counter: TrackCounter
    thresholds: TrackingThresholds | None

    def answered(self, events: list[Event]) -> list[Event]:
        """The events, with what any stages have said of their objects."""
        votes = self.tracker.votes
        if not votes.forms:
            return events
        return [
            event._replace(answers=votes.answers_of(event.track_id, *event.joined_ids)) for event in events
        ]


class Monitor:
    """One thread drives it. Each camera's results are the same whichever others it holds."""

    def __init__(self) -> None:
        self._cameras: dict[str, _Camera] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._cameras

    def add(
        self,
        name: str,
        places: Places | None = None,
        *,
        thresholds: TrackingThresholds | None = None,
        frame_rate: float = 30.0,
        state: CameraState | None = None,
        appearances: bool = False,
        last_id: int = 0,
    ) -> list[Event]:
        """Gives the exits from any zones that `state` has and `places` lacks. New ids are past `last_id`."""
        if name in self._cameras:
            raise InvalidInputError(f"a camera is already named {name!r}")
        counter = state.counter() if state else TrackCounter()
        counter.appearances = appearances
        tracker = copy.copy(state.tracker) if state else Tracker(frame_rate)
        tracker.last_id = max(tracker.last_id, last_id)
        self._cameras[name] = _Camera(tracker, counter, thresholds)
        return self._cameras[name].answered(counter.reshape(places or Places()))

    def change(self, name: str, places: Places, thresholds: TrackingThresholds | None) -> list[Event]:
        self._cameras[name].thresholds = thresholds
        return self._cameras[name].answered(self.counter(name).reshape(places))

    def update(self, frames: Sequence[tuple[str, Detections, float]]) -> list[Observation]:
        """Takes cameras' names, detections and times, each camera's in order. Many at once are cheapest."""
        if len(frames) == 1:
            return self._observe(frames)
        # A camera's frames depend on each other, so they go in successive rounds.
        rounds: list[list[int]] = []
        depths: dict[str, int] = {}
        for place, (name, _, _) in enumerate(frames):
            depths[name] = depth = depths.get(name, -1) + 1
            if depth == len(rounds):
                rounds.append([])
            rounds[depth].append(place)
        observations: dict[int, Observation] = {}
        for places in rounds:
            observations.update(zip(places, self._observe([frames[place] for place in places]), strict=True))
        return [observations[place] for place in range(len(frames))]

    def note_outage(self, name: str, seconds: float) -> list[Event]:
        """Call while a camera is away, with how long it has been. Objects that cannot keep their ids exit."""
        camera = self._cameras[name]
        if seconds <= LONGEST_UNSEEN_S:
            return []
        return camera.answered(camera.counter.end(camera.tracker.outlast(seconds)))

    def finish(self, name: str) -> list[Event]:
        """Call at a file's end. Objects that are still in view stay inside their zones."""
        return self._cameras[name].answered(self.counter(name).finish())

    def end(self, name: str) -> list[Event]:
        """Call when a camera stops. Its objects exit at their last sightings. It may go on afterwards."""
        return self.note_outage(name, math.inf)

    def counter(self, name: str) -> TrackCounter:
        return self._cameras[name].counter

    def state(self, name: str) -> CameraState:
        camera = self._cameras[name]
        return CameraState(copy.copy(camera.tracker), pickle.dumps(camera.counter))

    def remove(self, name: str) -> CameraState:
        state = self.state(name)
        del self._cameras[name]
        return state

    def _observe(self, frames: Sequence[tuple[str, Detections, float]]) -> list[Observation]:
        cameras, batch = [self._cameras[name] for name, _, _ in frames], []
        for camera, (_, found, time) in zip(cameras, frames, strict=True):
            kept = camera.counter.without_ignored(_finite(found))
            is_wanted = camera.thresholds.wanted(kept) if camera.thresholds else None
            batch.append(TrackerInput(camera.tracker, kept, time, is_wanted))
        return [
            Observation(camera.answered(camera.counter.update(tracked, given.time)), tracked, given.confident)
            for camera, given, tracked in zip(cameras, batch, track_together(batch), strict=True)
        ]


def _finite(found: Detections) -> Detections:
    """A network that overflows for one camera must not stop the others."""
    return found if math.isfinite(found.boxes.sum()) else found[np.isfinite(found.boxes).all(axis=1)]
