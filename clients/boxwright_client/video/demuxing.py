"""One opening of a source: what it holds, and its packets."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import av
from av.format import Flags
from av.video.stream import VideoStream

from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.video.camera_access import SILENCE_S
from boxwright_client.video.containers import main_stream, open_container, reason_for
from boxwright_client.video.decoding import Packet
from boxwright_client.video.display import usable_aspect
from boxwright_client.video.packets import Bitstream
from boxwright_client.video.protocol import MICROSECONDS
from boxwright_client.video.recorded_times import RecordedTimes, Stamp, steady_interval
from boxwright_client.video.sources import Source
from boxwright_client.video.timeline import Timeline

_USUAL_FRAME_RATE = 30.0
# A source that does not know its rate gives 0, or its clock's: 90,000, or in a bitstream 1,000 or 600.
_HIGHEST_RATE, _HIGHEST_BITSTREAM_RATE = 1000, 300
_RATE_TOLERANCE = 0.02
# FFmpeg makes up 25 frames a second for these, whatever the camera sends.
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
# These hold no times of display. FFmpeg guesses a `pts`, and wrongly where frames are reordered.
_UNORDERED_FORMATS = ("asf", "avi", "h264", "hevc", "m4v", "mpegvideo")
_UNFRAMED_FORMATS, _PARSED_CODECS = ("rtsp", "mpegts", "h264", "hevc"), ("h264", "hevc", "mpeg4")
# How far a recording is read ahead. Codecs that never reorder need less, and may have huge packets.
_PACKETS_AHEAD, _PACKETS_AHEAD_IN_ORDER = 64, 12
# FFmpeg too takes a longer step for an error in formats such as MPEG-TS. Others may hold a still screen.
_LONGEST_BROADCAST_PAUSE, _LONGEST_PAUSE = 10 * MICROSECONDS, 600 * MICROSECONDS
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_RIFF_UNKNOWN_SIZE = 0xFFFFFFFF
_SILENCE_CHECKS = 8
_STOPPED = "it has stopped sending frames"

_Error = TypeVar("_Error", bound=BoxwrightError)


def detached(error: _Error) -> _Error:
    """Makes an error safe to keep. Its tracebacks would keep the video of the connection that it ended."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


