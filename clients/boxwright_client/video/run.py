"""The frames of any number of sources, as one iterator."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.tracking import Tracker
from boxwright_client.video.feed import Feed, Settings
from boxwright_client.video.frames import Ended, Event, Gap, Opened, Setback, SourceStatistics, VideoFrame
from boxwright_client.video.numbering import Numbering
from boxwright_client.video.sources import Location, Source, parse_source

OnProblem = Callable[[str, BoxwrightError], object]

# Enough to keep a GPU's decoders busy. Further files wait their turn.
_FILES_AT_ONCE = 16


class VideoRun(Iterator[VideoFrame]):
    """Each source's frames come in order; those of different sources are interleaved.

    It ends when every source has. One thread iterates, and is the one that `on_problem` is called on.
    Any thread may call `add`, `remove` and `close`.
    """

    def __init__(
        self, sources: Mapping[str, Source], settings: Settings, on_problem: OnProblem | None
    ) -> None:
        # By name. A source that has ended or been removed keeps its entry.
        self.statistics: dict[str, SourceStatistics] = {}
        self._settings, self._on_problem = settings, on_problem
        self._lock = threading.RLock()
        self._feeds: dict[str, Feed] = {}
        self._waiting_files: deque[Feed] = deque()
        self._open_files: set[Feed] = set()
        self._numberings: dict[str, Numbering] = {}
        self._trackers: dict[str, Tracker] = {}  # they outlast their sources, so no id is used twice
        self._is_closed = False
        self._deliveries: SimpleQueue[tuple[Feed, list[Event]] | None] = SimpleQueue()
        self._events: deque[tuple[Feed, Event]] = deque()
        # The feeds do not refer to this, so leaving a loop early stops them.
        self._stop_feeds = weakref.finalize(self, _stop_all, self._feeds)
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
            if feed := self._feeds.get(name):
                feed.stop()
                self._retire(feed)
        self._deliveries.put(None)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_feeds()
        self._deliveries.put(None)

    def __next__(self) -> VideoFrame:
        while True:
            with self._lock:
                if not self._feeds:
                    raise StopIteration
            if frame := self.poll(None):
                return frame

    def poll(self, timeout_s: float | None) -> VideoFrame | None:
        """The next frame, for a caller with other work. None after `timeout_s`, or after any other news."""
        if not self._events:
            with suppress(Empty):
                if delivery := self._deliveries.get(timeout=timeout_s):
                    feed, events = delivery
                    feed.note_read()
                    self._events.extend((feed, event) for event in events)
        while self._events:
            feed, event = self._events.popleft()
            feed.give_way()
            if self._feeds.get(feed.name) is feed and (frame := self._apply(feed, event)):
                return frame
        return None

    def _add(self, name: str, source: Source) -> None:
        deliveries = self._deliveries
        with self._lock:
            if self._is_closed:
                raise BoxwrightError("this run of videos is closed")
            if name in self._feeds:
                raise InvalidInputError(f"a source is already named {name!r}")
            numbering = self._numberings.setdefault(name, Numbering(name))
            feed = Feed(name, source, self._settings, numbering, lambda *delivery: deliveries.put(delivery))
            statistics = self.statistics.get(name, SourceStatistics())
            statistics.has_ended = statistics.has_failed = False
            self.statistics = self.statistics | {name: statistics}  # another thread may be walking the old
            self._feeds[name] = feed
            if source.kind == "file":
                self._waiting_files.append(feed)
                self._start_files()
            else:
                feed.start()

    def _retire(self, feed: Feed) -> None:
        with self._lock:
            if self._feeds.get(feed.name) is feed:
                del self._feeds[feed.name]
                self.statistics[feed.name].has_ended = True
                self._open_files.discard(feed)
                self._start_files()

    def _start_files(self) -> None:
        while self._waiting_files and len(self._open_files) < _FILES_AT_ONCE:
            feed = self._waiting_files.popleft()
            if self._feeds.get(feed.name) is feed:
                self._open_files.add(feed)
                feed.start()

    def _apply(self, feed: Feed, event: Event) -> VideoFrame | None:
        statistics = self.statistics[feed.name]
        match event:
            case VideoFrame():
                statistics.frames += 1
                return self._tracked(event, statistics.frame_rate)
            case Gap(dropped, thinned, damaged):
                statistics.dropped += dropped
                statistics.thinned += thinned
                statistics.damaged += damaged
            case Opened():
                statistics.frame_rate, statistics.stated_frames, statistics.is_live = event[:3]
                statistics.reconnects += event.is_reconnection
            case Setback(error) if self._on_problem:
                self._on_problem(feed.name, error)
            case Ended(error):
                self._retire(feed)
                if error:
                    statistics.has_failed = True
                    self._fail(feed.name, error)
        return None

    def _tracked(self, frame: VideoFrame, frame_rate: float) -> VideoFrame:
        """On the caller's thread: in the sources' own, NumPy would pass Python's lock on at every step."""
        thresholds, max_fps = self._settings.tracking, self._settings.max_fps
        if thresholds is None:
            return frame
        if (tracker := self._trackers.get(frame.source)) is None:
            tracker = self._trackers[frame.source] = Tracker(min(frame_rate, max_fps or frame_rate))
        wanted = thresholds.wanted(frame.detections)
        return replace(
            frame, detections=tracker.update(frame.detections, frame.time, confident=wanted)[wanted]
        )

    def _fail(self, name: str, error: Exception) -> None:
        if not isinstance(error, BoxwrightError):
            raise error
        if not self._on_problem:
            raise type(error)(f"{name}: {error}") from error
        self._on_problem(name, error)


def _stop_all(feeds: dict[str, Feed]) -> None:
    while feeds:
        feeds.popitem()[1].stop()
