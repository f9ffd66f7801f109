"""Writes frames to a video file that browsers play, each at its own time."""

from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream

from boxwright_client import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.conversion import RgbConverter, is_plain_yuv
from boxwright_client.video.display import Display
from boxwright_tools.console import naming_failures
from boxwright_tools.detecting.video import yuv
from boxwright_tools.detecting.video.avi_timing import retime
from boxwright_tools.detecting.video.painters import Painters
from boxwright_tools.outputs import Appender, is_stream


class _Encoder(NamedTuple):
    codec: str
    options: dict[str, str]
    colours: yuv.YuvColours | None = None  # if it knows only these
    has_fixed_rate: bool = False


class _ColourTags(NamedTuple):
    """FFmpeg's numbers."""

    colorspace: int
    primaries: int
    transfer: int


# Half of the work of "superfast" at 23, for a tenth more bytes. Without the filter, blocks would show.
_H264 = _Encoder("libx264", {"preset": "ultrafast", "crf": "26", "x264-params": "deblock=0,0"})
_OTHERS_BY_SUFFIX = {
    ".webm": _Encoder(
        "libvpx-vp9",
        {"deadline": "realtime", "cpu-used": "8", "row-mt": "1", "lag-in-frames": "0", "crf": "32", "b": "0"},
    ),
    ".avi": _Encoder("mjpeg", {"qmin": "4", "qmax": "4"}, yuv.JPEG, True),
}
_TICK = Fraction(1, 90_000)
_MILLISECOND = 90  # ticks; Matroska can tell no closer times apart
_KEY_FRAME_S = 2
_MOST_DELAY_S = 0.1  # for which a file of a fixed rate is not written again
_BT709, _UNSPECIFIED = 1, 2
# By FFmpeg's number for each matrix. A frame that names none is shown as BT.601.
_COLOURS = {_BT709: yuv.BT709, _UNSPECIFIED: yuv.BT601, 5: yuv.BT601, 6: yuv.BT601}
_FRAMES_FOR_THE_ENCODER = 4  # besides those that are being painted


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
    """Its size and colours are the first frame's. Messages call it `name`. Up to `processes` paint it.

    A live source's MP4 is in fragments, so it plays even after a crash.
    """

    def __init__(
        self, path: Path, frame_rate: float, is_live: bool, name: Path | None = None, processes: int = 0
    ) -> None:
        self.has_failed = False
        self._path, self._name = path, name or path
        # At a fixed rate: each frame's time, and whether any had to be put off because they came faster.
        self._times, self._is_slowed = array("d"), False
        self._encoder = _OTHERS_BY_SUFFIX.get(path.suffix.lower(), _H264)
        self._rate = Fraction(frame_rate).limit_denominator(1001)
        self._tick = 1 / self._rate if self._encoder.has_fixed_rate else _TICK
        self._stream: VideoStream | None = None
        self._processes = processes
        self._painters: Painters | None = None
        self._tags = _ColourTags(*[_UNSPECIFIED if self._encoder.colours else _BT709] * 3)
        self._converter = RgbConverter()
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

    def write(self, frame: Pixels | av.VideoFrame, time: float, paint: yuv.Paint | None = None) -> None:
        """An array is RGB. `paint` must pickle. The work goes on behind the caller, so errors come late."""
        painters = self._painters = self._painters or Painters(self._choose_format(frame), self._processes)
        self._wait(painters.frames_at_once + _FRAMES_FOR_THE_ENCODER)
        painted = painters.submit(self._planes(frame, painters.target), paint)
        self._encodings.append(self._thread.submit(self._encode, painted, time))

    def close(self) -> None:
        self._thread.shutdown()
        if self._painters:
            self._painters.close()
        with (
            self._fragments.appender if self._fragments else nullcontext(),
            self._explained(),
            self._container,
        ):
            self._wait(0)
            if self._stream is not None:
                self._mux(self._stream.encode(None))
        if self._is_slowed and not (self.has_failed or is_stream(self._path)):
            with self._explained():
                retime(self._path, self._times)

    def _choose_format(self, first: Pixels | av.VideoFrame) -> yuv.YuvFormat:
        if isinstance(first, np.ndarray):
            height, width = first.shape[:2]
        elif (own := _format_of(first)) and not self._encoder.colours:
            self._tags = _ColourTags(first.colorspace, first.color_primaries, first.color_trc)
            return own
        else:
            height, width = first.height, first.width
        return yuv.YuvFormat(height + height % 2, width + width % 2, self._encoder.colours or yuv.BT709)

    def _planes(self, frame: Pixels | av.VideoFrame, target: yuv.YuvFormat) -> yuv.Planes:
        if isinstance(frame, np.ndarray):
            return [frame]
        if _format_of(frame) != target:
            return [self._converter.shown(frame, Display())]
        return [
            np.ndarray((plane.height, plane.width), np.uint8, memoryview(plane), strides=(plane.line_size, 1))
            for plane in frame.planes
        ]

    def _wait(self, most_left: int) -> None:
        while self._encodings and (len(self._encodings) > most_left or self._encodings[0].done()):
            self._encodings.popleft().result()

    def _encode(self, planes: Future[Pixels], time: float) -> None:
        if self.has_failed or (self._fragments and self._fragments.failure):
            return
        with self._explained():
            frame = av.VideoFrame.from_numpy_buffer(planes.result(), "yuv420p")
            if self._stream is None:
                self._stream, self._start = self._add_stream(frame.height, frame.width), time
            frame.color_range = self._stream.codec_context.color_range
            due = round((time - self._start) / self._tick)
            if self._encoder.has_fixed_rate:
                self._times.append(time - self._start)
                self._is_slowed |= (self._latest - due) * self._tick > _MOST_DELAY_S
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
        context.thread_type = "AUTO"
        context.color_range = ColorRange.JPEG if self._encoder.colours == yuv.JPEG else ColorRange.MPEG
        context.colorspace, context.color_primaries, context.color_trc = self._tags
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


def _format_of(frame: av.VideoFrame) -> yuv.YuvFormat | None:
    """None if it must go through RGB."""
    colours = _COLOURS.get(frame.colorspace)
    return yuv.YuvFormat(frame.height, frame.width, colours) if colours and is_plain_yuv(frame) else None
