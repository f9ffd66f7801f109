"""Frames from video files, cameras and streams, and frames into a video file. All are BGR."""

import itertools
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
from numpy.typing import NDArray

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_tools.detecting.inputs import Source

# Encoders that OpenCV's wheels have: they lack H.264.
CODEC_BY_SUFFIX = {".avi": "MJPG", ".mkv": "mp4v", ".mov": "mp4v", ".mp4": "mp4v"}

_STREAM_TIMEOUT_MS = 10_000
_USUAL_FPS = 30.0
# These state a frame count. For others it is a guess from the duration, and says nothing about damage.
_COUNTED_SUFFIXES = (".avi", ".m4v", ".mov", ".mp4")


class Frame(NamedTuple):
    number: int
    pixels: NDArray[Any]


class Video:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._capture = _open(source)
        if not self._capture.isOpened():
            is_file = source.kind == "video"
            raise InvalidInputError(
                "not a video, or a damaged one"
                if is_file
                else "cannot open it: check that it is on, and any password"
            )
        # Phones store portrait video on its side, and OpenCV 4.11 leaves it so by default.
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        fps = self._capture.get(cv2.CAP_PROP_FPS)
        # A source that does not know its rate gives 0, or its clock's 90,000.
        self.fps = fps if 0 < fps <= 1000 else _USUAL_FPS
        self.stated_frames = max(0, int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)))

    def close(self) -> None:
        self._capture.release()

    def every_frame(self) -> Generator[Frame, None, None]:
        count = 0
        for frame in self._frames():
            yield frame
            count += 1
        counted = self._source.path.suffix.lower() in _COUNTED_SUFFIXES
        # A clip trimmed without re-encoding hides some of the frames that it counts.
        if counted and count < 0.9 * self.stated_frames:
            raise InvalidInputError(f"only {count} of its {self.stated_frames} frames could be read")
        if not count:
            raise InvalidInputError("no frame could be read from it")

    def newest_frames(self) -> Generator[Frame, None, None]:
        """Always the latest frame: those that arrive while the caller is busy are dropped."""
        changed, stop = threading.Condition(), threading.Event()
        newest: list[Frame] = []

        def read() -> None:
            while not stop.is_set():
                frame = next(frames, None)
                with changed:
                    if frame is None:
                        stop.set()
                    else:
                        newest[:] = [frame]
                    changed.notify()

        frames = self._frames()
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: newest or stop.is_set())
                    if not newest:
                        raise InvalidInputError("it has stopped sending frames")
                    frame = newest.pop()
                yield frame
        finally:
            stop.set()
            reader.join()

    def _frames(self) -> Generator[Frame, None, None]:
        for number in itertools.count():
            found, pixels = self._capture.read()
            if not found:
                return
            yield Frame(number, pixels)


class VideoFile:
    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        codec = cv2.VideoWriter.fourcc(*CODEC_BY_SUFFIX[path.suffix.lower()])
        # The encoders need even sides, and OpenCV would cut off the last row or column.
        self._padding = (0, height % 2, 0, width % 2)
        size = (width + width % 2, height + height % 2)
        self._writer = cv2.VideoWriter(_opencv_name(path), cv2.CAP_FFMPEG, codec, fps, size)
        self._written = 0
        if not self._writer.isOpened():
            raise BoxwrightError(f"cannot write a {width}x{height} video to {path}")

    def write(self, frame: Frame) -> None:
        """A frame is repeated for those dropped before it, so that the video keeps time."""
        pixels = cv2.copyMakeBorder(frame.pixels, *self._padding, cv2.BORDER_REPLICATE)
        while self._written <= frame.number:
            self._writer.write(pixels)
            self._written += 1

    def close(self) -> None:
        self._writer.release()


def _opencv_name(path: Path) -> str:
    # FFmpeg would take the start of a relative name such as 12:30.mp4 for a protocol.
    name = str(path.absolute())
    try:
        name.encode()
    except UnicodeEncodeError as error:  # OpenCV would crash
        raise InvalidInputError("a video's path must be UTF-8: rename the file or its folder") from error
    return name


def _open(source: Source) -> cv2.VideoCapture:
    if isinstance(source.location, int):
        return cv2.VideoCapture(source.location)
    if source.kind == "video":
        return cv2.VideoCapture(_opencv_name(source.path), cv2.CAP_FFMPEG)
    timeouts = [
        cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
        _STREAM_TIMEOUT_MS,
        cv2.CAP_PROP_READ_TIMEOUT_MSEC,
        _STREAM_TIMEOUT_MS,
    ]
    return cv2.VideoCapture(source.location, cv2.CAP_FFMPEG, timeouts)
