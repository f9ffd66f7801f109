"""Writes frames to a video file that browsers play, each at its own time."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from av.video.stream import VideoStream
from numpy.typing import NDArray

from boxwright_client import BoxwrightError
from boxwright_tools.console import naming_failures
from boxwright_tools.outputs import Appender, is_stream


class _Encoder(NamedTuple):
    codec: str
    options: dict[str, str]
    colours: tuple[Colorspace, ColorRange] = (Colorspace.ITU709, ColorRange.MPEG)
    has_fixed_rate: bool = False


# Half of the work of "superfast" at 23, for a tenth more bytes. Without the filter, blocks would show.
_H264 = _Encoder("libx264", {"preset": "ultrafast", "crf": "26", "x264-params": "deblock=0,0"})
_OTHERS_BY_SUFFIX = {
    ".webm": _Encoder(
        "libvpx-vp9",
        {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "lag-in-frames": "0", "crf": "32", "b": "0"},
    ),
    ".avi": _Encoder("mjpeg", {"qmin": "4", "qmax": "4"}, (Colorspace.ITU601, ColorRange.JPEG), True),
}
_TICK = Fraction(1, 90_000)
_MILLISECOND = 90  # ticks; Matroska can tell no closer times apart
_KEY_FRAME_S = 2
_BT709 = 1
_RED_AND_BLUE_IN_LUMA = {Colorspace.ITU709: (0.2126, 0.0722), Colorspace.ITU601: (0.299, 0.114)}
# Converting a frame of 1080p to YUV takes 3 ms, which is twice as long as handing it to the encoder.
_CONVERTING_THREADS, _FRAMES_UNDER_WAY = 4, 6


class _Fragments:
    """Takes a fragmented MP4's bytes. FFmpeg would not report a failure to write the last of them."""

    def __init__(self, appender: Appender) -> None:
        self.appender = appender
        self.failure: BoxwrightError | None = None

    def write(self, content: bytes) -> int:
        try:
            if self.failure is None:
                self.appender.write(content)
        except BoxwrightError as error:
            self.failure = error
        return len(content)


