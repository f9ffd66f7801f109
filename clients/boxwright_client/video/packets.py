"""A source's packets in the protocol's form, and those that are kept: for a new decoder, or for a clip."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream
from numpy.typing import NDArray

from boxwright_client.video.conversion import RgbConverter, orientation_of
from boxwright_client.video.decoding import Packet, PacketDecoder, RawPacket, open_software_codec
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import HDR_TRANSFERS, MICROSECONDS, VideoParameters

_START_CODES = (b"\0\0\1", b"\0\0\0\1")
_MOST_KEPT_BYTES = 128 << 20
# A frame's time may be this far from its packet's.
ROUNDING_S = 0.001


class Bitstream:
    """Turns a container's packets into ones that a decoder can start on with no container."""

    def __init__(self, stream: VideoStream, pixel_aspect: float | None = None) -> None:
        self._context = context = stream.codec_context
        codec = context.codec.canonical_name
        is_hdr = context.color_trc in HDR_TRANSFERS
        self.parameters = VideoParameters(
            codec,
            int(context.colorspace),
            context.color_range == ColorRange.JPEG,
            *((int(context.color_trc), int(context.color_primaries)) if is_hdr else ()),
        )._replace(pixel_aspect=pixel_aspect)
        self.hidden: set[int] = set()  # a clip that was trimmed without encoding starts with such frames
        extradata = context.extradata or b""
        is_annex_b = extradata.startswith(_START_CODES)
        self._header = extradata if is_annex_b else b""
        needs_start_codes = codec in ("h264", "hevc") and extradata and not is_annex_b
        self._filter = BitStreamFilterContext(f"{codec}_mp4toannexb", stream) if needs_start_codes else None
        self._is_rtsp, self._is_oriented = stream.container.format.name == "rtsp", False

    def take(self, packet: Packet) -> RawPacket:
        """It empties `packet`."""
        timestamp, is_key = packet.pts or 0, packet.is_keyframe
        if is_key and not self._is_oriented:
            self._find_orientation(packet)
        if packet.is_discard:
            self.hidden.add(timestamp)
        if not self._filter:
            return RawPacket(bytes(packet), timestamp, is_key)
        try:
            return RawPacket(b"".join(map(bytes, self._filter.filter(packet))), timestamp, is_key)
        except av.FFmpegError:
            return RawPacket(b"", timestamp, is_key)

    def copy(self, packet: Packet) -> RawPacket:
        """As `take`, for a packet that is decoded here. It leaves the packet and the decoder alone."""
        self._is_oriented = True
        return self.take(RawPacket(bytes(packet), packet.pts or 0, packet.is_keyframe).to_av())

    def with_header(self, packets: list[RawPacket]) -> list[RawPacket]:
        """For a new decoder. RTSP, for one, may send the parameter sets only as it connects."""
        return [packet._replace(data=self._header + packet.data) for packet in packets[:1]] + packets[1:]

    def _find_orientation(self, packet: Packet) -> None:
        """PyAV shows it only on a decoded frame."""
        context = self._context
        if self._is_rtsp:  # only its bitstream can say, and its own decoder would keep the frame's memory
            context = open_software_codec(self.parameters)
            context.extradata, self._is_oriented = self._header, True
        elif not context.is_open:
            context.thread_count = 1
        with suppress(av.FFmpegError):
            for frame in [*context.decode(packet), *context.decode(None)][:1]:
                rotation, mirrored, _ = orientation_of(frame)
                self.parameters = self.parameters._replace(rotation=rotation, mirrored=mirrored)
                self._is_oriented = True
        context.flush_buffers()


class History:
    """The packets that a new decoder needs, if it is to carry on where a lost one stopped."""

    def __init__(self) -> None:
        self.reported = -(1 << 63)  # the latest frame's timestamp
        self._kept = _Groups()

    @property
    def is_whole(self) -> bool:
        return self._kept.is_whole

    def add(self, packets: Iterable[RawPacket], frame_times: Iterable[int]) -> None:
        self.reported = max([self.reported, *frame_times])
        self._kept.add(packets, self.reported)

    def take(self) -> tuple[list[RawPacket], list[RawPacket]]:
        """Those that need only be decoded, and the rest, whose frames the decoder may have been holding."""
        packets = [packet for group in self._kept.groups for packet in group]
        self._kept = _Groups()
        done = list(takewhile(lambda packet: packet.pts <= self.reported, packets))
        return done, packets[len(done) :]


class Excerpt(NamedTuple):
    """Some of a camera's video, from a key frame on, in decoding order."""

    parameters: VideoParameters
    packets: list[RawPacket]
    origin: int  # the timestamp of the stream's time 0

    def pixels(self, time: float) -> NDArray[np.uint8] | None:
        """The frame that is nearest to `time`, as it is shown. None if it is damaged."""
        target = self.origin + time * MICROSECONDS
        wanted = min((packet.pts for packet in self.packets), key=lambda pts: abs(pts - target))
        keys = [at for at, packet in enumerate(self.packets) if packet.is_keyframe and packet.pts <= wanted]
        start, parameters = max(keys, default=0), self.parameters
        # The first packet has the parameter sets.
        packets = [self.packets[0], *self.packets[max(1, start) :]]
        decoder = PacketDecoder(open_software_codec(parameters), parameters.pixel_aspect)
        for timestamp, _, frame, pixel_aspect in decoder.decode_all(map(RawPacket.to_av, packets), True):
            if timestamp == wanted and frame:
                display = Display(parameters.rotation, parameters.mirrored, pixel_aspect)
                return RgbConverter().shown(frame, display)
        return None


class RecentPackets:
    """The last seconds of one connection to a camera. One thread adds, and any may cut."""

    def __init__(self, bitstream: Bitstream, seconds: float) -> None:
        self._bitstream, self._span = bitstream, round(seconds * MICROSECONDS)
        self._kept, self._lock = _Groups(), threading.Lock()

    def add(self, packet: RawPacket) -> None:
        with self._lock:
            self._kept.add([packet], packet.pts - self._span)

    def cut(self, origin: int, start_time: float, end_time: float) -> Excerpt | None:
        times = start_time - ROUNDING_S, start_time + ROUNDING_S, end_time + ROUNDING_S
        earliest, start, end = (origin + round(time * MICROSECONDS) for time in times)
        with self._lock:
            groups = list(self._kept.groups)
            first = max((at for at, group in enumerate(groups) if group[0].pts <= start), default=0)
            packets = [packet for group in groups[first:] for packet in group]
        shown = [at for at, packet in enumerate(packets) if packet.pts <= end]
        if not shown or max(packet.pts for packet in packets) < earliest:
            return None
        bitstream = self._bitstream
        return Excerpt(bitstream.parameters, bitstream.with_header(packets[: shown[-1] + 1]), origin)


class _Groups:
    """Whole groups of pictures."""

    def __init__(self) -> None:
        self.groups: deque[list[RawPacket]] = deque()
        self.is_whole = True  # False while a group is too long to keep
        self._bytes = 0

    def add(self, packets: Iterable[RawPacket], needed_from: int) -> None:
        groups = self.groups
        for packet in packets:
            if packet.is_keyframe:
                groups.append([])
                self.is_whole = True
            if groups:
                groups[-1].append(packet)
                self._bytes += len(packet.data)
        while self._bytes > _MOST_KEPT_BYTES or (len(groups) > 1 and groups[1][0].pts <= needed_from):
            self._bytes -= sum(len(packet.data) for packet in groups.popleft())
            self.is_whole = bool(groups)
