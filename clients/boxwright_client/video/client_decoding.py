"""The link for what the server cannot decode: frames are decoded here, and sent as pictures."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query
from boxwright_client.video.choosing import FrameChooser
from boxwright_client.video.conversion import RgbConverter, orientation_of
from boxwright_client.video.decoding import Decoded, PacketDecoder
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.display import Display, usable_aspect
from boxwright_client.video.link import USUAL_RUNS, Run, Seen
from boxwright_client.wire import load_payload

_REQUEST_BYTES = 16_000_000
_THREADS = 4


class ClientDecoding:
    def __init__(
        self, session: Session, query: Query, demuxer: Demuxer, max_fps: float | None, keeps_pixels: bool
    ) -> None:
        self._session, self._query, self._keeps_pixels = session, query, keeps_pixels
        max_batch = session.describe(query.model, Call(session.timeout_s)).max_batch
        aspect = demuxer.pixel_aspect or usable_aspect(float(demuxer.context.sample_aspect_ratio or 0))
        frame_bytes = round(3 * demuxer.context.width * demuxer.context.height * aspect)
        self.most_frames = max(1, min(max_batch, _REQUEST_BYTES // (frame_bytes or _REQUEST_BYTES)))
        self.most_runs = USUAL_RUNS
        self._decoder = PacketDecoder(demuxer.context, demuxer.pixel_aspect)
        self._chooser = FrameChooser(max_fps)
        self._converter = RgbConverter()
        self._orientation: Display | None = None
        self._has_display_times, self._interval = demuxer.has_display_times, demuxer.interval
        self._latest = -demuxer.interval
        self._delay: int | None = None
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="boxwright-video")
        self._sent: deque[tuple[list[Seen], Future[list[Detections]], Call]] = deque()

    def send(self, run: Run) -> None:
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
        pictures = [each.pixels for each in seen if each.pixels is not None]
        self._sent.append((seen, self._threads.submit(self._detect, pictures, call), call))

    def receive(self) -> list[Seen]:
        seen, answer, _ = self._sent[0]
        try:
            found = iter(answer.result())
        finally:
            self._sent.popleft()
        return [
            each
            if each.pixels is None
            else each._replace(detections=next(found), pixels=each.pixels if self._keeps_pixels else None)
            for each in seen
        ]

    def close(self) -> None:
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
        for _, alike in groupby(pictures, np.shape):
            payloads = [load_payload(pixels, "rgb") for pixels in alike]
            for start in range(0, len(payloads), self.most_frames):
                found += self._session.detect(self._query, payloads[start : start + self.most_frames], call)
        return found
