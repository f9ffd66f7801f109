"""The cameras of one process, from their streams' answers to their tracks, counts and events."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from boxwright_client.counting import CameraState, Event, Monitor, Observation, TrackCounter
from boxwright_client.errors import BoxwrightError
from boxwright_client.video.camera_record import CameraRecord
from boxwright_client.video.cameras import CameraPlan
from boxwright_client.video.multiplexer import Multiplexer
from boxwright_client.video.news import Entry, Finished, News, PictureSize, Problem, Status, VideoFrame
from boxwright_client.video.updates import Damaged, Ended, Frame, Offline, Online, Skipped, Stream, Update

# How often the cameras that give no frames are looked at.
TICK_S = 1.0
_LEAST_STEP_S = 1e-6
# A frame that is later than usual by this much ends a gap in the watching.
_GAP_S = 1.0


class SavedCamera(NamedTuple):
    """What a camera needs to carry on later, in this process or another."""

    record: CameraRecord
    objects: CameraState | None = None


@dataclass(eq=False)
class RunningCamera:
    plan: CameraPlan
    record: CameraRecord
    gives_frames: bool
    stream: Stream | None = None
    image_size: tuple[int, int] | None = None
    # What is added to the stream's frame numbers and times, which start from 0.
    offsets: tuple[int, float] | None = None
    seen: Observation | None = None  # in its latest frame

    @property
    def frame_rate(self) -> float:
        """The rate of the frames that are looked at."""
        rate = self.record.statistics.frame_rate
        return min(rate, self.plan.stream.max_fps or rate)


class CameraGroup:
    """One thread at a time drives it: give `take` what the streams' `poll` returns, and then read `news`."""

    def __init__(self, streams: Multiplexer) -> None:
        self.cameras: dict[str, RunningCamera] = {}
        # Of the cameras that have finished. Whoever drives the group takes them away.
        self.saved: dict[str, SavedCamera] = {}
        self._streams = streams
        self._by_stream: dict[Stream, RunningCamera] = {}
        self._monitor = Monitor()
        self._updates: deque[tuple[RunningCamera, Update, Observation | None]] = deque()
        self._news: deque[News] = deque()
        self._next_tick = 0.0

    def add(self, plan: CameraPlan, saved: SavedCamera, gives_frames: bool = True) -> None:
        self._open(self.restore(plan, saved, gives_frames))

    def restore(self, plan: CameraPlan, saved: SavedCamera, gives_frames: bool = False) -> RunningCamera:
        """Adds a camera without opening it."""
        record = saved.record
        camera = self.cameras[record.name] = RunningCamera(plan, record, gives_frames)
        record.statistics.has_ended = record.statistics.has_failed = False
        if saved.objects:
            self._start_tracking(camera, saved.objects)
        return camera

    def change(self, name: str, plan: CameraPlan) -> None:
        """Counts carry on. The camera is opened again only if the server must be asked for something else."""
        camera = self.cameras[name]
        earlier, camera.plan = camera.plan, plan
        if (plan.source, plan.stream) != (earlier.source, earlier.stream):
            self._close(camera)
            self._open(camera)
        if name in self._monitor:
            if plan.source != earlier.source or not plan.thresholds:
                self._tell(camera, self._monitor.end(name))
            self._tell(camera, self._monitor.change(name, plan.places, plan.thresholds))
        elif plan.thresholds and camera.frame_rate:
            self._start_tracking(camera)

    def remove(self, name: str, health: Literal["removed", "stopped"] = "removed") -> None:
        """Whoever is in its zones exits, at their last sighting."""
        self._finish(self.cameras[name], Finished(name, was_stopped=True), health)

    def fail(self, name: str, error: BoxwrightError) -> None:
        self._finish(self.cameras[name], Finished(name, error))

    def take(self, updates: Iterable[Update]) -> None:
        """Tracks and counts all these frames in one step, which is far cheaper than a step for each."""
        known: list[tuple[RunningCamera, Update]] = []
        batch = {}
        for update in updates:
            if (camera := self._by_stream.get(update.stream)) is None:
                continue
            if isinstance(update, Online):
                self._note_opening(camera, update)
            elif isinstance(update, Frame):
                update = _carried_on(camera, update)
                # A frame that may be drawn on is counted in its turn, so that it shows its own counts.
                if camera.plan.thresholds and update.pixels is None:
                    batch[len(known)] = (camera.record.name, update.detections, update.time)
            known.append((camera, update))
        seen = dict(zip(batch, self._monitor.update(list(batch.values())), strict=True)) if batch else {}
        self._updates.extend((*each, seen.get(place)) for place, each in enumerate(known))
        if time.monotonic() > self._next_tick:
            self._next_tick = time.monotonic() + TICK_S
            self._note_outages({camera for camera, _ in known})

    def news(self) -> Iterator[News]:
        """Each camera's comes in order. Its statistics keep step with the frames that have been given."""
        while self._news or self._updates:
            if self._news:
                yield self._news.popleft()
            else:
                self._apply(*self._updates.popleft())

    def counter(self, name: str) -> TrackCounter:
        if name in self._monitor:
            return self._monitor.counter(name)
        if name not in self.cameras:
            objects = self.saved[name].objects
            return objects.counter() if objects else TrackCounter()
        places = self.cameras[name].plan.places
        return TrackCounter(places.lines, places.zones)

    def entry(self, name: str) -> Entry:
        record = self.cameras[name].record if name in self.cameras else self.saved[name].record
        return record.entry(self.counter(name).summary())

    def status(self, name: str) -> Status:
        return Status(name, self.entry(name), self.cameras[name].record.watched_s)

    def objects(self, name: str) -> CameraState | None:
        return self._monitor.state(name) if name in self._monitor else None

    def _start_tracking(self, camera: RunningCamera, objects: CameraState | None = None) -> None:
        plan = camera.plan
        events = self._monitor.add(
            camera.record.name,
            plan.places,
            thresholds=plan.thresholds,
            frame_rate=camera.frame_rate,
            state=objects,
            appearances=plan.appearances,
            last_id=camera.record.last_track_id,
        )
        self._tell(camera, events)

    def _open(self, camera: RunningCamera) -> None:
        camera.stream, camera.offsets = self._streams.add(camera.plan.source, camera.plan.stream), None
        self._by_stream[camera.stream] = camera
        camera.record.is_camera = camera.plan.source.kind != "file"
        if camera.record.health in ("removed", "stopped"):
            camera.record.note_health("connecting")

    def _close(self, camera: RunningCamera) -> None:
        """No more of its frames are given. Those that have been counted already still give their events."""
        if camera.stream is not None:
            self._streams.remove(camera.stream)
            del self._by_stream[camera.stream]
        record = camera.record
        self._news = deque(
            each for each in self._news if not (isinstance(each, VideoFrame) and each.source == record.name)
        )
        for owner, frame, seen in self._updates:
            if owner is camera and seen and isinstance(frame, Frame):
                record.index, record.time, record.seen_at = frame.index, frame.time, time.time()
                self._tell(camera, seen.events)
        self._updates = deque(each for each in self._updates if each[0] is not camera)

    def _note_opening(self, camera: RunningCamera, online: Online) -> None:
        record, statistics = camera.record, camera.record.statistics
        statistics.reconnects += bool(statistics.frame_rate and online.is_live)
        statistics.frame_rate, statistics.stated_frames = online.frame_rate, online.stated_frames
        record.is_camera = statistics.is_live = online.is_live
        if camera.plan.thresholds and record.name not in self._monitor:
            self._start_tracking(camera)

    def _note_outages(self, heard: set[RunningCamera]) -> None:
        for name, camera in self.cameras.items():
            record = camera.record
            is_away = camera not in heard and (record.health != "online" or camera.offsets is None)
            if is_away and record.is_camera and record.seen_at and name in self._monitor:
                self._tell(camera, self._monitor.note_outage(name, time.time() - record.seen_at))

    def _apply(self, camera: RunningCamera, update: Update, seen: Observation | None) -> None:
        record = camera.record
        match update:
            case Frame():
                self._apply_frame(camera, update, seen)
            case Skipped():
                record.note_skipped(update)
            case Damaged(_, error):
                self._news.append(Problem(record.name, error, has_opened=True))
            case Offline(_, error):
                self._news.append(Problem(record.name, error, record.statistics.frame_rate > 0))
                self._note_health(camera, "offline", str(error))
            case Ended(_, None | BoxwrightError() as failure):
                self._finish(camera, Finished(record.name, failure))
            case Ended(_, Exception() as bug):
                self.remove(record.name)
                raise bug

    def _apply_frame(self, camera: RunningCamera, frame: Frame, seen: Observation | None) -> None:
        record, found = camera.record, frame.detections
        if camera.plan.thresholds and seen is None:
            (seen,) = self._monitor.update([(record.name, found, frame.time)])
        if was_away := record.health != "online":
            record.note_health("online")
            record.since = frame.clock or record.since  # so that it comes before what happens in this frame
        elif frame.clock and (
            (step := frame.time - record.time) < _GAP_S or step < _GAP_S + 1 / camera.frame_rate
        ):
            record.watched_s += step
        camera.seen = seen
        record.note_frame(frame, time.time())
        if was_away and record.is_camera:
            self._news.append(record.health_event())
        if found.image_size != camera.image_size:
            camera.image_size, record.first_size = found.image_size, record.first_size or found.image_size
            self._news.append(PictureSize(record.name, found.image_size, record.statistics.stated_frames))
        if seen and seen.events:
            self._tell(camera, seen.events)
        if not camera.gives_frames:
            return
        if seen:
            found = seen.detections
        elif (places := camera.plan.places).ignore and record.first_size:
            found = replace(places, size=places.size or record.first_size[::-1]).without_ignored(found)
        picture = (frame.pixels, None) if isinstance(frame.pixels, np.ndarray) else (None, frame.pixels)
        self._news.append(VideoFrame(record.name, frame.index, frame.time, found, *picture))

    def _note_health(
        self, camera: RunningCamera, health: Literal["offline", "removed", "stopped"], reason: str | None
    ) -> None:
        record, earlier = camera.record, camera.record.health
        record.note_health(health, reason)
        if record.is_camera and earlier != "offline":
            self._news.append(record.health_event())

    def _tell(self, camera: RunningCamera, events: Iterable[Event]) -> None:
        record = camera.record
        for event in events:
            record.events += 1
            if record.events > record.told_events:
                self._news.append(record.object_event(event))

    def _finish(
        self,
        camera: RunningCamera,
        finished: Finished,
        health: Literal["offline", "removed", "stopped"] = "offline",
    ) -> None:
        name, record, objects = finished.name, camera.record, None
        self._close(camera)
        if name in self._monitor:
            # Those who are in view at the end of a recording have not left.
            is_cut_off = record.is_camera or finished.was_stopped
            self._tell(camera, self._monitor.end(name) if is_cut_off else self._monitor.finish(name))
        record.statistics.has_ended, record.statistics.has_failed = True, finished.error is not None
        self._note_health(camera, health, str(finished.error) if finished.error else None)
        self._news += [self.status(name), finished]
        if name in self._monitor:
            objects = self._monitor.remove(name)
        self.saved[name] = SavedCamera(self.cameras.pop(name).record, objects)


def _carried_on(camera: RunningCamera, frame: Frame) -> Frame:
    """The frame, numbered and timed to follow those of the camera's earlier streams."""
    if camera.offsets is None:
        record, camera.offsets = camera.record, (0, 0.0)
        if record.seen_at:
            away_s = max((frame.clock or time.time()) - record.seen_at, _LEAST_STEP_S)
            camera.offsets = record.index + 1, record.time + away_s - frame.time
    frames, seconds = camera.offsets
    return (
        frame._replace(index=frame.index + frames, time=round(frame.time + seconds, 6)) if frames else frame
    )
