"""Packets to the frames that are to be detected, and an account of the rest. Client and server share it."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import av
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorRange

from boxwright_client.video.display import usable_aspect
from boxwright_client.video.protocol import MICROSECONDS, Fate, VideoParameters

Packet: TypeAlias = "av.Packet[Any]"

# No decoder holds more frames than this, so an older packet will give none.
_MOST_HELD = 64
_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs a GPU
# Matroska rounds its times to milliseconds.
_ROUNDING = 1000


class UndecodableError(Exception):
    """How a codec that is not FFmpeg's says that a packet is damaged."""


class RawPacket(NamedTuple):
    """As the protocol carries it. No data stands for a packet that is known to be damaged.

    It has `Packet`'s names. Making and freeing one of those passes Python's lock on, which a runner avoids.
    """

    data: bytes
    pts: int
    is_keyframe: bool

    @property
    def size(self) -> int:
        return len(self.data)

    def to_av(self) -> Packet:
        # Copied into FFmpeg's own buffer, which has the padding that its decoders read into.
        packet: Packet = av.Packet(len(self.data))
        packet.update(self.data)
        packet.pts, packet.is_keyframe = self.pts, self.is_keyframe
        return packet


_AnyPacket: TypeAlias = "Packet | RawPacket"


class Decoded(NamedTuple):
    timestamp: int
    fate: Fate
    frame: Any = None  # only if it is to be detected
    pixel_aspect: float = 1.0


class Codec(Protocol):
    @property
    def sample_aspect_ratio(self) -> Any:
        """What the bitstream last said, if anything. PyAV's frames do not show their own."""

    def decode(self, packet: Any, /) -> Sequence[Any]:
        """Frames in display order, each with `pts` and `is_corrupt`. None asks for those that it holds."""


class _Place(NamedTuple):
    group: int  # of pictures
    number: int
    pixel_aspect: float = 1.0


class PacketDecoder:
    """A damaged packet costs its frame, and those that are decoded after it, up to the next key frame."""

    def __init__(self, codec: Codec, pixel_aspect: float | None = None) -> None:
        """Give it the kind of packet that `codec` takes. `pixel_aspect` overrules the bitstream's."""
        self._codec, self._stated_aspect = codec, pixel_aspect
        self._place = _Place(0, 0)
        self._key_timestamp = 0
        self._held: dict[int, _Place] = {}  # by timestamp
        self._first_damaged = {0: 0}  # by group; what comes before any key frame cannot be decoded

    def decode(self, packet: _AnyPacket) -> Iterator[Decoded]:
        timestamp = packet.pts or 0
        group, number, aspect = self._place
        group += packet.is_keyframe
        frames = self._frames(packet) if packet.size and group else None
        if packet.is_keyframe:
            self._key_timestamp = timestamp
            aspect = usable_aspect(self._stated_aspect or float(self._codec.sample_aspect_ratio or 0))
        self._place = place = _Place(group, number + 1, aspect)
        if group and timestamp < self._key_timestamp:
            # It leads an open group, so it may lack its references, and no later frame needs it.
            place = place._replace(group=-group)
        self._held[timestamp] = place
        if frames is None:
            self._note_damage(place)
        yield from self._account_for(frames or ())
        if len(self._held) > _MOST_HELD or not place.group:
            yield from self._give_up([min(self._held)])

    def decode_all(self, packets: Iterable[_AnyPacket], are_last: bool) -> Iterator[Decoded]:
        for packet in packets:
            yield from self.decode(packet)
        if are_last:
            yield from self.finish()

    def finish(self) -> Iterator[Decoded]:
        yield from self._account_for((self._frames(None) or ()) if self._place.group else ())
        yield from self._give_up(sorted(self._held))

    def _frames(self, packet: "_AnyPacket | None") -> Sequence[Any] | None:
        try:
            return self._codec.decode(packet)
        except (av.FFmpegError, UndecodableError):
            return None

    def _account_for(self, frames: Sequence[Any]) -> Iterator[Decoded]:
        for frame in frames:
            timestamp = min(self._held, default=0) if frame.pts is None else frame.pts
            place = self._held.pop(timestamp, self._place)
            if frame.is_corrupt:
                self._note_damage(place)
            yield from self._give_up(sorted(held for held in self._held if held < timestamp))
            if self._is_damaged(place):
                yield Decoded(timestamp, Fate.DAMAGED)
            else:
                yield Decoded(timestamp, Fate.DETECTED, frame, place.pixel_aspect)

    def _give_up(self, timestamps: list[int]) -> Iterator[Decoded]:
        """A sound packet may give no frame too: a second field, or a reference that is never shown."""
        for timestamp in timestamps:
            if self._is_damaged(self._held.pop(timestamp)):
                yield Decoded(timestamp, Fate.DAMAGED)

    def _note_damage(self, place: _Place) -> None:
        oldest = self._place.group - _MOST_HELD
        recent = {group: first for group, first in self._first_damaged.items() if abs(group) > oldest}
        self._first_damaged = recent | {place.group: min(place.number, recent.get(place.group, place.number))}

    def _is_damaged(self, place: _Place) -> bool:
        return place.number >= self._first_damaged.get(place.group, place.number + 1)


class FrameChooser:
    """Thins a stream to the first frame in each 1/`max_fps` of a second, whichever frame it starts from."""

    def __init__(self, max_fps: float | None) -> None:
        self._max_fps = max_fps
        self._period: int | None = None

    def choose(self, frames: Iterable[Decoded], newest: int | None) -> Iterator[Decoded]:
        """All of `frames`, in order. With `newest`, only that many of the last are left to be detected."""
        thinned = map(self._thin, frames)
        return thinned if newest is None else _keep_newest(thinned, newest)

    def _thin(self, decoded: Decoded) -> Decoded:
        if not self._max_fps or decoded.fate == Fate.DAMAGED:
            return decoded
        earlier = self._period
        self._period = math.floor((decoded.timestamp + _ROUNDING) * self._max_fps / MICROSECONDS)
        return Decoded(decoded.timestamp, Fate.THINNED) if self._period == earlier else decoded


def _keep_newest(frames: Iterable[Decoded], count: int) -> Iterator[Decoded]:
    held: deque[Decoded] = deque()
    wanted = 0
    for decoded in frames:
        held.append(decoded)
        wanted += decoded.fate == Fate.DETECTED
        while wanted > count:
            oldest = held.popleft()
            wanted -= oldest.fate == Fate.DETECTED
            yield Decoded(oldest.timestamp, Fate.DROPPED) if oldest.fate == Fate.DETECTED else oldest
    yield from held


def open_software_codec(parameters: VideoParameters, most_pixels: int | None = None) -> VideoCodecContext:
    context = av.CodecContext.create(_DECODERS.get(parameters.codec, parameters.codec), "r")
    assert isinstance(context, VideoCodecContext)
    context.colorspace = parameters.matrix
    context.color_trc, context.color_primaries = parameters.transfer, parameters.primaries
    context.color_range = ColorRange.JPEG if parameters.full_range else ColorRange.UNSPECIFIED
    # Threads that work on several frames would report damage late, and hold each frame longer.
    context.thread_count = 1
    if most_pixels:
        context.options = {"max_pixels": str(most_pixels)}
    return context