class Demuxer:
    """It raises `InvalidInputError`, and never FFmpeg's errors, which quote the address and its password."""

    def __init__(self, source: Source, timeline: Timeline) -> None:
        self._source, self._timeline = source, timeline
        # PyAV takes Python's lock to time each read of a socket, which over RTSP is forty times a frame. That
        # costs far more than the reading, so `relay` keeps the time instead.
        self._is_rtsp = source.kind == "url" and source.address.startswith(("rtsp:", "rtsps:"))
        self._relaying: Future[None] | None = None
        self._packets_read, self._is_given_up = 0, False
        self._container = container = open_container(source, times_reads=not self._is_rtsp)
        try:
            self._stream = stream = main_stream(container)
        except InvalidInputError:
            container.close()
            raise
        self.context = stream.codec_context
        shown, coded = float(stream.sample_aspect_ratio or 0), float(self.context.sample_aspect_ratio or 0)
        # Only where the container overrules the bitstream, whose own ratio may change along the way.
        self.pixel_aspect = usable_aspect(shown) if usable_aspect(shown) != usable_aspect(coded) else None
        self.bitstream = Bitstream(stream, self.pixel_aspect)
        # Over HTTP, what has a length is a recording.
        is_recording = source.address.startswith("http") and bool(container.duration)
        self.is_live = source.kind != "file" and not is_recording
        # FFmpeg finds where such a frame ends by the start of the next.
        self.is_a_frame_behind = container.format.name in _UNFRAMED_FORMATS and (
            self.bitstream.parameters.codec in _PARSED_CODECS
        )
        self._tick = float(stream.time_base or 0) * MICROSECONDS
        self._problem: str | None = None
        self._ahead = _PACKETS_AHEAD if self.context.codec.reorder else _PACKETS_AHEAD_IN_ORDER
        unread = self._read()
        opening = [] if self.is_live else list(islice(unread, self._ahead))
        self._packets = chain(iter(opening), unread)
        self._uses_dts = container.format.name in _UNORDERED_FORMATS or (
            self.context.has_b_frames and any(packet.pts is None for packet in opening)
        )
        self.has_display_times = not (
            self.context.has_b_frames and (self._uses_dts or self._is_timed_in_decoding_order(opening))
        )
        self.frame_rate = self._stated_rate()
        # A header's rate may be a guess or a clock's, so evenly spaced frames overrule it.
        steady = steady_interval(stamp.time for stamp in self._stamps(opening))
        if steady and abs(steady / self.interval - 1) > _RATE_TOLERANCE:
            self.frame_rate = round(MICROSECONDS / steady, 3)
        # AVI counts the ticks of its clock as frames.
        counted = 0 if container.format.name == "avi" else stream.frames
        self.stated_frames = counted or round((container.duration or 0) / av.time_base * self.frame_rate)
        timeline.reconnect()

    @property
    def interval(self) -> int:
        """The usual time between frames, in microseconds."""
        return round(MICROSECONDS / self.frame_rate)

    def packets(self) -> Iterator[Packet]:
        """From the first key frame, with `pts` on the timeline. A cut file raises at its end."""
        for packet, time in self._live_times() if self.is_live else self._recorded_times():
            packet.pts, packet.dts = time, None
            yield packet
        if self._source.kind == "file" and (
            missing := _missing_bytes(self._stream, Path(self._source.address))
        ):
            raise InvalidInputError(f"it is cut short: its last {missing:,} bytes are missing")
        problem = self._problem
        if self.is_live:
            raise InvalidInputError(_STOPPED + (f" ({problem})" if problem else ""))
        if problem:
            raise InvalidInputError(f"it cannot be read to its end ({problem})")

    def relay(self, take: Callable[[Iterator[Packet]], None]) -> None:
        """Runs `take` on a camera's `packets`. If the camera goes silent, this raises, and they end."""
        if not self._is_rtsp:
            take(self.packets())
            return
        relaying: Future[None] = Future()
        self._relaying = relaying

        def run() -> None:
            try:
                take(self.packets())
                relaying.set_result(None)
            except InvalidInputError as error:
                relaying.set_exception(detached(error))
            except Exception as error:
                relaying.set_exception(error)

        threading.Thread(target=run, name="boxwright-camera", daemon=True).start()
        read = silent_checks = 0
        while not wait([relaying], SILENCE_S / _SILENCE_CHECKS).done:
            read, silent_checks = self._packets_read, silent_checks + 1 if read == self._packets_read else 0
            if silent_checks == _SILENCE_CHECKS:
                self._is_given_up = True
                raise InvalidInputError(f"{_STOPPED} (no answer in time)")
        relaying.result()

    def close(self) -> None:
        """FFmpeg cannot be interrupted, so a camera that is being read is closed when that read ends."""
        if self._relaying:
            self._relaying.add_done_callback(lambda _: self._close())
        else:
            self._close()

    def _close(self) -> None:
        self._relaying = None
        self._packets = chain()  # what was read ahead goes now, and not with the next garbage collection
        self._container.close()

    def _read(self) -> Iterator[Packet]:
        try:
            has_begun = False
            for packet in self._container.demux(self._stream):
                if self._is_given_up:
                    return
                self._packets_read += 1
                if packet.size and (has_begun := has_begun or packet.is_keyframe):
                    yield packet
        except av.FFmpegError as error:
            self._problem = reason_for(error)

    def _has_flag(self, flag: Any) -> bool:
        return bool(self._container.format.flags & flag.value)

    def _stated_rate(self) -> float:
        stream = self._stream
        # A raw stream's average is FFmpeg's default of 25. Its guess heeds the bitstream.
        if self._has_flag(Flags.no_timestamps):
            rate, highest = float(stream.guessed_rate or 0), _HIGHEST_BITSTREAM_RATE
        else:
            rate, highest = float(stream.average_rate or stream.guessed_rate or 0), _HIGHEST_RATE
        return rate if 0 < rate <= highest else _USUAL_FRAME_RATE

    def _is_timed_in_decoding_order(self, opening: Sequence[Packet]) -> bool:
        """As a raw stream with B-frames is, once it has been copied into a container."""
        times = [packet.pts or 0 for packet in opening]
        if not opening or times != sorted(times):
            return False
        try:
            packets = [*opening[:_PACKETS_AHEAD_IN_ORDER], None]
            times = [frame.pts or 0 for packet in packets for frame in self.context.decode(packet)]
        except av.FFmpegError:
            return False
        finally:
            self.context.flush_buffers()
        return times != sorted(times)

    def _live_times(self) -> Iterator[tuple[Packet, int]]:
        is_untimed, interval = self._container.format.name in _UNTIMED_FORMATS, self.interval
        for packet in chain(self._live_opening(), self._packets):
            own = (None, None) if is_untimed else (packet.dts if self._uses_dts else packet.pts, packet.dts)
            shown_at, decoded_at = (None if ticks is None else round(ticks * self._tick) for ticks in own)
            yield packet, self._timeline.place(shown_at, decoded_at, interval, is_live=True)

    def _live_opening(self) -> Iterator[Packet]:
        """RTSP gives its first packet no time. B-frames would be taken to come before it, or at its time."""
        if not (self._is_rtsp and self.context.has_b_frames):
            return
        opening = deque(islice(self._packets, self.context.reorder_depth + 2))
        times = [packet.pts for packet in opening if packet.pts is not None]
        if times and opening[0].pts is None:
            opening[0].pts = min(times) - round(self.interval / self._tick)
        while opening:
            yield opening.popleft()

    def _recorded_times(self) -> Iterator[tuple[Packet, int]]:
        times = RecordedTimes(
            self._stamps(self._packets),
            self._ahead,
            self.interval,
            _LONGEST_BROADCAST_PAUSE if self._has_flag(Flags.ts_discont) else _LONGEST_PAUSE,
            self.has_display_times and self.context.has_b_frames,
        )
        return times.starting_at(self._timeline.place(0, None, self.interval, is_live=False))

    def _stamps(self, packets: Iterable[Packet]) -> Iterator[Stamp]:
        """A packet with no time follows the last. In a raw stream, none has one."""
        due, usual, tick, uses_dts = 0.0, MICROSECONDS / self.frame_rate, self._tick, self._uses_dts
        for packet in packets:
            ticks = packet.dts if uses_dts else packet.pts
            time = due if ticks is None else ticks * tick
            lasts = (packet.duration or 0) * tick
            due = time + (lasts if lasts * _HIGHEST_BITSTREAM_RATE >= MICROSECONDS else usual)
            yield Stamp(round(time), packet.is_keyframe, packet)


