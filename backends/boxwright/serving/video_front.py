"""The video model. It passes packets to the runner and answers later, so no stream waits for another."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from boxwright import wiring
from boxwright.manifest import Manifest
from boxwright.refusal import RefusalError
from boxwright.runner.connection import VideoConnection
from boxwright.runner.messages import Lost, Refused, VideoAnswer, VideoCall
from boxwright.serving import replies
from boxwright.serving.replies import ResultReader
from boxwright.serving.requests import Arrays, Reply, Request
from boxwright.serving.runners import BATCH_FAILED
from boxwright.serving.video_intake import Place, VideoIntake
from boxwright.usage import Usage
from boxwright_client.errors import BoxwrightError, ServerError, ServerUnavailableError
from boxwright_client.video import protocol

_NO_DECODER = (
    "this stream has no decoder: it failed, it was idle for {} s, or the runner has started again. "
    "Start a new sequence at a key frame"
)


class VideoRequest(NamedTuple):
    request: Request
    place: Place
    answer: Callable[[Reply], None]


class VideoFront:
    def __init__(self, manifest: Manifest, address: str, answering: threading.Lock) -> None:
        """Two threads answer, and count into `usage`. They hold `answering` meanwhile."""
        self.usage = Usage()
        self._limits, self._answering = manifest.serving.limits, answering
        self._intake = VideoIntake(manifest.detector, self._limits)
        self._results = ResultReader(manifest.detector, self.usage)
        self._nothing_found: Arrays = {
            spec.name: np.empty(
                (0, *(max(side, 0) for side in spec.shape)), object if spec.dtype == "bytes" else spec.dtype
            )
            for spec in wiring.ports(manifest, "fused").outputs
        }
        self._numbers = itertools.count()
        self._waiting: dict[int, Callable[[Reply], None]] = {}
        self._runner = VideoConnection(address, self._note)

    def submit(self, requests: Sequence[VideoRequest]) -> None:
        """Each is answered once, now or from another thread."""
        call = VideoCall([], [])
        for request, place, answer in requests:
            self._waiting[number := next(self._numbers)] = answer
            try:
                call.runs.append(self._intake.read(number, request, place))
            except RefusalError as refusal:
                # Its packets are lost, so the stream cannot go on.
                call.broken.append(place.sequence)
                self._note(VideoAnswer(number, failure=Refused(refusal.cause, str(refusal))))
        self._runner.send(call)

    def release_spare_memory(self) -> None:
        """It keeps nothing between requests."""

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._runner.close()

    def _note(self, answer: VideoAnswer) -> None:
        with self._answering:
            reply = self._error(answer.failure) if answer.failure else self._outputs(answer)
            self._waiting.pop(answer.number)(reply)

    def _outputs(self, answer: VideoAnswer) -> Arrays:
        found = self._results.found(answer.results)
        outputs: Arrays = (replies.all_outputs(found) if found else self._nothing_found) | {
            protocol.FRAME_TIMES: np.array(answer.times, np.int64),
            protocol.FRAME_FATES: np.frombuffer(answer.fates, np.uint8),
        }
        return {name: values[None] for name, values in outputs.items()}

    def _error(self, failure: Refused | Lost) -> BoxwrightError:
        if isinstance(failure, Refused):
            start = protocol.FULL if failure.cause == "streams" else protocol.REFUSED
            return RefusalError(failure.cause, start + failure.message)
        if failure.reason == "failed":
            return ServerError(protocol.FAILED + BATCH_FAILED)
        return ServerUnavailableError(_NO_DECODER.format(self._limits.stream_idle_seconds))
