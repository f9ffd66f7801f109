"""One NVDEC decoder, through PyNvVideoCodec."""

import ctypes
import re
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import chain, islice, takewhile
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from boxwright.cuda.decoding import nvdec_damage
from boxwright.cuda.decoding.video_pool import PooledFrame, VideoPool
from boxwright.pictures import DeviceFrame
from boxwright.video_codec import say_why_in_software
from boxwright_client.errors import BoxwrightError
from boxwright_client.video.decoding import RawPacket, UndecodableError

# PyNvVideoCodec cuts a timestamp to 32 bits, and NVDEC sorts them. So each decoder counts its own ticks.
_MICROSECONDS_A_TICK = 100
_TICKS_BETWEEN_VIDEOS = 1 << 20
_TICKS_BEFORE_REOPENING = 1 << 30
_MOST_HELD = 64
# NVDEC's parser ends a picture once it has read a unit of the next, and a unit once the next one starts.
_TWO_DELIMITERS = {"h264": 2 * b"\0\0\x01\x09\xf0", "hevc": 2 * b"\0\0\x01\x46\x01\x50"}
# The first slice of a picture that is neither a key frame nor leads one.
_ORDINARY_PICTURE = {
    "h264": re.compile(rb"\0\0\x01[\x01\x21\x41\x61][\x80-\xff]"),
    "hevc": re.compile(rb"\0\0\x01[\0\x02\x04\x06\x08\x0a][\x01-\x07][\x80-\xff]"),
}
_HEADER_BYTES = 4096
# A decoder keeps a buffer for each frame of its largest call. This is four at 1080p.
_MOST_FRAMES_A_CALL, _MOST_BYTES_A_CALL = 4, 13_000_000


class Format(NamedTuple):
    height: int
    width: int
    sample_bytes: int
    matrix: int
    full_range: bool
    transfer: int
    primaries: int


class Kind(NamedTuple):
    """Videos of one kind can use the same decoder, one after the other."""

    codec: str
    sequence_parameters: bytes
    shown: Format
    # In the library's words. NATIVE holds a few frames back, and is the quickest for B-frames. LOW is for
    # video without them. ZERO gives each as it is decoded, so B-frames are out of order.
    latency: Literal["NATIVE", "LOW", "ZERO"]


class Frame(NamedTuple):
    pts: int | None
    pixels: DeviceFrame | None

    @property
    def is_corrupt(self) -> bool:
        return self.pixels is None


_pool_of = cache(VideoPool)


def import_library() -> Any:
    try:
        import PyNvVideoCodec
    except Exception as error:  # it raises RuntimeError without the driver's video libraries
        cause = str(error).strip().partition("\n")[0]
        raise BoxwrightError(
            f"PyNvVideoCodec does not load ({cause}); "
            "a container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,video"
        ) from None
    return PyNvVideoCodec


@cache
def load_library() -> Any:
    """None where it cannot be used."""
    try:
        return import_library()
    except BoxwrightError as error:
        say_why_in_software(str(error))
        return None


def open_decoder(kind: Kind, gpu_index: int, first_timestamp: int) -> "Nvdec":
    """A spare decoder of this kind, or a new one."""
    pool = _pool_of(gpu_index)
    try:
        decoder: Nvdec = pool.take_decoder(kind) or Nvdec(kind, gpu_index)
    except Exception:  # all processes share the GPU's channels, and spares of other kinds may hold the last
        if not pool.close_spare_decoders():
            raise
        decoder = Nvdec(kind, gpu_index)
    decoder.start_at(first_timestamp)
    return decoder


