"""Hands a run's sources to its workers, and passes on what they report."""

import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from boxwright_client import Client, InvalidInputError
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import named_target
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.job import Job
from boxwright_tools.detecting.outlets import Outlets
from boxwright_tools.detecting.video import summary
from boxwright_tools.detecting.video.cameras import Camera, misplaced_shapes
from boxwright_tools.detecting.video.in_order import InOrder
from boxwright_tools.detecting.video.messages import Drop, Ended, Problem, Report, Started, Tally, Text, Watch
from boxwright_tools.detecting.video.roster import Roster
from boxwright_tools.detecting.video.workers import OwnWorker, WorkerProcesses, usual_processes

# Enough to keep a GPU's decoders busy.
_FILES_AT_ONCE = 16
# Those that are done, but wait for a longer one before them, each hold a temporary file.
_MOST_FILES_AHEAD = 128
_LOOK_AT_SOURCES_S = 0.5
_SUMMARY_S = 2.0


@contextmanager
def watching(client: Client, job: Job, roster: Roster, outlets: Outlets) -> Iterator["Watching"]:
    videos = Watching(client, job, roster, outlets)
    try:
        yield videos
    finally:
        videos.close()


class Watching:
    def __init__(self, client: Client, job: Job, roster: Roster, outlets: Outlets) -> None:
        self._roster, self._outlets, options = roster, outlets, roster.options
        self._entries: dict[str, summary.Entry] = {}
        self._save_summary()  # a path that cannot be written is refused now, rather than after the work
        processes = options.processes or usual_processes()
        self._workers = (
            WorkerProcesses(options.connect, job, processes)
            if options.connect and processes > 1 and (len(roster.given) > 1 or options.sources_file)
            else OwnWorker(client, job)
        )
        self._files_at_once = processes if job.draws else max(processes, _FILES_AT_ONCE)
        self._in_order = InOrder(outlets.write)
        self._running: dict[str, Camera] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._targets = {
            source.name: path for source, path in outlets.targets.items() if source.kind != "picture"
        }
        self._taken_paths = set(outlets.targets.values())
        self._never_opened: set[str] = set()
        self._went_well, self._interrupted_at = True, 0.0
        self._task = outlets.progress.add_task("", total=None, visible=False)
        self._stated_frames = 0
        self._started = time.monotonic()

    def watch(self, files: Sequence[Source], with_live: bool = False) -> bool:
        """Until all have ended; whether none has failed so far. Ctrl-C is how live sources end."""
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
                if follows_file and time.monotonic() > next_look:
                    next_look = time.monotonic() + _LOOK_AT_SOURCES_S
                    self._follow_sources_file()
                if time.monotonic() > next_summary:
                    next_summary = time.monotonic() + _SUMMARY_S
                    self._save_summary()
        if self._interrupted_at and not (live or follows_file):
            raise KeyboardInterrupt
        return self._went_well

    def close(self) -> None:
        """However the run ends, its videos are closed and its counts are saved."""
        last: list[Report] = []
        try:
            # All are read before any is passed on, since stdout may be what failed.
            last.extend(self._workers.stop())
        finally:
            self._entries |= {each.name: each.entry for each in last if isinstance(each, Tally)}
            self._save_summary(is_last=True)
            for report in last:
                self._pass_on(report)
            self._in_order.end_all()
        if any(entry["frames"] for entry in self._entries.values()):
            log.print("\n".join(summary.closing_lines(self._entries, time.monotonic() - self._started)))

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

    def _start_files(self, waiting: deque[Source]) -> None:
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
        if self._outlets.folder and name not in self._targets:
            self._targets[name] = self._new_target(self._outlets.folder, name)
        self._running[name] = camera
        self._entries.setdefault(name, summary.NOTHING_YET)
        self._workers.tell(Watch(camera, self._targets.get(name)))
        self._check_shapes(name)

    def _new_target(self, folder: Path, name: str) -> Path:
        cameras = (*self._roster.given.values(), *self._roster.listed.values())
        inputs = {camera.source.path.resolve() for camera in cameras if camera.source.kind == "video"}
        while True:
            self._taken_paths.add(target := named_target(folder, name, self._taken_paths))
            if target.resolve() not in inputs:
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
        progress = self._outlets.progress
        match report:
            case Text(name, frames, printed, recorded, events):
                self._outlets.note_events(events)
                self._in_order.write(name, printed, recorded)
                progress.advance(self._task, frames)
            case Tally(name, entry):
                self._entries[name] = entry
            case Started(name, image_size, stated_frames):
                self._sizes[name] = image_size
                self._outlets.tile_hint.check(name, image_size)
                self._check_shapes(name)
                self._stated_frames += stated_frames
                progress.update(self._task, total=self._stated_frames or None, visible=True)
            case Problem():
                self._tell_problem(report)
            case Ended(source) if (camera := self._running.get(source.name)) and camera.source == source:
                self._forget(source.name)

    def _check_shapes(self, name: str) -> None:
        if name in self._sizes and name in self._running:
            for problem in misplaced_shapes(self._running[name], self._sizes[name]):
                log.print(f"warning: {name}: {problem}")

    def _tell_problem(self, problem: Problem) -> None:
        """Cameras are waited for, unless none of the command line's opens: that is more likely a slip."""
        name, message, is_final, has_opened = problem
        if not (has_opened or is_final or self._roster.options.sources_file):
            self._never_opened.add(name)
            live = {name for name, camera in self._roster.given.items() if camera.source.kind == "live"}
            if is_final := self._never_opened >= live and not live & self._sizes.keys():
                for each in live:
                    self._stop(each)
        self._went_well &= not is_final
        log.print(f"{'error' if is_final else 'warning'}: {name}: {message}")

    def _save_summary(self, is_last: bool = False) -> None:
        path = self._roster.options.summary
        if path and (is_last or not summary.is_stream(path)):
            summary.write_summary(path, self._entries)
