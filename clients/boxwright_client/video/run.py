"""The frames of any number of sources, as one iterator."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.video.camera_group import TICK_S, CameraGroup, SavedCamera
from boxwright_client.video.camera_record import CameraRecord, SourceStatistics
from boxwright_client.video.cameras import Camera, CameraDefaults, CameraPlan, as_camera
from boxwright_client.video.multiplexer import Multiplexer
from boxwright_client.video.news import CameraEvent, Entry, Finished, Problem, VideoFrame
from boxwright_client.video.sources import Location
from boxwright_client.wire import ModelDescription

OnProblem = Callable[[str, BoxwrightError], object]
OnEvent = Callable[[CameraEvent], object]


class VideoRun(Iterator[VideoFrame]):
    """Each source's frames come in order; those of different sources are interleaved.

    It ends when every source has. One thread iterates, and `on_problem` and `on_event` are called on it. Any
    thread may call the other methods. `close` calls `on_event` for the last events.
    """

    def __init__(
        self,
        streams: Multiplexer,
        describe: Callable[[str], ModelDescription],
        cameras: Mapping[str, Camera],
        defaults: CameraDefaults,
        on_problem: OnProblem | None,
        on_event: OnEvent | None,
    ) -> None:
        # By name. A source that has ended or been removed keeps its entry.
        self.statistics: dict[str, SourceStatistics] = {}
        self._streams, self._group = streams, CameraGroup(streams)
        self._describe, self._defaults = describe, defaults
        self._on_problem, self._on_event = on_problem, on_event
        self._lock = threading.RLock()
        # The streams do not refer to this, so leaving a loop early stops them.
        self._close_streams = weakref.finalize(self, streams.close)
        for name, plan in {name: self._plan(camera) for name, camera in cameras.items()}.items():
            self._add(name, plan)

    def __enter__(self) -> "VideoRun":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(self, name: str, source: Location | Camera) -> None:
        """A name that was used before carries on with its statistics, counts, frame numbers and track ids."""
        self._add(name, self._plan(as_camera(source)))

    def remove(self, name: str) -> None:
        """No more of its frames are given. A source that has ended is left as it is."""
        with self._lock:
            if name not in self.statistics:
                raise InvalidInputError(f"no source is named {name!r}")
            if name in self._group.cameras:
                self._group.remove(name)
        self._streams.wake()

    def summary(self) -> dict[str, Entry]:
        """Each source's counts, as `detect --summary` writes them."""
        with self._lock:
            return {name: self._group.entry(name) for name in self.statistics}

    def close(self) -> None:
        with self._lock:
            for name in list(self._group.cameras):
                self._group.remove(name, "stopped")
            self._streams.wake()
            self._close_streams()
            last = list(self._group.news())
        for news in last:
            if isinstance(news, CameraEvent) and self._on_event:
                self._on_event(news)

    def __next__(self) -> VideoFrame:
        while True:
            with self._lock:
                news = next(self._group.news(), None)
                if news is None and not self._group.cameras:
                    raise StopIteration
            match news:
                case VideoFrame():
                    return news
                case None:
                    updates = self._streams.poll(TICK_S)
                    with self._lock:
                        self._group.take(updates)
                case CameraEvent() if self._on_event:
                    self._on_event(news)
                case Problem(name, error) | Finished(name, error) if error and self._on_problem:
                    self._on_problem(name, error)
                case Finished(name, error) if error:
                    raise type(error)(f"{name}: {error}") from error

    def _plan(self, camera: Camera) -> CameraPlan:
        return self._defaults.plan(camera, self._describe(self._defaults.model_of(camera)))

    def _add(self, name: str, plan: CameraPlan) -> None:
        with self._lock:
            if not self._close_streams.alive:
                raise BoxwrightError("this run of videos is closed")
            if name in self._group.cameras:
                raise InvalidInputError(f"a source is already named {name!r}")
            saved = self._group.saved.pop(name, None) or SavedCamera(CameraRecord(name))
            self._group.add(plan, saved)
            # Replaced whole, since another thread may be walking it.
            self.statistics = self.statistics | {name: saved.record.statistics}
