"""The packets that a new decoder needs, if it is to carry on where a lost one stopped."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from boxwright_client.video.decoding import RawPacket

_MOST_BYTES = 128 << 20


class History:
    """From the newest key frame that has been reported. Frames before that one have been too."""

    def __init__(self) -> None:
        self.reported = -(1 << 63)  # the latest frame's timestamp
        self.is_whole = True  # False while a group of pictures is too long to keep
        self._groups: deque[list[RawPacket]] = deque()
        self._bytes = 0

    def add(self, packets: Iterable[RawPacket], frame_times: Iterable[int]) -> None:
        self.reported = max([self.reported, *frame_times])
        groups = self._groups
        for packet in packets:
            if packet.is_keyframe:
                groups.append([])
                self.is_whole = True
            if groups:
                groups[-1].append(packet)
                self._bytes += len(packet.data)
        while len(groups) > 1 and groups[1][0].pts <= self.reported:
            self._bytes -= sum(len(packet.data) for packet in groups.popleft())
        if self._bytes > _MOST_BYTES:
            groups.clear()
            self._bytes, self.is_whole = 0, False

    def split(self) -> tuple[list[RawPacket], list[RawPacket]]:
        """Those that need only be decoded, and the rest, whose frames the decoder may have been holding."""
        packets = [packet for group in self._groups for packet in group]
        done = list(takewhile(lambda packet: packet.pts <= self.reported, packets))
        return done, packets[len(done) :]
