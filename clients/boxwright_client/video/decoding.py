"""Packets to frames, with an account of those that damage has cost. Client and server decode alike."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import av
import cv2
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from boxwright_client.video.protocol import Fate, VideoParameters

Packet: TypeAlias = "av.Packet[Any]"

# No decoder holds more frames than this, so an older packet will give none.
_MOST_HELD = 64
_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs a GPU
_TURNS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}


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


class Codec(Protocol):
    def decode(self, packet: Any, /) -> Sequence[Any]:
        """Frames in display order, each with `pts` and `is_corrupt`. None asks for those that it holds."""


class _Place(NamedTuple):
    group: int  # of pictures
    number: int


class PacketDecoder:
    """A damaged packet costs its frame, and those that are decoded after it, up to the next key frame."""

    def __init__(self, codec: Codec) -> None:
        """It must be given the kind of packet that `codec` takes."""
        self._codec = codec
        self._place = _Place(0, 0)
        self._key_timestamp = 0
        self._held: dict[int, _Place] = {}  # by timestamp
        self._first_damaged = {0: 0}  # by group; what comes before any key frame cannot be decoded

    def decode(self, packet: _AnyPacket) -> Iterator[Decoded]:
        timestamp = packet.pts or 0
        self._place = place = _Place(self._place.group + packet.is_keyframe, self._place.number + 1)
        if packet.is_keyframe:
            self._key_timestamp = timestamp
        elif place.group and timestamp < self._key_timestamp:
            # It leads an open group, so it may lack its references, and no later frame needs it.
            place = _Place(-place.group, place.number)
        self._held[timestamp] = place
        frames = self._frames(packet) if packet.size and place.group else None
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
            is_damaged = self._is_damaged(place)
            yield Decoded(timestamp, Fate.DAMAGED) if is_damaged else Decoded(timestamp, Fate.DETECTED, frame)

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


def open_software_codec(parameters: VideoParameters, most_pixels: int | None = None) -> VideoCodecContext:
    context = av.CodecContext.create(_DECODERS.get(parameters.codec, parameters.codec), "r")
    assert isinstance(context, VideoCodecContext)
    context.colorspace = parameters.matrix
    context.color_range = ColorRange.JPEG if parameters.full_range else ColorRange.UNSPECIFIED
    # Threads that work on several frames would report damage late, and hold each frame longer.
    context.thread_count = 1
    if most_pixels:
        context.options = {"max_pixels": str(most_pixels)}
    return context


def upright_turn(frame: av.VideoFrame) -> int:
    """In degrees, anticlockwise, to the nearest quarter turn."""
    return round(frame.rotation / 90) % 4 * 90


class RgbConverter:
    """For one thread at a time. It follows each frame's colour matrix and range."""

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()  # setting one up takes longer than converting a small frame

    def upright(self, frame: av.VideoFrame, rotation: int) -> NDArray[np.uint8]:
        pixels = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        turn = _TURNS.get(rotation)
        return np.ascontiguousarray(pixels if turn is None else cv2.rotate(pixels, turn), np.uint8)
