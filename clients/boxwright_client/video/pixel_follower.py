"""Decodes a stream here too, a step behind the server, for a caller who wants the pixels."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress

import av

from boxwright_client.video.backlog import Run
from boxwright_client.video.conversion import RgbConverter, is_plain_yuv
from boxwright_client.video.decoding import Packet, RawPacket, open_software_codec
from boxwright_client.video.display import Display
from boxwright_client.video.packets import Bitstream
from boxwright_client.video.protocol import Fate
from boxwright_client.video.send_window import Seen

# One thread decodes about 140 frames of 1080p a second. Each holds a frame back, so a camera gets only one.
_FILE_THREADS = 6


class PixelFollower:
    """The server says which frames are damaged: threads would report an error for the wrong packet."""

    def __init__(self, bitstream: Bitstream, is_live: bool, keeps_yuv: bool) -> None:
        self._bitstream, self._codec = bitstream, open_software_codec(bitstream.parameters)
        if not is_live:
            self._codec.thread_type, self._codec.thread_count = "AUTO", _FILE_THREADS
        self._converter, self._keeps_yuv = RgbConverter(), keeps_yuv
        self._packets: deque[RawPacket] = deque()
        self._frames: deque[av.VideoFrame] = deque()
        self._waiting: deque[Seen] = deque()
        self._has_begun = self._has_ended = self._is_drained = False

    def add(self, run: Run) -> None:
        self._packets += run.packets if self._has_begun else self._bitstream.with_header(run.packets)
        self._has_begun, self._has_ended = True, run.is_last

    def with_pixels(self, seen: Iterable[Seen]) -> Iterator[Seen]:
        """The server's decoder may give a frame a few packets sooner than ours, so some may wait."""
        waiting, frames, parameters = self._waiting, self._frames, self._bitstream.parameters
        waiting += seen
        while waiting and (self._reach(waiting[0].timestamp) or waiting[0].detections is None):
            each = waiting.popleft()
            if each.detections is None:
                yield each
            elif frames and frames[0].pts == each.timestamp and not frames[0].is_corrupt:
                # The server's size gives the pixels' aspect, which threads would report for the wrong frame.
                height, width = each.detections.image_size
                aspect = (height if parameters.rotation % 180 else width) / frames[0].width
                display = Display(parameters.rotation, parameters.mirrored, aspect)
                is_kept = self._keeps_yuv and display == Display() and is_plain_yuv(frames[0])
                yield each._replace(
                    pixels=frames[0] if is_kept else self._converter.shown(frames[0], display)
                )
            else:
                yield Seen(each.timestamp, Fate.DAMAGED)

    def _reach(self, timestamp: int) -> bool:
        """Pass the frames before this one. False if it takes packets that have not come yet."""
        frames = self._frames
        while True:
            while frames and (frames[0].pts or 0) < timestamp:
                frames.popleft()
            if frames or self._is_drained:
                return True
            if self._packets:
                if (packet := self._packets.popleft()).size:
                    self._decode(packet.to_av())
            elif self._has_ended:
                self._is_drained = True
                self._decode(None)
            else:
                return False

    def _decode(self, packet: "Packet | None") -> None:
        with suppress(av.FFmpegError):
            self._frames += self._codec.decode(packet)