class Nvdec:
    """Each call into the library releases the GIL, which costs a busy runner more than the frame does.

    So several packets share a call. A call has only one timestamp, so they do that only while every packet
    is seen to give its own frame at once.
    """

    def __init__(self, kind: Kind, gpu_index: int) -> None:
        codec, _, self._format, latency = kind
        self.kind: Hashable = kind
        self.pixel_count = self._format.height * self._format.width
        self._library = library = load_library()
        self._ending = b"" if latency == "NATIVE" else _TWO_DELIMITERS[codec]
        self._is_in_decoding_order = latency == "ZERO"
        self._ordinary_picture = _ORDINARY_PICTURE[codec]
        self._frame_bytes = DeviceFrame(0, *self._format).nbytes
        self._most_a_call = min(_MOST_FRAMES_A_CALL, _MOST_BYTES_A_CALL // self._frame_bytes)
        self._origin = self._latest_tick = 0
        self._has_failed = self._has_been_late = self._is_prompt = self._was_damaged = False
        self._timestamps: dict[int, int] = {}  # by tick
        self._decoded_ahead: deque[Frame] = deque()
        self._pool = _pool_of(gpu_index)
        self._stream = self._pool.lend_stream(self)
        self._stream.activate()
        nvdec_damage.listen()
        self._decoder = library.CreateDecoder(
            gpuid=gpu_index,
            codec=getattr(library.cudaVideoCodec, codec.upper()),
            cudacontext=self._stream.context,
            cudastream=self._stream.handle,
            usedevicememory=True,
            latency=getattr(library.DisplayDecodeLatencyType, latency),
        )

    def start_at(self, timestamp: int) -> None:
        """Starts a new video, whose ticks carry on from those of the last."""
        self._stream.activate()
        self._origin = timestamp - (self._latest_tick + _TICKS_BETWEEN_VIDEOS) * _MICROSECONDS_A_TICK

    @property
    def holds_frames(self) -> bool:
        return bool(self._timestamps or self._decoded_ahead)

    def is_worn(self, packet: RawPacket) -> bool:
        return not 0 <= self._tick(packet) < _TICKS_BEFORE_REOPENING

    def decode(self, packet: RawPacket, following: Iterable[RawPacket] = ()) -> list[Frame]:
        """It may decode some of those `following` too, so they must be the next that it is given."""
        if not self._decoded_ahead:
            self._stream.activate()  # any thread may have had the last turn
        if self._is_prompt and not self._decoded_ahead:
            ordinary = takewhile(self._is_ordinary, chain([packet], following))
            if len(packets := list(islice(ordinary, self._most_a_call))) > 1:
                self._decoded_ahead += self._decode_together(packets)
        return [self._decoded_ahead.popleft()] if self._decoded_ahead else self._decode_alone(packet)

    def flush(self) -> list[Frame]:
        """The frames that it was holding."""
        self._stream.activate()
        self._decoded_ahead.clear()
        self._is_prompt = False
        return self._with_timestamps(self._call(b"", 0))

    def retire(self) -> list[Frame]:
        """Flushes the decoder and, if it never failed, keeps it for another video."""
        try:
            held = self.flush()
        except UndecodableError:
            return []
        if not (self._has_failed or self._timestamps) and self._latest_tick < _TICKS_BEFORE_REOPENING // 2:
            self._pool.keep_decoder(self)
        return held

    def _is_ordinary(self, packet: RawPacket) -> bool:
        return not packet.is_keyframe and bool(self._ordinary_picture.search(packet.data, 0, _HEADER_BYTES))

    def _decode_alone(self, packet: RawPacket) -> list[Frame]:
        tick = self._new_tick(packet)
        if self._is_in_decoding_order:  # such frames come with no timestamp
            decoded = self._call(packet.data + self._ending, tick)
            if len(decoded) > 1:
                raise UndecodableError("a packet gave several frames")
            self._is_prompt = bool(decoded)
            return [Frame(packet.pts, pixels) for pixels in self._copied(decoded)]
        self._timestamps[tick] = packet.pts
        if len(self._timestamps) > _MOST_HELD:
            del self._timestamps[next(iter(self._timestamps))]
        self._is_prompt = False
        frames = self._with_timestamps(self._call(packet.data + self._ending, tick))
        self._has_been_late |= any(frame.pts != packet.pts for frame in frames)
        # A key frame may come at once where others do not.
        self._is_prompt = len(frames) == 1 and not (self._has_been_late or packet.is_keyframe)
        return frames

    def _decode_together(self, packets: Sequence[RawPacket]) -> list[Frame]:
        """If a frame is missing, nothing says whose, so all count as damaged."""
        first_tick = self._new_tick(packets[0])
        self._new_tick(max(packets, key=attrgetter("pts")))
        try:
            decoded = self._call(b"".join([*[each.data for each in packets], self._ending]), first_tick)
        except UndecodableError:
            decoded = []
        self._is_prompt = len(decoded) == len(packets)
        if not self._is_prompt:
            self._has_failed = True
            return [Frame(each.pts, None) for each in packets]
        return list(map(Frame, [each.pts for each in packets], self._copied(decoded)))

    def _call(self, bitstream: bytes, tick: int) -> Sequence[Any]:
        data = self._library.PacketData()
        address = ctypes.c_size_t.from_buffer(ctypes.c_char_p(bitstream)).value if bitstream else 0
        data.bsl_data, data.bsl, data.pts = address, len(bitstream), tick
        try:
            decoded: Sequence[Any] = self._decoder.Decode(data)
        except Exception as error:
            self._has_failed = True
            raise UndecodableError(str(error)) from None
        finally:
            self._was_damaged = nvdec_damage.take_report()
        if any(each.framesize() != self._frame_bytes for each in decoded):
            raise UndecodableError(f"a frame does not have {self._frame_bytes:,} bytes")
        return decoded

    def _tick(self, packet: RawPacket) -> int:
        return (packet.pts - self._origin) // _MICROSECONDS_A_TICK

    def _new_tick(self, packet: RawPacket) -> int:
        tick = self._tick(packet) % (2 * _TICKS_BEFORE_REOPENING - _MOST_HELD)
        while tick in self._timestamps:
            tick += 1
        self._latest_tick = max(tick, self._latest_tick)
        return tick

    def _with_timestamps(self, decoded: Sequence[Any]) -> list[Frame]:
        timestamps = [self._timestamps.pop(each.getPTS(), None) for each in decoded]
        return list(map(Frame, timestamps, self._copied(decoded)))

    def _copied(self, decoded: Sequence[Any]) -> Sequence[PooledFrame | None]:
        """Copies of the last call's frames, which the next overwrites. None for all, if any is damaged."""
        if self._was_damaged:
            return [None] * len(decoded)
        frames = [PooledFrame(0, *self._format) for _ in decoded]
        if frames:
            self._pool.fill(frames, [each.GetPtrToPlane(0) for each in decoded], self._stream)
        return frames
