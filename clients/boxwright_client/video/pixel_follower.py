"""Decodes in the client, a step behind the server, for a caller who wants the pixels too."""

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from boxwright_client.video.conversion import RgbConverter
from boxwright_client.video.decoding import Decoded, PacketDecoder, RawPacket, open_software_codec
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import VideoParameters


class PixelFollower:
    def __init__(self, parameters: VideoParameters) -> None:
        self._decoder = PacketDecoder(open_software_codec(parameters), parameters.pixel_aspect)
        self._converter = RgbConverter()
        self._packets: deque[RawPacket] = deque()
        self._frames: deque[Decoded] = deque()
        self._has_ended = False

    def add(self, packets: Iterable[RawPacket], is_last: bool) -> None:
        self._packets += packets
        self._has_ended = is_last

    def reach(self, timestamp: int) -> bool:
        """Pass the frames before this one. False if it takes packets that have not come yet."""
        frames = self._frames
        while True:
            while frames and frames[0].timestamp < timestamp:
                frames.popleft()
            if frames:
                return True
            if self._packets:
                frames += self._decoder.decode(self._packets.popleft().to_av())
            elif self._has_ended:
                frames += self._decoder.finish()
                if not frames:
                    return True
            else:
                return False

    def pixels(self, timestamp: int, orientation: Display) -> NDArray[np.uint8] | None:
        """Of the frame that was reached, unless this decoder found it damaged."""
        if self._frames and self._frames[0].timestamp == timestamp and self._frames[0].frame:
            _, _, frame, pixel_aspect = self._frames[0]
            return self._converter.shown(frame, orientation._replace(pixel_aspect=pixel_aspect))
        return None