def _missing_bytes(stream: VideoStream, path: Path) -> int:
    """FFmpeg reads a cut file as if it ended there. MPEG-TS, and what was written to a pipe, do not say."""
    if not path.is_file():
        return 0
    formats = stream.container.format.name.split(",")
    with path.open("rb") as file:
        if "mp4" in formats:
            stated = max((entry.pos + entry.size for entry in stream.index_entries), default=0)
        elif "matroska" in formats:
            stated = _matroska_size(file)
        else:
            stated = _riff_size(file) if "avi" in formats else 0
    return max(0, stated - path.stat().st_size)


def _matroska_size(file: BinaryIO) -> int:
    file.seek(4)
    file.seek(_element_size(file), 1)
    return _element_size(file) + file.tell() if file.read(4) == _MATROSKA_SEGMENT else 0


def _element_size(file: BinaryIO) -> int:
    """Its leading zeros give its length. All ones means unknown."""
    first = file.read(1)
    length = 9 - int.from_bytes(first, "big").bit_length()
    ones = (1 << 7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & ones
    return 0 if size == ones else size


def _riff_size(file: BinaryIO) -> int:
    """A file past a gigabyte is several RIFF chunks."""
    end = 0
    while (header := file.read(8)).startswith(b"RIFF"):
        if (size := int.from_bytes(header[4:], "little")) == _RIFF_UNKNOWN_SIZE:
            return 0
        end += 8 + size
        file.seek(end)
    return end
