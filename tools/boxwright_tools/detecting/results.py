"""Every source through the server, in order."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray
from rich.progress import Progress

from boxwright_client import Client, Detections, InvalidInputError
from boxwright_client.contract import Parameters
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.video import Frame, Video


class Result(NamedTuple):
    source: Source
    found: Detections
    frame: Frame | None = None
    fps: float = 0.0


class Failure(NamedTuple):
    source: Source
    error: InvalidInputError


@dataclass
class Detecting:
    client: Client
    model: str
    parameters: Parameters
    masks: bool
    progress: Progress

    def results(self, sources: Sequence[Source]) -> Generator[Result | Failure, None, None]:
        for kind, alike in itertools.groupby(sources, key=lambda source: source.kind):
            if kind == "picture":
                yield from self._pictures(list(alike))
                continue
            for source in alike:
                try:
                    yield from self._video(source)
                except InvalidInputError as error:
                    yield Failure(source, error)

    @property
    def _options(self) -> dict[str, Any]:
        return {**self.parameters._asdict(), "masks": self.masks, "channel_order": "bgr"}

    def _pictures(self, sources: list[Source]) -> Iterator[Result | Failure]:
        paths = (source.path for source in sources)
        outcomes = self.client.detect_many(self.model, paths, return_errors=True, **self._options)
        task = self.progress.add_task("", total=len(sources))
        for source, outcome in zip(sources, outcomes, strict=True):
            yield Result(source, outcome) if isinstance(outcome, Detections) else Failure(source, outcome)
            self.progress.advance(task)
        self.progress.remove_task(task)

    def _video(self, source: Source) -> Iterator[Result]:
        with closing(Video(source)) as video:
            task = self.progress.add_task("", total=video.stated_frames or None)
            detected = self._newest(video) if source.kind == "live" else self._every(video)
            try:
                for frame, found in detected:
                    yield Result(source, found, frame, video.fps)
                    self.progress.advance(task)
            finally:
                detected.close()
                self.progress.remove_task(task)

    def _every(self, video: Video) -> Generator[tuple[Frame, Detections], None, None]:
        sent: deque[Frame] = deque()

        def pictures() -> Iterator[NDArray[Any]]:
            for frame in video.every_frame():
                sent.append(frame)
                yield frame.pixels

        for found in self.client.detect_many(self.model, pictures(), **self._options):
            yield sent.popleft(), found

    def _newest(self, video: Video) -> Generator[tuple[Frame, Detections], None, None]:
        """One at a time: a frame that waits in a queue is a frame that lags."""
        with closing(video.newest_frames()) as frames:
            for frame in frames:
                yield frame, self.client.detect(self.model, frame.pixels, **self._options)
