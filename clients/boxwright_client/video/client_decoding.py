"""The link for what the server cannot decode: frames are decoded here, and sent as pictures."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query
from boxwright_client.video.choosing import FrameChooser
from boxwright_client.video.decoding import Decoded, PacketDecoder, RgbConverter, upright_turn
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.link import USUAL_RUNS, Run, Seen
from boxwright_client.video.protocol import MICROSECONDS
from boxwright_client.wire import load_payload

_REQUEST_BYTES = 16_000_000
_THREADS = 4


class ClientDecoding:
    def __init__(
        self, session: Session, query: Query, demuxer: Demuxer, max_fps: float | None, keeps_pixels: bool
    ) -> None:
        self._session, self._query, self._keeps_pixels = session, query, keeps_pixels
        max_batch = session.describe(query.model, Call(session.timeout_s)).max_batch
        frame_bytes = 3 * demuxer.context.width * demuxer.context.height
        self.most_frames = max(1, min(max_batch, _REQUEST_BYTES // (frame_bytes or _REQUEST_BYTES)))
        self.most_runs = USUAL_RUNS
        self._decoder = PacketDecoder(demuxer.context)
        self._chooser = FrameChooser(max_fps)
        self._converter = RgbConverter()
        self._interval = None if demuxer.has_display_times else MICROSECONDS / demuxer.frame_rate
        self._first_timestamp: int | None = None
        self._count = 0
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="boxwright-video")
        self._sent: deque[tuple[list[Seen], Future[list[Detections]], Call]] = deque()

    def send(self, run: Run) -> None:
        frames = map(self._timed, self._decoder.decode_all(run.packets, run.is_last))
        seen = [
            Seen(timestamp, fate, None, frame and self._converter.upright(frame, upright_turn(frame)))
            for timestamp, fate, frame in self._chooser.choose(frames, run.newest)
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

    def _timed(self, decoded: Decoded) -> Decoded:
        if self._interval is None:
            return decoded
        if self._first_timestamp is None:
            self._first_timestamp = decoded.timestamp
        self._count += 1
        return decoded._replace(timestamp=self._first_timestamp + round((self._count - 1) * self._interval))

    def _detect(self, pictures: list[NDArray[np.uint8]], call: Call) -> list[Detections]:
        found: list[Detections] = []
        for _, alike in groupby(pictures, np.shape):
            payloads = [load_payload(pixels, "rgb") for pixels in alike]
            for start in range(0, len(payloads), self.most_frames):
                found += self._session.detect(self._query, payloads[start : start + self.most_frames], call)
        return found
