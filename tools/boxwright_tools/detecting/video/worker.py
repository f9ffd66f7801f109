"""Does all the work of some sources, on one thread, and reports it."""

import time
from contextlib import ExitStack

from boxwright_client import BoxwrightError, Client, InvalidInputError
from boxwright_client.tracking import TrackingThresholds
from boxwright_client.video.frames import VideoFrame
from boxwright_tools.detecting.records import RunSettings
from boxwright_tools.detecting.video.following import Following
from boxwright_tools.detecting.video.messages import (
    Command,
    Drop,
    Problem,
    Report,
    SourceEnded,
    Started,
    Stop,
    Tally,
    Watch,
)
from boxwright_tools.outputs import Ending

IDLE_S = 0.05
# Frames that are already waiting are reported together, for at most this long.
_BATCH_S = 0.01
_TALLY_S = 1.0


class Worker:
    def __init__(self, client: Client, job: RunSettings) -> None:
        self.has_stopped = False
        self._job = job
        self._thresholds: TrackingThresholds | None = None
        asked = job.parameters
        if job.track:
            labels = client.describe(job.model).labels
            self._thresholds = lower = TrackingThresholds(asked.score_threshold, asked.classes, labels)
            asked = asked._replace(score_threshold=lower.score_threshold, classes=lower.classes)
        self._run = client.detect_video(
            job.model,
            {},
            max_fps=job.max_fps,
            pixels=job.draws,
            masks=job.masks,
            on_problem=self._note_problem,
            **asked.to_wire(),
        )
        self._known: dict[str, Following] = {}
        self._active: dict[str, Following] = {}
        self._reports: list[Report] = []
        self._next_tally = 0.0

    def obey(self, command: Command) -> None:
        match command:
            case Watch():
                self._watch(command)
            case Drop(name) if name in self._active:
                self._finish(name)
            case Stop():
                self.close()

    def step(self) -> list[Report]:
        """Work for a moment. It returns soon even if every source is silent."""
        frame = None if self.has_stopped else self._run.poll(IDLE_S)
        names, deadline = set(), time.monotonic() + _BATCH_S
        while frame:
            self._take(frame)
            names.add(frame.source)
            frame = self._run.poll(0) if time.monotonic() < deadline else None
        for name in names:
            self._reports += [*self._known[name].new_notices(), self._known[name].new_text()]
        for name in [name for name in self._active if self._run.statistics[name].has_ended]:
            self._active[name].ending = self._active[name].ending or Ending.WHOLE
            self._finish(name)
            self._reports.append(SourceEnded(self._known[name].source))
        if time.monotonic() > self._next_tally:
            self._next_tally = time.monotonic() + _TALLY_S
            self._reports += [Tally(name, following.entry()) for name, following in self._active.items()]
        reports, self._reports = self._reports, []
        return reports

    def close(self) -> None:
        """Every video file is closed, even if one cannot be."""
        self.has_stopped = True
        with ExitStack() as finishing:
            finishing.callback(self._run.close)
            for name in self._active:
                finishing.callback(self._finish, name)

    def _watch(self, command: Watch) -> None:
        source, following = command.camera.source, self._known.get(command.camera.source.name)
        is_active = source.name in self._active
        if is_active and following and following.source != source:
            self._run.remove(source.name)
        if not (is_active and following and following.source == source):
            self._run.add(source.name, source.location)
        if following is None:
            statistics = self._run.statistics[source.name]
            following = Following(command.camera, self._job, self._thresholds, statistics)
        following.change(command.camera)
        following.target, following.is_recording = command.target, command.is_recording
        self._known[source.name] = self._active[source.name] = following
        self._reports += [following.new_text(), Tally(source.name, following.entry())]

    def _take(self, frame: VideoFrame) -> None:
        statistics = self._run.statistics[frame.source]
        if statistics.frames == 1:
            self._reports.append(Started(frame.source, frame.detections.image_size, statistics.stated_frames))
        try:
            self._active[frame.source].take(frame)
        except InvalidInputError as error:
            self._run.remove(frame.source)
            self._active[frame.source].ending = Ending.FLAWED
            self._reports.append(Problem(frame.source, str(error), Ending.FLAWED, has_opened=True))

    def _finish(self, name: str) -> None:
        following = self._active.pop(name)
        self._run.remove(name)
        try:
            following.finish()
        finally:
            self._reports += [*following.new_notices(), following.new_text(), Tally(name, following.entry())]

    def _note_problem(self, name: str, error: BoxwrightError) -> None:
        statistics = self._run.statistics[name]
        ending = None
        if statistics.has_failed:
            ending = Ending.FLAWED if isinstance(error, InvalidInputError) else Ending.STOPPED
            self._active[name].ending = ending
        self._reports.append(Problem(name, str(error), ending, statistics.frame_rate > 0))
