"""The frames of any number of sources, as one iterator."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from time import monotonic

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.tracking import Tracker
from boxwright_client.video.feed import Settings
from boxwright_client.video.frames import SourceStatistics, VideoFrame
from boxwright_client.video.multiplexer import Multiplexer
from boxwright_client.video.sources import Location, Source, parse_source
from boxwright_client.video.updates import (
    Damaged,
    Ended,
    Frame,
    Offline,
    Online,
    Skipped,
    Stream,
    StreamSettings,
    Update,
)

OnProblem = Callable[[str, BoxwrightError], object]


class VideoRun(Iterator[VideoFrame]):
    """Each source's frames come in order; those of different sources are interleaved.

    It ends when every source has. One thread iterates, and is the one that `on_problem` is called on.
    Any thread may call `add`, `remove` and `close`.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        settings: Settings,
        on_problem: OnProblem | None,
    ) -> None:
        # By name. A source that has ended or been removed keeps its entry.
        self.statistics: dict[str, SourceStatistics] = {}
        session, query, self._tracking, max_fps, pixels, waits = settings
        self._settings, self._on_problem = StreamSettings(query, max_fps, pixels, waits=waits), on_problem
        self._lock = threading.RLock()
        self._names: dict[Stream, str] = {}
        self._opened: set[Stream] = set()
        self._latest: dict[str, tuple[int, float, float]] = {}  # a frame's index and time, and when it came
        self._starts: dict[str, tuple[int, float]] = {}
        self._trackers: dict[str, Tracker] = {}  # they outlast their sources, so no id is used twice
        self._updates: deque[Update] = deque()
        self._streams = Multiplexer(session)
        self._stop_streams = weakref.finalize(self, self._streams.close)  # as when a loop is left early
        for name, source in sources.items():
            self._add(name, source)

    def __enter__(self) -> "VideoRun":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(self, name: str, source: Location) -> None:
        """A name that was used before carries on with its statistics, frame numbers and track ids."""
        self._add(name, parse_source(source))

    def remove(self, name: str) -> None:
        """No more of its frames are given. A source that has ended is left as it is."""
        with self._lock:
            if name not in self.statistics:
                raise InvalidInputError(f"no source is named {name!r}")
            for stream in [stream for stream, its_name in self._names.items() if its_name == name]:
                self._retire(stream)
        self._streams.wake()

    def close(self) -> None:
        with self._lock:
            self._names.clear()
            self._stop_streams()

    def __next__(self) -> VideoFrame:
        while True:
            with self._lock:
                if not self._names:
                    raise StopIteration
            if frame := self.poll(None):
                return frame

    def poll(self, timeout_s: float | None) -> VideoFrame | None:
        """The next frame, for a caller with other work. None after `timeout_s`, or after any other news."""
        if not self._updates:
            self._updates += self._streams.poll(timeout_s)
        while self._updates:
            update = self._updates.popleft()
            with self._lock:
                name = self._names.get(update.stream)
            if name is not None and (frame := self._apply(name, update)):
                return frame
        return None

    def _add(self, name: str, source: Source) -> None:
        with self._lock:
            if name in self._names.values():
                raise InvalidInputError(f"a source is already named {name!r}")
            index, time, came_at = self._latest.get(name, (-1, 0.0, 0.0))
            self._starts[name] = index + 1, came_at and time + monotonic() - came_at
            self._names[self._streams.add(source, self._settings)] = name
            statistics = self.statistics.get(name, SourceStatistics())
            statistics.has_ended = statistics.has_failed = False
            self.statistics = self.statistics | {name: statistics}  # another thread may be walking the old

    def _retire(self, stream: Stream) -> None:
        with self._lock:
            self._streams.remove(stream)
            self._opened.discard(stream)
            if (name := self._names.pop(stream, None)) is not None:
                self.statistics[name].has_ended = True

    def _apply(self, name: str, update: Update) -> VideoFrame | None:
        statistics = self.statistics[name]
        match update:
            case Frame():
                statistics.frames += 1
                index, time = self._starts[name]
                update = update._replace(index=index + update.index, time=time + update.time)
                self._latest[name] = update.index, update.time, monotonic()
                return self._tracked(name, update, statistics.frame_rate)
            case Skipped(_, dropped, thinned, damaged):
                statistics.dropped += dropped
                statistics.thinned += thinned
                statistics.damaged += damaged
            case Online(stream):
                statistics.frame_rate, statistics.stated_frames, statistics.is_live = update[1:]
                statistics.reconnects += stream in self._opened
                self._opened.add(stream)
            case Damaged(_, problem) | Offline(_, problem) if self._on_problem:
                self._on_problem(name, problem)
            case Ended(stream, error):
                self._retire(stream)
                if error:
                    statistics.has_failed = True
                    self._fail(name, error)
        return None

    def _tracked(self, name: str, frame: Frame, frame_rate: float) -> VideoFrame:
        found, max_fps = frame.detections, self._settings.max_fps
        if self._tracking:
            if (tracker := self._trackers.get(name)) is None:
                tracker = self._trackers[name] = Tracker(min(frame_rate, max_fps or frame_rate))
            wanted = self._tracking.wanted(found)
            found = tracker.update(found, frame.time, confident=wanted)[wanted]
        return VideoFrame(name, frame.index, frame.time, found, frame.pixels)

    def _fail(self, name: str, error: Exception) -> None:
        if not isinstance(error, BoxwrightError):
            raise error
        if not self._on_problem:
            raise type(error)(f"{name}: {error}") from error
        self._on_problem(name, error)
