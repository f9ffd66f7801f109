"""Decodes a video stream with NVDEC, through PyNvVideoCodec. What NVDEC cannot take goes to software."""

import ctypes
import re
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import av
from av.video.reformatter import ColorRange

from boxwright.cuda.decoding.video_pool import PooledFrame, VideoPool
from boxwright.manifest import Limits
from boxwright.pictures import DeviceFrame, Picture
from boxwright.video_codec import SoftwareCodec, VideoCodec, say_why_in_software
from boxwright_client.errors import BoxwrightError
from boxwright_client.video.decoding import RawPacket, UndecodableError
from boxwright_client.video.protocol import VideoParameters

# VP9 and AV1 may change size at any frame, which NVDEC would hide by scaling. These say so in such a unit.
_SEQUENCE_PARAMETERS = {
    "h264": re.compile(rb"\0\0\x01([\x27\x47\x67].*?)\0\0[\0\x01]", re.DOTALL),
    "hevc": re.compile(rb"\0\0\x01(\x42.*?)\0\0[\0\x01]", re.DOTALL),
}
_FIRST_SLICE = {
    "h264": re.compile(rb"\0\0\x01[\x21\x41\x61\x25\x45\x65]"),
    "hevc": re.compile(rb"\0\0\x01[\x20-\x2b]"),
}
_SAMPLE_BYTES = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}
# PyNvVideoCodec cuts a timestamp to 32 bits, and NVDEC sorts them. So each decoder counts its own ticks.
_MICROSECONDS_A_TICK = 100
_TICKS_BETWEEN_VIDEOS = 1 << 20
_TICKS_BEFORE_REOPENING = 1 << 30
_MOST_HELD = 64


class _Format(NamedTuple):
    height: int
    width: int
    sample_bytes: int
    matrix: int
    full_range: bool


class _Kind(NamedTuple):
    """Videos of one kind can use the same decoder, one after the other."""

    codec: str
    sequence_parameters: bytes
    shown: _Format
    at_once: bool


class _Frame(NamedTuple):
    pts: int | None
    pixels: DeviceFrame
    is_corrupt: bool = False  # PyNvVideoCodec only prints that NVDEC has concealed damage


_pool_of = cache(VideoPool)


def _address_of(data: bytes) -> int:
    return ctypes.c_size_t.from_buffer(ctypes.c_char_p(data)).value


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


class GpuCodec(VideoCodec):
    """Software decodes the first key frame of each format too. That checks its size and finds its colours."""

    def __init__(self, parameters: VideoParameters, limits: Limits, gpu_index: int) -> None:
        self._parameters, self._limits, self._gpu_index = parameters, limits, gpu_index
        self._software = SoftwareCodec(parameters, limits)
        self._hardware: _Nvdec | None = None
        self._sequence_parameters = b""
        if parameters.codec not in _SEQUENCE_PARAMETERS:
            self._fall_back(f"NVDEC is used only for H.264 and HEVC, and a stream is {parameters.codec}")
        elif load_library() is None:
            self._fall_back(None)

    def decode(self, packet: RawPacket | None, /) -> Sequence[Any]:
        if self.has_fallen_back:
            return self._software.decode(packet)
        if packet is not None and packet.is_keyframe and self._needs_new_decoder(packet):
            return self._start_again(packet)
        if self._hardware is None:
            raise UndecodableError
        return self._hardware.decode(packet)

    def picture(self, frame: Any, rotation: int) -> Picture:
        if not isinstance(frame, _Frame):
            return self._software.picture(frame, rotation)
        frame.pixels.rotation = rotation
        return Picture(frame.pixels, 0)

    def close(self) -> None:
        self._retire()

    def _retire(self) -> list[_Frame]:
        """The frames that its decoder was holding."""
        hardware, self._hardware = self._hardware, None
        return hardware.retire() if hardware else []

    def _needs_new_decoder(self, packet: RawPacket) -> bool:
        codec, data = self._parameters.codec, packet.data
        first_slice = _FIRST_SLICE[codec].search(data)
        if not (units := _SEQUENCE_PARAMETERS[codec].findall(data[: first_slice and first_slice.end()])):
            return False
        earlier, self._sequence_parameters = self._sequence_parameters, units[-1]
        return self._hardware is None or earlier != units[-1] or self._hardware.is_worn(packet)

    def _start_again(self, packet: RawPacket) -> Sequence[Any]:
        probe = SoftwareCodec(self._parameters, self._limits)
        try:
            (sample, *_) = [*probe.decode(packet), *probe.decode(None)]
        except (av.FFmpegError, ValueError):
            self._sequence_parameters = b""
            raise UndecodableError from None
        held = self._retire()
        if sample.format.name not in _SAMPLE_BYTES or sample.interlaced_frame:
            self._fall_back("NVDEC is used only for progressive 4:2:0 of 8 or 10 bits")
        else:
            full_range = sample.color_range == ColorRange.JPEG
            shown = _Format(
                sample.height, sample.width, _SAMPLE_BYTES[sample.format.name], sample.colorspace, full_range
            )
            at_once = self._parameters.low_latency and not probe.context.has_b_frames
            kind = _Kind(self._parameters.codec, self._sequence_parameters, shown, at_once)
            try:
                self._hardware = _pool_of(self._gpu_index).take_decoder(kind) or _Nvdec(kind, self._gpu_index)
                self._hardware.start_at(packet.pts)
                return [*held, *self._hardware.decode(packet)]
            except Exception as error:
                self._hardware = None
                cause = " ".join(str(error).split())
                self._fall_back(f"NVDEC cannot open a {sample.width}x{sample.height} stream ({cause})")
        return [*held, *self._software.decode(packet)]

    def _fall_back(self, reason: str | None) -> None:
        self.has_fallen_back = True
        if reason:
            say_why_in_software(reason)


