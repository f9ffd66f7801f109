"""Gives a video stream to NVDEC, with a decoder for each format. What NVDEC cannot take goes to software."""

import heapq
import math
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

import av
from av.video.reformatter import ColorRange

from boxwright.cuda.decoding import nvdec
from boxwright.cuda.decoding.nvdec import Format, Frame, Kind, Nvdec
from boxwright.manifest import Limits
from boxwright.pictures import Picture
from boxwright.usage import Fallback
from boxwright.video_codec import SoftwareCodec, VideoCodec, say_why_in_software
from boxwright_client.video.decoding import RawPacket, UndecodableError
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import VideoParameters

# These codecs announce a change of size in such a unit. VP9 and AV1 do not, and NVDEC would hide theirs.
_SEQUENCE_PARAMETERS = {
    "h264": re.compile(rb"\0\0\x01([\x27\x47\x67].*?)\0\0[\0\x01]", re.DOTALL),
    "hevc": re.compile(rb"\0\0\x01(\x42.*?)\0\0[\0\x01]", re.DOTALL),
}
_PARAMETER_SETS = {
    "h264": re.compile(rb"\0\0\x01[\x27\x47\x67\x28\x48\x68].*?(?=\0\0[\0\x01])", re.DOTALL),
    "hevc": re.compile(rb"\0\0\x01[\x40\x42\x44].*?(?=\0\0[\0\x01])", re.DOTALL),
}
# A key frame that is only a point from which H.264's intra refresh builds a whole picture.
_RECOVERY_POINT = re.compile(rb"\0\0\x01[\x21\x41\x61]\Z")
_FIRST_SLICE = {
    "h264": re.compile(rb"\0\0\x01[\x21\x41\x61\x25\x45\x65]"),
    "hevc": re.compile(rb"\0\0\x01[\x20-\x2b]"),
}
_SAMPLE_BYTES = {"yuv420p": 1, "yuvj420p": 1, "yuv420p10le": 2}


class DisplayOrder:
    """Sorts a camera's frames, which NVDEC gives as it decodes them.

    NVDEC's own sorting holds four frames back. This holds a frame only until those before it have come.
    """

    def __init__(self, depth: int) -> None:
        """No frame is decoded after more than `depth` that are shown later."""
        self._depth = depth
        self._held: list[tuple[int, int, Frame]] = []
        self._last, self._interval = -math.inf, math.inf  # the shortest that has been seen

    def add(self, frames: Sequence[Frame]) -> list[Frame]:
        held, ready = self._held, []
        for frame in frames:
            heapq.heappush(held, (frame.pts or 0, id(frame), frame))
        while held and (len(held) > self._depth or held[0][0] - self._last < 1.5 * self._interval < math.inf):
            timestamp, _, frame = heapq.heappop(held)
            self._last, self._interval = timestamp, min(self._interval, abs(timestamp - self._last))
            ready.append(frame)
        return ready

    def flush(self) -> list[Frame]:
        held, self._held, self._last = self._held, [], -math.inf
        return [frame for _, _, frame in sorted(held)]


