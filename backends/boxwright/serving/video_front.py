"""The video model. It passes packets to the runner and answers later, so no stream waits for another."""

import itertools
import json
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from boxwright import wiring
from boxwright.manifest import Manifest
from boxwright.refusal import RefusalError
from boxwright.runner.connection import VideoConnection
from boxwright.runner.messages import Job, Lost, PacketRun, Refused, VideoAnswer, VideoCall
from boxwright.serving import replies
from boxwright.serving.replies import ResultReader
from boxwright.serving.requests import Arrays, Reply, Request, parameters_reader, refusing_bad_parameters
from boxwright.serving.runners import BATCH_FAILED
from boxwright.usage import Usage
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError, ServerError, ServerUnavailableError
from boxwright_client.video import protocol
from boxwright_client.video.protocol import VideoParameters, parse_video_parameters

_INPUTS = (protocol.PACKETS, protocol.PACKET_TIMES, protocol.KEY_FRAMES)
_NO_DECODER = (
    "this stream has no decoder: it failed, it was idle for {} s, or the runner has started again. "
    "Start a new sequence at a key frame"
)


class SequencePlace(NamedTuple):
    """Which of Triton's sequences a request belongs to, and whether it is the first or the last there."""

    sequence: int | str
    starts: bool
    ends: bool


class VideoRequest(NamedTuple):
    request: Request
    place: SequencePlace
    answer: Callable[[Reply], None]


class VideoFront:
    def __init__(self, manifest: Manifest, address: str, answering: threading.Lock) -> None:
        """Two threads answer, and count into `usage`. They hold `answering` meanwhile."""
        self.usage = Usage()
        self._limits, self._answering = manifest.serving.limits, answering
        self._read_parameters = lru_cache(maxsize=1024)(
            partial(_read_parameters, parameters_reader(manifest.detector))
        )
        self._results = ResultReader(manifest.detector, self.usage)
        self._nothing_found: Arrays = {
            spec.name: np.empty(
                (0, *(max(side, 0) for side in spec.shape)), object if spec.dtype == "bytes" else spec.dtype
            )
            for spec in wiring.ports(manifest, "fused").outputs
        }
        self._numbers = itertools.count()
        self._waiting: dict[int, Callable[[Reply], None]] = {}
        self._runner = VideoConnection(address, self._answer)

    def submit(self, requests: Sequence[VideoRequest]) -> None:
        """Each is answered once, now or from another thread."""
        call = VideoCall([], [])
        for request, place, answer in requests:
            self._waiting[number := next(self._numbers)] = answer
            try:
                call.runs.append(self._read_packets(number, request, place))
            except RefusalError as refusal:
                # Its packets are lost, so the stream cannot go on.
                call.broken.append(place.sequence)
                self._answer(VideoAnswer(number, failure=Refused(refusal.cause, str(refusal))))
        self._runner.send(call)

    def release_spare_memory(self) -> None:
        """It keeps nothing between requests."""

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._runner.close()

    def _read_packets(self, number: int, request: Request, place: SequencePlace) -> PacketRun:
        parameters, video = self._read_parameters(request.parameters)
        if place.starts and not video.codec:
            codecs = ", ".join(protocol.CODECS)
            raise RefusalError("parameter", f"a stream starts with the parameter codec: one of {codecs}")
        shapes = [list(request.inputs[name].shape) for name in _INPUTS]
        if any(shape != shapes[0] for shape in shapes) or shapes[0][1] > protocol.MOST_PACKETS:
            raise RefusalError(
                "tensor",
                f"{', '.join(_INPUTS)} must have one shape, of at most {protocol.MOST_PACKETS} packets: "
                f"got {shapes}",
            )
        packets, times, keys = (request.inputs[name].ravel().tolist() for name in _INPUTS)
        if (nbytes := sum(map(len, packets))) > (limit := self._limits.max_image_bytes):
            raise RefusalError("too_large", f"the packets have {nbytes:,} bytes, and the limit is {limit:,}")
        job = Job(b"", "fused", parameters, contract.DET_MASKS in request.outputs)
        return PacketRun(number, *place, video, job, packets, times, keys)

    def _answer(self, answer: VideoAnswer) -> None:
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


def _read_parameters(
    read_others: Callable[[str], contract.Parameters], text: str
) -> tuple[contract.Parameters, VideoParameters]:
    with refusing_bad_parameters():
        given = json.loads(text)
        own = parse_video_parameters(given)
    others = {name: value for name, value in given.items() if name not in VideoParameters._fields}
    return read_others(json.dumps(others)), own