class VideoFile:
    """Its size is the first frame's. A live source's MP4 is in fragments, so it plays even after a crash.

    Messages call it `name`.
    """

    def __init__(self, path: Path, frame_rate: float, is_live: bool, name: Path | None = None) -> None:
        self.has_failed = False
        self.left_out = 0  # frames that came faster than a fixed rate
        self._name = name or path
        self._encoder = _OTHERS_BY_SUFFIX.get(path.suffix.lower(), _H264)
        self._rate = Fraction(frame_rate).limit_denominator(1001)
        self._tick = 1 / self._rate if self._encoder.has_fixed_rate else _TICK
        self._stream: VideoStream | None = None
        self._size: tuple[int, int] | None = None  # height, width
        self._yuv_matrix = _yuv_matrix(*self._encoder.colours)
        cv2.setNumThreads(1)  # its pool spins between frames, on cores that the encoder needs
        self._converters = ThreadPoolExecutor(_CONVERTING_THREADS)
        self._thread = ThreadPoolExecutor(1)
        self._encodings: deque[Future[None]] = deque()
        self._start, self._latest = 0.0, -_MILLISECOND
        self._fragments: _Fragments | None = None
        muxer = {".mp4": "mp4", ".mov": "mov"}.get(path.suffix.lower())
        with self._explained():
            # A pipe cannot be gone back over, to put the index in its place.
            if muxer and (is_live or is_stream(path)):
                self._fragments = _Fragments(Appender(path, name))
                options = {"movflags": "frag_keyframe+delay_moov+default_base_moof"}
                self._container = av.open(self._fragments, "w", muxer, container_options=options)
            else:
                options = {"movflags": "faststart"} if muxer else {}
                # Absolute, or FFmpeg would take the start of a name such as 12:30.mp4 for a protocol.
                self._container = av.open(str(path.absolute()), "w", container_options=options)

    def write(self, pixels: NDArray[np.uint8], time: float) -> None:
        """`pixels` are RGB. They are encoded while the next are drawn, so an error comes some frames late."""
        self._wait(_FRAMES_UNDER_WAY - 1)
        height, width = pixels.shape[:2]
        # Half-size colour planes need even sides.
        self._size = self._size or (height + height % 2, width + width % 2)
        frame = self._converters.submit(self._to_yuv, pixels, self._size)
        self._encodings.append(self._thread.submit(self._encode, frame, time))

    def close(self) -> None:
        self._thread.shutdown()
        self._converters.shutdown()
        with (
            self._fragments.appender if self._fragments else nullcontext(),
            self._explained(),
            self._container,
        ):
            self._wait(0)
            if self._stream is not None:
                self._mux(self._stream.encode(None))

    def _wait(self, most_left: int) -> None:
        while self._encodings and (len(self._encodings) > most_left or self._encodings[0].done()):
            self._encodings.popleft().result()

    def _to_yuv(self, pixels: NDArray[np.uint8], size: tuple[int, int]) -> av.VideoFrame:
        """FFmpeg takes twice as long over this, and OpenCV's own conversion knows only BT.601."""
        height, width = size
        full = cv2.transform(_fitted(pixels, height, width), self._yuv_matrix)
        half = cv2.resize(full, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
        planes = np.empty((height * 3 // 2, width), np.uint8)
        cv2.extractChannel(full, 0, planes[:height])
        for channel, plane in enumerate(planes[height:].reshape(2, height // 2, width // 2), 1):
            cv2.extractChannel(half, channel, plane)
        frame = av.VideoFrame.from_numpy_buffer(planes, "yuv420p")
        frame.colorspace, frame.color_range = self._encoder.colours
        return frame

    def _encode(self, converted: Future[av.VideoFrame], time: float) -> None:
        if self.has_failed or (self._fragments and self._fragments.failure):
            return
        with self._explained():
            frame = converted.result()
            if self._stream is None:
                self._stream, self._start = self._add_stream(frame.height, frame.width), time
            due = round((time - self._start) / self._tick)
            if self._encoder.has_fixed_rate and due < self._latest:
                self.left_out += 1  # it would otherwise play in slow motion
                return
            closest = 1 if self._encoder.has_fixed_rate else _MILLISECOND
            self._latest = max(due, self._latest + closest)
            frame.pts, frame.time_base = self._latest, self._tick
            self._mux(self._stream.encode(frame))

    def _add_stream(self, height: int, width: int) -> VideoStream:
        stream = self._container.add_stream(self._encoder.codec, self._rate, dict(self._encoder.options))
        assert isinstance(stream, VideoStream)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = height, width, "yuv420p"
        context.time_base = stream.time_base = self._tick
        context.gop_size, context.max_b_frames = max(1, round(_KEY_FRAME_S * self._rate)), 0
        context.thread_type, context.color_range = "AUTO", self._encoder.colours[1]
        if self._encoder.colours[0] == Colorspace.ITU709:
            context.colorspace = context.color_primaries = context.color_trc = _BT709
        return stream

    def _mux(self, packets: list["av.Packet[Any]"]) -> None:
        for packet in packets:
            # Only the last frame's counts: the others last until the next.
            packet.duration = max(1, round(1 / (self._rate * self._tick)))
            self._container.mux(packet)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        with naming_failures(self._name):
            try:
                yield
            except (av.FFmpegError, OSError) as error:
                self.has_failed = True
                self._stream = None  # flushing it into a muxer that has failed would crash
                raise OSError(error.errno, error.strerror) from error
        if self._fragments and self._fragments.failure:
            raise self._fragments.failure


def _yuv_matrix(colorspace: Colorspace, value_range: ColorRange) -> NDArray[np.float64]:
    """From RGB. The last column is added."""
    red, blue = _RED_AND_BLUE_IN_LUMA[colorspace]
    luma = np.array([red, 1 - red - blue, blue])
    rows = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    black, spans = (16, [[219], [224], [224]]) if value_range == ColorRange.MPEG else (0, [[255]] * 3)
    return np.column_stack([rows * spans / 255, (black, 128, 128)])


def _fitted(pixels: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """A camera may come back with another size."""
    down, across = height - pixels.shape[0], width - pixels.shape[1]
    if not (down or across):
        return pixels
    if down in (0, 1) and across in (0, 1):
        return cv2.copyMakeBorder(pixels, 0, down, 0, across, cv2.BORDER_REPLICATE)
    scale = min(height / pixels.shape[0], width / pixels.shape[1])
    size = max(1, round(pixels.shape[1] * scale)), max(1, round(pixels.shape[0] * scale))
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    fitted = np.zeros((height, width, 3), np.uint8)
    fitted[top : top + size[1], left : left + size[0]] = cv2.resize(
        pixels, size, interpolation=cv2.INTER_AREA
    )
    return fitted