class GpuCodec(VideoCodec):
    """Software decodes the first key frame of each format too. That checks its size and finds its colours."""

    def __init__(self, parameters: VideoParameters, limits: Limits, gpu_index: int) -> None:
        self._parameters, self._limits, self._gpu_index = parameters, limits, gpu_index
        self._software = SoftwareCodec(parameters, limits)
        self._hardware: Nvdec | None = None
        self._order: DisplayOrder | None = None
        self._sequence_parameters = self._parameter_sets = b""
        self._probed_aspect: Any = None
        self._expected: deque[RawPacket] = deque()
        if parameters.codec not in _SEQUENCE_PARAMETERS:
            self._fall_back(f"NVDEC is used only for H.264 and HEVC, and a stream is {parameters.codec}")
        elif nvdec.load_library() is None:
            self._fall_back(None)

    @property
    def sample_aspect_ratio(self) -> Any:
        return self._software.sample_aspect_ratio if self.fallback else self._probed_aspect

    def expect(self, packets: Sequence[RawPacket]) -> None:
        self._expected = deque(packets)

    def decode(self, packet: RawPacket | None, /) -> Sequence[Any]:
        while self._expected and self._expected.popleft() is not packet:
            pass  # a damaged one is left out
        if self.fallback:
            return self._software.decode(packet)
        if packet is not None and packet.is_keyframe:
            packet = self._with_parameter_sets(packet)
            if self._needs_new_decoder(packet):
                return self._start_again(packet)
        if self._hardware is None:
            raise UndecodableError
        if packet is not None:
            frames = self._hardware.decode(packet, self._expected)
            return self._order.add(frames) if self._order else frames
        if self._order:
            self._hardware.flush()  # so that it expects none of the frames that are being left out
            return self._order.flush()
        return self._hardware.flush() if self._hardware.holds_frames else []  # since that is slow

    def picture(self, frame: Any, display: Display) -> Picture:
        if not isinstance(frame, Frame):
            return self._software.picture(frame, display)
        assert frame.pixels is not None  # a damaged one is not detected
        frame.pixels.display = display
        if display.pixel_aspect > 1:
            self._software.check_size(*frame.pixels.shape[::-1])
        return Picture(frame.pixels, 0)

    def close(self) -> None:
        self._retire()

    def _retire(self) -> list[Frame]:
        """The frames that its decoder was holding."""
        hardware, order, self._hardware, self._order = self._hardware, self._order, None, None
        return (order.flush() if order else []) + (hardware.retire() if hardware else [])

    def _header_of(self, packet: RawPacket) -> bytes:
        first_slice = _FIRST_SLICE[self._parameters.codec].search(packet.data)
        return packet.data[: first_slice and first_slice.end()]

    def _with_parameter_sets(self, key_frame: RawPacket) -> RawPacket:
        """A camera may send them only once, and a decoder that is new or has been flushed lacks them."""
        codec, header = self._parameters.codec, self._header_of(key_frame)
        if not _SEQUENCE_PARAMETERS[codec].search(header):
            return key_frame._replace(data=self._parameter_sets + key_frame.data)
        self._parameter_sets = b"".join(_PARAMETER_SETS[codec].findall(header))
        return key_frame

    def _needs_new_decoder(self, packet: RawPacket) -> bool:
        if not (units := _SEQUENCE_PARAMETERS[self._parameters.codec].findall(self._header_of(packet))):
            return False
        earlier, self._sequence_parameters = self._sequence_parameters, units[-1]
        return self._hardware is None or earlier != units[-1] or self._hardware.is_worn(packet)

    def _start_again(self, packet: RawPacket) -> Sequence[Any]:
        probe = SoftwareCodec(self._parameters, self._limits)
        try:
            samples = [*probe.decode(packet), *probe.decode(None)]
        except av.FFmpegError:
            samples = []
        sample = samples[0] if samples else None
        if not (sample or _RECOVERY_POINT.search(self._header_of(packet))):
            self._sequence_parameters = b""
            raise UndecodableError
        held, self._probed_aspect = self._retire(), probe.sample_aspect_ratio
        if sample is None:
            self._fall_back("a stream with intra refresh has no whole picture for NVDEC to start from")
        elif sample.format.name not in _SAMPLE_BYTES or sample.interlaced_frame:
            self._fall_back("NVDEC is used only for progressive 4:2:0 of 8 or 10 bits")
        else:
            full_range = sample.color_range == ColorRange.JPEG
            colours = sample.colorspace, full_range, sample.color_trc, sample.color_primaries
            shown = Format(sample.height, sample.width, _SAMPLE_BYTES[sample.format.name], *colours)
            try:
                return [*held, *self._open(shown, probe.context.reorder_depth, packet)]
            except Exception as error:
                self._hardware = None
                cause = " ".join(str(error).split())
                self._fall_back(
                    f"NVDEC cannot open a {sample.width}x{sample.height} stream ({cause})", "refused"
                )
        return [*held, *self._software.decode(packet)]

    def _open(self, shown: Format, reorder_depth: int, key_frame: RawPacket) -> list[Frame]:
        kind = Kind(
            self._parameters.codec, self._sequence_parameters, shown, "NATIVE" if reorder_depth else "LOW"
        )
        if reorder_depth and self._parameters.low_latency:
            self._hardware = nvdec.open_decoder(kind._replace(latency="ZERO"), self._gpu_index, key_frame.pts)
            # Only a frame that comes at once is known to be its packet's.
            if frames := self._hardware.decode(key_frame):
                self._order = DisplayOrder(reorder_depth)
                return self._order.add(frames)
        self._hardware = nvdec.open_decoder(kind, self._gpu_index, key_frame.pts)
        return self._hardware.decode(key_frame)

    def _fall_back(self, reason: str | None, kind: Fallback = "unsupported") -> None:
        self.fallback = kind
        if reason:
            say_why_in_software(reason)
