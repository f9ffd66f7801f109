"""Hands a run's sources to its workers, and passes on what they report."""

import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from boxwright_client import Client, InvalidInputError
from boxwright_tools import outputs
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import named_target
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.records import RunSettings
from boxwright_tools.detecting.result_writer import ResultWriter
from boxwright_tools.detecting.video import summary
from boxwright_tools.detecting.video.cameras import Camera, misplaced_shapes
from boxwright_tools.detecting.video.in_order import InOrder
from boxwright_tools.detecting.video.messages import (
    Drop,
    Notice,
    Problem,
    Report,
    SourceEnded,
    Started,
    Tally,
    Text,
    Watch,
)
from boxwright_tools.detecting.video.roster import Roster
from boxwright_tools.detecting.video.workers import OwnWorker, WorkerProcesses, usual_processes

# Enough to keep a GPU's decoders busy.
_FILES_AT_ONCE = 16
# Those that are done, but wait for a longer one before them, each hold a temporary file.
_MOST_FILES_AHEAD = 128
_LOOK_AT_FILES_S = 0.5
_SUMMARY_S = 2.0


@contextmanager
def watching(client: Client, job: RunSettings, roster: Roster, writer: ResultWriter) -> Iterator["Watching"]:
    videos = Watching(client, job, roster, writer)
    try:
        yield videos
    finally:
        videos.close()


