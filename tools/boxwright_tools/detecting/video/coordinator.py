"""Gives a run's sources of video to the workers, and writes their news to files and the terminal."""

import gc
import json
import signal
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from boxwright_client import BoxwrightError, Client
from boxwright_client.counting import Line, Zone
from boxwright_client.video.cameras import CameraPlan
from boxwright_client.video.news import CameraEvent, Entry, Finished, PictureSize, Problem, Status
from boxwright_client.video.worker import Connect
from boxwright_client.video.worker_pool import WorkerPool, WorkerReplaced
from boxwright_tools.console import log
from boxwright_tools.detecting.annotated import named_target
from boxwright_tools.detecting.inputs import InputSource
from boxwright_tools.detecting.picture_pool import usable_cores
from boxwright_tools.detecting.records import RunSettings
from boxwright_tools.detecting.result_writer import ResultWriter
from boxwright_tools.detecting.video import painters, totals
from boxwright_tools.detecting.video.frame_writer import FrameText, FrameWriter, Notice, ending_of
from boxwright_tools.detecting.video.roster import Roster
from boxwright_tools.detecting.video.text_order import TextOrder
from boxwright_tools.outputs import Ending

_WRITTEN_EVENTS = ("cross", "enter", "exit", "linger", "crowd")
# Enough to keep a GPU's decoders busy.
_FILES_AT_ONCE = 16
# Those that are done, but wait for a longer one before them, each hold a temporary file.
_MOST_FILES_AHEAD = 128
# More would wait for the one thread that tracks.
_MOST_PAINTERS = 8
_LOOK_AT_FILES_S, _SUMMARY_S, _OVERLOAD_S = 0.5, 2.0, 10.0


