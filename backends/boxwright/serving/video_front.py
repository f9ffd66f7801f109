"""The video model. It passes packets to the runner and answers later, so no stream waits for another."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from boxwright import wiring
from boxwright.manifest import Manifest
from boxwright.refusal import RefusalError
from boxwright.runner.connection import VideoConnection
from boxwright.runner.messages import (
    Job,
    Lost,
    PacketRequest,
    PacketRun,
    Refused,
    RunAnswer,
    VideoAnswer,
    VideoCall,
)
from boxwright.serving import replies
from boxwright.serving.replies import ResultReader
from boxwright.serving.requests import Arrays, RefusingBadParameters, Reply, Request, parameters_reader
from boxwright.serving.runners import BATCH_FAILED
from boxwright.usage import Usage
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError, InvalidInputError, ServerError, ServerUnavailableError
from boxwright_client.video import protocol
from boxwright_client.video.protocol import VideoParameters, parse_video_parameters

_INPUTS = (protocol.PACKETS, protocol.PACKET_TIMES, protocol.KEY_FRAMES)
_NO_DECODER = (
    "this stream has no decoder: it failed, it was idle for {} s, or the runner has started again. "
    "Start a new sequence at a key frame"
)


class _RunEntry(msgspec.Struct, forbid_unknown_fields=True):
    """One stream's part of a request."""

    stream: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    packets: Annotated[int, msgspec.Meta(ge=0)]
    start: bool = False
    end: bool = False
    age: float | None = None
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


_decode_entries = msgspec.json.Decoder(
    Annotated[list[_RunEntry], msgspec.Meta(max_length=protocol.MOST_RUNS)]
).decode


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
        self._waiting: dict[int, tuple[Callable[[Reply], None], bool]] = {}  # and whether it is shared
        self._runner = VideoConnection(address, self._answer)

    def submit(self, requests: Sequence[VideoRequest]) -> None:
        """Each is answered once, now or from another thread."""
        call = VideoCall([])
        for request, place, answer in requests:
            read = self._read_request(next(self._numbers), request, place)
            self._waiting[read.number] = answer, read.is_shared
            call.requests.append(read)
        self._runner.send(call)

    def release_spare_memory(self) -> None:
        """It keeps nothing between requests."""

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        self._runner.close()

    def _read_request(self, number: int, request: Request, place: SequencePlace) -> PacketRequest:
        try:
            columns = _columns(request)
            with RefusingBadParameters():
                common = json.loads(request.parameters)
            is_shared = protocol.RUNS in common
            entries = (
                _read_entries(common.pop(protocol.RUNS), len(columns[0]))
                if is_shared
                else [_RunEntry(0, len(columns[0]), place.starts, place.ends)]
            )
        except RefusalError as refusal:
            # Nothing says whose packets are lost, so no stream of the sequence can go on.
            return PacketRequest(
                number, place.sequence, place.starts, True, False, [], [_refused(0, refusal)]
            )
        read = PacketRequest(number, *place, is_shared, [], [])
        common_text, masks, start = json.dumps(common), contract.DET_MASKS in request.outputs, 0
        for entry in entries:
            own = [column[start : start + entry.packets] for column in columns]
            start += entry.packets
            try:
                read.runs.append(self._read_run(entry, common_text, masks, own))
            except RefusalError as refusal:
                read.refused.append(_refused(entry.stream, refusal))
        return read

    def _read_run(self, entry: _RunEntry, common: str, masks: bool, columns: list[list[Any]]) -> PacketRun:
        parameters, video = self._read_parameters(common, bytes(entry.parameters))
        packets, times, keys = columns
        if entry.start and not video.codec:
            codecs = ", ".join(protocol.CODECS)
            raise RefusalError("parameter", f"a stream starts with the parameter codec: one of {codecs}")
        if len(packets) > protocol.MOST_PACKETS:
            raise RefusalError(
                "tensor", f"a stream may send {protocol.MOST_PACKETS} packets at once, not {len(packets):,}"
            )
        if (nbytes := sum(map(len, packets))) > (limit := self._limits.max_image_bytes):
            raise RefusalError("too_large", f"the packets have {nbytes:,} bytes, and the limit is {limit:,}")
        job = Job(b"", "fused", parameters, masks)
        due_at = None if entry.age is None else time.monotonic() - entry.age
        return PacketRun(entry.stream, entry.start, entry.end, video, job, packets, times, keys, due_at)

    def _answer(self, answer: VideoAnswer) -> None:
        with self._answering:
            send, is_shared = self._waiting.pop(answer.number)
            failure = answer.failure or (None if is_shared else answer.runs[0].failure)
            send(self._error(failure) if failure else self._outputs(answer.runs, is_shared))

    def _outputs(self, runs: Sequence[RunAnswer], is_shared: bool) -> Arrays:
        found = self._results.found([result for run in runs for result in run.results])
        outputs: Arrays = (replies.all_outputs(found) if found else self._nothing_found) | {
            protocol.FRAME_TIMES: np.array([each for run in runs for each in run.times], np.int64),
            protocol.FRAME_FATES: np.frombuffer(b"".join([run.fates for run in runs]), np.uint8),
        }
        if is_shared:
            outputs[protocol.RUNS] = np.array([msgspec.json.encode(list(map(self._entry, runs)))], object)
        return {name: values[None] for name, values in outputs.items()}

    def _entry(self, run: RunAnswer) -> dict[str, Any]:
        entry: dict[str, Any] = {"stream": run.stream, "frames": len(run.times)}
        if run.limit:
            entry["limit"] = run.limit
        if run.failure:
            entry["error"] = str(self._error(run.failure))
        if isinstance(run.failure, Refused):
            self.usage.refuse(run.failure.cause)
        return entry

    def _error(self, failure: Refused | Lost) -> BoxwrightError:
        if isinstance(failure, Refused):
            start = protocol.FULL if failure.cause == "streams" else protocol.REFUSED
            return RefusalError(failure.cause, start + failure.message)
        if failure.reason == "failed":
            return ServerError(protocol.FAILED + BATCH_FAILED)
        return ServerUnavailableError(_NO_DECODER.format(self._limits.stream_idle_seconds))