class Watching:
    def __init__(self, client: Client, job: RunSettings, roster: Roster, writer: ResultWriter) -> None:
        self._roster, self._writer, options = roster, writer, roster.options
        self._entries: dict[str, summary.Entry] = {}
        processes = options.processes or usual_processes()
        self._workers = (
            WorkerProcesses(options.connect, job, processes)
            if options.connect and processes > 1 and (len(roster.given) > 1 or options.sources_file)
            else OwnWorker(client, job)
        )
        self._files_at_once = processes if job.draws else max(processes, _FILES_AT_ONCE)
        self._in_order = InOrder(writer.write)
        self._running: dict[str, Camera] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._targets = {
            source.name: path for source, path in writer.plan.targets.items() if source.kind != "picture"
        }
        plan = writer.plan
        self._taken_paths = set(filter(None, (*plan.targets.values(), plan.events, plan.summary)))
        self._never_opened: set[str] = set()
        self._interrupted_at = 0.0
        self._task = writer.progress.add_task("", total=None, visible=False)
        self._stated_frames = 0
        self._started = time.monotonic()

    def watch(self, files: Sequence[InputSource], with_live: bool = False) -> None:
        """Until all have ended. Ctrl-C is how live sources end."""
        roster, waiting = self._roster, deque(files)
        live = [camera for camera in roster.given.values() if with_live and camera.source.kind == "live"]
        follows_file = with_live and roster.options.sources_file is not None
        next_look, next_summary = 0.0, time.monotonic() + _SUMMARY_S
        with self._noting_interrupts():
            for camera in (*live, *(roster.listed.values() if follows_file else ())):
                self._start(camera)
            while not self._interrupted_at and (
                waiting or self._running or (follows_file and not roster.listed)
            ):
                self._start_files(waiting)
                for report in self._workers.reports():
                    self._pass_on(report)
                if time.monotonic() > next_look:
                    next_look = time.monotonic() + _LOOK_AT_FILES_S
                    self._writer.follow_rotation()
                    if follows_file:
                        self._follow_sources_file()
                if time.monotonic() > next_summary:
                    next_summary = time.monotonic() + _SUMMARY_S
                    self._save_summary()
        if self._interrupted_at and not (live or follows_file):
            raise KeyboardInterrupt

    def close(self) -> None:
        """However the run ends, its videos are closed and its counts are saved."""
        last: list[Report] = []
        try:
            # All are read before any is passed on, since stdout may be what failed.
            last.extend(self._workers.stop())
        finally:
            # The frames' text comes last, for the same reason.
            for report in last:
                if not isinstance(report, Text):
                    self._pass_on(report)
            try:
                self._save_summary(is_last=True)
            finally:
                for report in last:
                    if isinstance(report, Text):
                        self._pass_on(report)
            self._in_order.end_all()
        if any(entry["frames"] for entry in self._entries.values()):
            for line in summary.closing_lines(self._entries, time.monotonic() - self._started):
                log.print(line)

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        """An exception at just any moment could leave half a line, or half a message from a worker."""
        earlier = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}

        def note(number: int, frame: object) -> None:
            self._interrupted_at = self._interrupted_at or time.monotonic()
            if time.monotonic() > self._interrupted_at + 1:  # another, as when stdout is blocked
                raise KeyboardInterrupt

        for each, handler in earlier.items():
            signal.signal(each, handler if handler == signal.SIG_IGN else note)
        try:
            yield
        finally:
            for each, handler in earlier.items():
                signal.signal(each, handler)

    def _start_files(self, waiting: deque[InputSource]) -> None:
        while (
            waiting
            and self._in_order.unended < self._files_at_once
            and len(self._in_order) < _MOST_FILES_AHEAD
        ):
            name = waiting.popleft().name
            self._in_order.expect(name)
            self._start(self._roster.given[name])

    def _start(self, camera: Camera) -> None:
        name = camera.source.name
        if self._writer.plan.folder and name not in self._targets:
            self._targets[name] = self._new_target(self._writer.plan.folder, name)
        self._running[name] = camera
        self._entries.setdefault(name, summary.NOTHING_YET)
        is_recording = camera.source.kind == "live" or name not in self._roster.given
        self._workers.tell(Watch(camera, self._targets.get(name), is_recording))
        self._check_shapes(name)

    def _new_target(self, folder: Path, name: str) -> Path:
        self._taken_paths.add(target := named_target(folder, name, self._taken_paths))
        return target

    def _stop(self, name: str) -> None:
        self._workers.tell(Drop(name))
        self._forget(name)

    def _forget(self, name: str) -> None:
        self._running.pop(name, None)
        self._targets.pop(name, None)  # if it comes back, its earlier video is kept
        self._in_order.end(name)

    def _follow_sources_file(self) -> None:
        try:
            changed, gone = self._roster.take_saved_change()
        except InvalidInputError as error:
            log.print(f"error: {error}; nothing is changed")
            return
        for name in gone:
            log.print(f"{name}: removed")
            self._stop(name)
        for camera in changed:
            log.print(
                f"{camera.source.name}: {'changed' if camera.source.name in self._running else 'added'}"
            )
            self._start(camera)

    def _pass_on(self, report: Report) -> None:
        progress = self._writer.progress
        match report:
            case Text(name, frames, printed, recorded, events):
                self._writer.note_events(events)
                self._in_order.write(name, printed, recorded)
                progress.advance(self._task, frames)
            case Tally(name, entry):
                self._entries[name] = entry
                if "capped_frames" in entry:
                    self._writer.hints.note_capped(name)
            case Started(name, image_size, stated_frames):
                self._writer.has_results = True
                self._sizes[name] = image_size
                self._writer.hints.check_size(name, image_size)
                self._check_shapes(name)
                self._stated_frames += stated_frames
                progress.update(self._task, total=self._stated_frames or None, visible=True)
            case Notice(text):
                log.print(text)
            case Problem():
                self._tell_problem(report)
            case SourceEnded(source) if (
                camera := self._running.get(source.name)
            ) and camera.source == source:
                self._forget(source.name)

    def _check_shapes(self, name: str) -> None:
        if name in self._sizes and name in self._running:
            for problem in misplaced_shapes(self._running[name], self._sizes[name]):
                log.print(f"warning: {name}: {problem}")

    def _tell_problem(self, problem: Problem) -> None:
        """Cameras are waited for, unless none of the command line's opens: that is more likely a slip."""
        name, message, ending, has_opened = problem
        if not (has_opened or ending or self._roster.options.sources_file):
            self._never_opened.add(name)
            live = {name for name, camera in self._roster.given.items() if camera.source.kind == "live"}
            if self._never_opened >= live and not live & self._sizes.keys():
                ending = outputs.Ending.FLAWED
                for each in live:
                    self._stop(each)
        if ending:
            self._writer.note_ending(ending)
        log.print(f"{'error' if ending else 'warning'}: {name}: {message}")

    def _save_summary(self, is_last: bool = False) -> None:
        """A live run's takes the place of an earlier run's only once it has a frame to count."""
        plan = self._writer.plan
        if plan.summary and (
            not plan.is_live
            or self._sizes
            or (self._roster.options.sources_file and not plan.summary.exists())
        ):
            self._writer.save_summary(summary.as_json(self._entries), is_last)