class _Nvdec:
    def __init__(self, kind: _Kind, gpu_index: int) -> None:
        codec, _, self._format, at_once = kind
        self.kind: Hashable = kind
        self.pixel_count = self._format.height * self._format.width
        self._library = library = load_library()
        self._origin = self._latest_tick = 0
        self._has_failed = False
        self._timestamps: dict[int, int] = {}  # by tick
        self._pool = _pool_of(gpu_index)
        self._stream = self._pool.lend_stream(self)
        self._stream.activate()
        latencies = library.DisplayDecodeLatencyType
        self._flag = library.VideoPacketFlag.ENDOFPICTURE if at_once else None
        self._decoder = library.CreateDecoder(
            gpuid=gpu_index,
            codec=getattr(library.cudaVideoCodec, codec.upper()),
            cudacontext=self._stream.context,
            cudastream=self._stream.handle,
            usedevicememory=True,
            latency=latencies.LOW if at_once else latencies.NATIVE,
        )

    def start_at(self, timestamp: int) -> None:
        """On the thread that is to decode. Its ticks go on from those of the last video."""
        self._stream.activate()
        self._origin = timestamp - (self._latest_tick + _TICKS_BETWEEN_VIDEOS) * _MICROSECONDS_A_TICK

    def is_worn(self, packet: RawPacket) -> bool:
        return not 0 <= self._tick(packet) < _TICKS_BEFORE_REOPENING

    def decode(self, packet: RawPacket | None) -> list[_Frame]:
        data = self._library.PacketData()
        data.bsl_data = data.bsl = 0
        if packet is not None:
            tick = self._tick(packet) % (2 * _TICKS_BEFORE_REOPENING - _MOST_HELD)
            while tick in self._timestamps:
                tick += 1
            self._timestamps[tick], self._latest_tick = packet.pts, max(tick, self._latest_tick)
            if len(self._timestamps) > _MOST_HELD:
                del self._timestamps[next(iter(self._timestamps))]
            data.bsl_data, data.bsl, data.pts = _address_of(packet.data), packet.size, tick
            if self._flag is not None:
                data.decode_flag = self._flag
        try:
            decoded = self._decoder.Decode(data)
        except Exception as error:
            self._has_failed = True
            raise UndecodableError(str(error)) from None
        return list(map(self._keep, decoded))

    def retire(self) -> list[_Frame]:
        """The frames that it was holding. If all has gone well, another video may then have it."""
        try:
            held = self.decode(None)
        except UndecodableError:
            return []
        if not (self._has_failed or self._timestamps) and self._latest_tick < _TICKS_BEFORE_REOPENING // 2:
            self._pool.keep_decoder(self)
        return held

    def _tick(self, packet: RawPacket) -> int:
        return (packet.pts - self._origin) // _MICROSECONDS_A_TICK

    def _keep(self, decoded: Any) -> _Frame:
        """The decoder writes its next frames over these."""
        pixels = PooledFrame(0, *self._format)
        if decoded.framesize() != pixels.nbytes:
            raise UndecodableError(f"a frame has {decoded.framesize():,} bytes, not {pixels.nbytes:,}")
        self._pool.fill(pixels, decoded.GetPtrToPlane(0), self._stream)
        return _Frame(self._timestamps.pop(decoded.getPTS(), None), pixels)
