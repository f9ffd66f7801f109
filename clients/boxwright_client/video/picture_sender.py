"""The sender for what the server cannot decode: frames are decoded here, and sent as pictures."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.session import Session
from boxwright_client.transport import Call
from boxwright_client.video.backlog import Run
from boxwright_client.video.conversion import RgbConverter, orientation_of
from boxwright_client.video.decoding import Decoded, FrameChooser, PacketDecoder
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.display import Display, usable_aspect
from boxwright_client.video.send_window import Seen, SendWindow
from boxwright_client.video.sender import Outbox, Sender
from boxwright_client.video.updates import StreamSettings

_REQUEST_BYTES = 16_000_000
# One being sent, one in the network and one on its way back.
_MOST_REQUESTS = 3


def frames_a_request(demuxer: Demuxer, max_batch: int) -> int:
    aspect = demuxer.pixel_aspect or usable_aspect(float(demuxer.context.sample_aspect_ratio or 0))
    frame_bytes = round(3 * demuxer.context.width * demuxer.context.height * aspect)
    return max(1, min(max_batch, _REQUEST_BYTES // (frame_bytes or _REQUEST_BYTES)))


class PictureSender(Sender[SendWindow]):
    def __init__(
        self, window: SendWindow, outbox: Outbox, session: Session, settings: StreamSettings, demuxer: Demuxer
    ) -> None:
        super().__init__(window, outbox, _MOST_REQUESTS)
        self._window, self._session = window, session
        self._query, self._keeps_pixels = settings.query, settings.pixels
        self._decoder = PacketDecoder(demuxer.context, demuxer.pixel_aspect)
        self._chooser = FrameChooser(settings.max_fps)
        self._converter = RgbConverter()
        self._orientation: Display | None = None
        self._has_display_times, self._interval = demuxer.has_display_times, demuxer.interval
        self._latest = -demuxer.interval
        self._delay: int | None = None
        self._threads = ThreadPoolExecutor(_MOST_REQUESTS, thread_name_prefix="boxwright-video")
        self._sent: deque[tuple[list[Seen], Future[list[Detections]], Call]] = deque()

    def _send(self, runs: Sequence[tuple[SendWindow, Run]]) -> None:
        ((_, run),) = runs
        frames = (
            self._decoder.decode_all(run.packets, run.is_last)
            if self._has_display_times
            else self._timed(run)
        )
        seen = [
            Seen(each.timestamp, each.fate, None, each.frame and self._shown(each))
            for each in self._chooser.choose(frames, run.newest)
        ]
        call = Call(self._session.timeout_s)
        pictures = [each.pixels for each in seen if isinstance(each.pixels, np.ndarray)]
        self._sent.append((seen, self._threads.submit(self._detect, pictures, call), call))

    def _receive(self) -> list[tuple[SendWindow, list[Seen]]]:
        seen, answer, _ = self._sent[0]
        try:
            found = iter(answer.result())
        finally:
            self._sent.popleft()
        seen = [
            each
            if each.pixels is None
            else each._replace(detections=next(found), pixels=each.pixels if self._keeps_pixels else None)
            for each in seen
        ]
        return [(self._window, seen)]

    def _close(self) -> None:
        for _, _, call in list(self._sent):
            call.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _timed(self, run: Run) -> Iterator[Decoded]:
        """As in FFmpeg, a frame gets the time of the packet that brings it out, or else follows the last."""
        for packet in [*run.packets, *[None] * run.is_last]:
            due = packet.pts or 0 if packet else self._latest
            for decoded in self._decoder.decode(packet) if packet else self._decoder.finish():
                self._latest = due if due > self._latest else self._latest + self._interval
                if self._delay is None:  # it would shift the periods of `max_fps`
                    self._delay = self._latest - decoded.timestamp
                yield decoded._replace(timestamp=self._latest - self._delay)

    def _shown(self, decoded: Decoded) -> NDArray[np.uint8]:
        self._orientation = self._orientation or orientation_of(decoded.frame)
        return self._converter.shown(
            decoded.frame, self._orientation._replace(pixel_aspect=decoded.pixel_aspect)
        )

    def _detect(self, pictures: list[NDArray[np.uint8]], call: Call) -> list[Detections]:
        found: list[Detections] = []
        loaded = [self._session.load(pixels, "rgb") for pixels in pictures]
        for _, alike in groupby(loaded, lambda payload: payload.kind):
            payloads = list(alike)
            for start in range(0, len(payloads), self._window.most_frames):
                found += self._session.detect(
                    self._query, payloads[start : start + self._window.most_frames], call
                )
        return found