class VideoCoordinator:
    """However the run ends, leaving its `with` block closes its videos and saves its counts."""

    def __init__(
        self, client: Client, connect: Connect, settings: RunSettings, roster: Roster, writer: ResultWriter
    ) -> None:
        self._settings, self._roster, self._writer = settings, roster, writer
        processes = _most_processes(roster, settings)
        self._painters = _most_painters(roster) if settings.draws and not processes else 0
        if self._painters:
            painters.prepare_processes()
        self._pool = WorkerPool(client, connect, processes)
        self._files_at_once = max(processes, 1 if settings.draws else _FILES_AT_ONCE)
        self._order = TextOrder(writer.write)
        self._news: deque[object] = deque()
        self._plans: dict[str, CameraPlan] = {}
        self._entries: dict[str, Entry] = {}
        self._first_frames: dict[str, PictureSize] = {}
        self._never_opened: set[str] = set()
        self._failure: BoxwrightError | None = None
        plan = writer.plan
        self._targets = {
            source.name: path for source, path in plan.targets.items() if source.kind != "picture"
        }
        self._taken_paths = set(filter(None, (*plan.targets.values(), plan.events, plan.summary)))
        self._entries_before: dict[str, Entry] | None = {}  # None once an overload has been told
        self._interrupted_at = 0.0
        self._task = writer.progress.add_task("", total=None, visible=False)
        self._stated_frames = 0
        self._started = time.monotonic()

    def __enter__(self) -> "VideoCoordinator":
        return self

    def __exit__(self, *exception: object) -> None:
        self._news += self._pool.close()
        # Stdout may be what failed, so the counts are taken first, and are saved whatever follows.
        self._entries |= {each.name: each.entry for each in self._news if isinstance(each, Status)}
        with ExitStack() as stack:
            stack.callback(self._order.end_all)
            stack.callback(self._pass_on_news)
            self._save_summary(is_last=True)
        if self._failure:
            raise self._failure
        if any(entry["frames"] for entry in self._entries.values()):
            for line in totals.closing_lines(self._entries, time.monotonic() - self._started):
                log.print(line)

    def run(self, files: Sequence[InputSource], live: Sequence[InputSource] | None = None) -> None:
        """Until all have ended. With `live`, the sources file is followed too, and Ctrl-C is no failure."""
        roster, waiting = self._roster, deque(source.name for source in files)
        follows_file = live is not None and roster.options.sources_file is not None
        chores = [(_SUMMARY_S, self._save_summary), (_OVERLOAD_S, self._warn_of_overload)]
        chores += [(_LOOK_AT_FILES_S, self._writer.follow_rotation)]
        chores += [(_LOOK_AT_FILES_S, self._follow_sources_file)] * follows_file
        due = [time.monotonic() + interval_s for interval_s, _ in chores]
        with self._noting_interrupts():
            for name in (*(source.name for source in live or ()), *(roster.listed if follows_file else ())):
                self._start(name)
            if live or follows_file:
                gc.freeze()  # or events would wait while a full collection walks over all that was imported
            while not self._interrupted_at and (
                waiting or self._pool or (follows_file and not roster.listed)
            ):
                self._start_files(waiting)
                self._news += self._pool.poll()
                self._pass_on_news()
                if self._failure:
                    raise self._failure
                for place, (interval_s, chore) in enumerate(chores):
                    if time.monotonic() > due[place]:
                        due[place] = time.monotonic() + interval_s
                        chore()
        if self._interrupted_at and not (live or follows_file):
            raise KeyboardInterrupt

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        """An exception at just any moment could leave half a line, or lose a worker's report."""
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

    def _start_files(self, waiting: deque[str]) -> None:
        while waiting and self._order.unended < self._files_at_once and len(self._order) < _MOST_FILES_AHEAD:
            self._order.expect(name := waiting.popleft())
            self._start(name)

    def _start(self, name: str) -> None:
        """Or changes it, if it is running."""
        plan = self._plans[name] = self._roster.plan(name)
        if (folder := self._writer.plan.folder) and name not in self._targets:
            self._targets[name] = named_target(folder, name, self._taken_paths)
            self._taken_paths.add(self._targets[name])
        output = None
        if self._settings.draws or self._settings.result_format.has_text:
            is_file = plan.source.kind == "file"
            source = (
                InputSource("video", plan.source.address, name) if is_file else InputSource("live", "", name)
            )
            is_recording = not is_file or name in self._roster.listed
            output = FrameWriter(
                source, self._settings, self._targets.get(name), is_recording, self._painters
            )
        self._entries.setdefault(name, totals.NOTHING_YET)
        self._pool.set(name, plan, output)
        self._check_shapes(name)

    def _follow_sources_file(self) -> None:
        try:
            changed, gone = self._roster.take_saved_change()
        except BoxwrightError as error:
            log.print(f"error: {error}; nothing is changed")
            return
        for name in gone:
            log.print(f"{name}: removed")
            self._pool.remove(name)
            self._targets.pop(name, None)  # if it comes back, its earlier video is kept
        for name in changed:
            log.print(f"{name}: {'changed' if name in self._pool else 'added'}")
            self._start(name)

    def _pass_on_news(self) -> None:
        events = [
            each for each in self._news if isinstance(each, CameraEvent) and each.kind in _WRITTEN_EVENTS
        ]
        self._news = deque(each for each in self._news if not isinstance(each, CameraEvent))
        if events and self._writer.plan.events:
            self._writer.note_events("".join(json.dumps(event.to_dict()) + "\n" for event in events))
        while self._news:
            self._pass_on(self._news.popleft())

    def _pass_on(self, news: object) -> None:
        writer = self._writer
        match news:
            case FrameText(name, printed, recorded):
                self._order.write(name, printed, recorded)
            case Status(name, entry):
                writer.progress.advance(self._task, entry["frames"] - self._entries[name]["frames"])
                self._entries[name] = entry
                if "capped_frames" in entry:
                    writer.hints.note_capped(name)
            case PictureSize(name, image_size, stated_frames) if name not in self._first_frames:
                writer.has_results, self._first_frames[name] = True, news
                writer.hints.check_size(name, image_size)
                self._check_shapes(name)
                self._stated_frames += stated_frames
                writer.progress.update(self._task, total=self._stated_frames or None, visible=True)
            case Problem():
                self._tell_problem(news)
            case Finished(name, error):
                self._order.end(name)
                if name in self._roster.given:  # it cannot come back
                    self._pool.forget(name)
                if error:
                    writer.note_ending(ending_of(news))
                    log.print(f"error: {name}: {error}")
            case WorkerReplaced(reason, names) if names:
                log.print(f"warning: a worker process {reason}, so another takes over its sources")
            case Notice(text):
                log.print(text)
            case BoxwrightError():
                self._failure = self._failure or news

    def _check_shapes(self, name: str) -> None:
        """Warns of those that would silently count nothing."""
        if name not in self._first_frames:
            return
        places = self._plans[name].places
        width, height = places.size or self._first_frames[name].image_size[::-1]
        shapes: list[tuple[str, Line | Zone]] = [*places.lines.items(), *places.zones.items()]
        for place, shape in shapes:
            xs, ys = shape.coordinates[::2], shape.coordinates[1::2]
            if max(*xs, *ys) <= 1 or min(xs) > width or min(ys) > height or min(max(xs), max(ys)) < 0:
                log.print(
                    f"warning: {name}: nothing can reach {place}: "
                    f"give its points in pixels of the {width}x{height} picture"
                )

    def _tell_problem(self, problem: Problem) -> None:
        """Cameras are waited for, unless none of the command line's opens: that is more likely a slip."""
        level = "warning"
        if not (problem.has_opened or self._roster.options.sources_file):
            self._never_opened.add(problem.name)
            live = {name for name, camera in self._roster.given.items() if camera.source.kind != "file"}
            if self._never_opened >= live and not live & self._first_frames.keys():
                level = "error"
                self._writer.note_ending(Ending.FLAWED)
                for name in live:
                    self._pool.remove(name)
        log.print(f"{level}: {problem.name}: {problem.error}")

    def _warn_of_overload(self) -> None:
        """The first look only takes a starting point, since frames are dropped while everything starts."""
        if self._entries_before and (warning := totals.overload_warning(self._entries_before, self._entries)):
            log.print(f"warning: {warning}")
            self._entries_before = None
        elif self._entries_before is not None:
            self._entries_before = dict(self._entries)

    def _save_summary(self, is_last: bool = False) -> None:
        """A live run's takes the name of an earlier run's only once it has a frame to count."""
        plan = self._writer.plan
        if plan.summary and (
            not plan.is_live
            or any(entry["frames"] for entry in self._entries.values())
            or (self._roster.options.sources_file and not self._writer.has_earlier_summary)
        ):
            self._writer.save_summary(json.dumps(self._entries, indent=2, ensure_ascii=False) + "\n", is_last)


def _most_processes(roster: Roster, settings: RunSettings) -> int:
    """0 if the command's own process does the work."""
    if len(roster.given) < 2 and not roster.options.sources_file:
        return 0
    cores = usable_cores()
    # A process of cameras is mostly idle. One with a file is busy, and the server often shares the cores.
    cameras = (roster.given | roster.listed).values()
    is_busy = settings.draws or any(camera.source.kind == "file" for camera in cameras)
    most = roster.options.processes or (cores // 2 if is_busy else cores)
    return most if most > 1 else 0


def _most_painters(roster: Roster) -> int:
    """Only a file comes quicker than one core can draw it. The encoder needs the other half of the cores."""
    if not any(camera.source.kind == "file" for camera in roster.given.values()):
        return 0
    most = roster.options.processes or min(usable_cores() // 2, _MOST_PAINTERS)
    return most if most > 1 else 0