def _columns(request: Request) -> list[list[Any]]:
    shapes = [list(request.inputs[name].shape) for name in _INPUTS]
    if any(shape != shapes[0] for shape in shapes):
        raise RefusalError("tensor", f"{', '.join(_INPUTS)} must have one shape: got {shapes}")
    return [request.inputs[name].ravel().tolist() for name in _INPUTS]


def _read_entries(text: object, packets: int) -> list[_RunEntry]:
    try:
        entries: list[_RunEntry] = _decode_entries(str(text))
    except msgspec.MsgspecError as error:
        raise RefusalError(
            "parameter", f"{protocol.RUNS} must be a JSON list of runs: {error!s:.200}"
        ) from None
    if (listed := sum(entry.packets for entry in entries)) != packets:
        raise RefusalError(
            "parameter", f"{protocol.RUNS} lists {listed:,} packets, but {packets:,} were sent"
        )
    return entries


def _refused(stream: int, refusal: RefusalError) -> RunAnswer:
    return RunAnswer(stream, failure=Refused(refusal.cause, str(refusal)))


def _read_parameters(
    read_others: Callable[[str], contract.Parameters], common: str, of_the_run: bytes
) -> tuple[contract.Parameters, VideoParameters]:
    with RefusingBadParameters():
        if not isinstance(given := json.loads(of_the_run), dict):
            raise InvalidInputError("a run's parameters must be a JSON object")
        given = json.loads(common) | given
        own = parse_video_parameters(given)
    others = {name: value for name, value in given.items() if name not in VideoParameters._fields}
    return read_others(json.dumps(others)), own
