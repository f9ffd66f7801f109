"""One of Triton's sequences, on a gRPC stream of its own: so it stays on one server behind a balancer."""

import secrets
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)
from boxwright_client.grpc_transport import STREAM_END_S, GrpcTransport, set_parameters
from boxwright_client.transport import Reply
from boxwright_client.video import protocol
from boxwright_client.video.decoding import RawPacket

# By then the server has freed the decoder.
_IDLE_S = 10.0
_CHECK_INTERVAL_S = 1.0
_LENGTH = struct.Struct("<I")
_INPUTS = ((protocol.PACKETS, "BYTES"), (protocol.PACKET_TIMES, "INT64"), (protocol.KEY_FRAMES, "BOOL"))


class SequenceLostError(ServerUnavailableError):
    """The server, its model or its runner has been replaced. A new sequence may work."""


class PacketSequence:
    def __init__(
        self, transport: GrpcTransport, model: str, outputs: Sequence[str], timeout_s: float
    ) -> None:
        self._model, self._outputs, self._timeout_s = model, outputs, timeout_s
        self._id = secrets.randbits(62) + 1  # clients that share an id share a decoder
        self._has_started = self._has_ended = self._is_waiting = self._has_timed_out = False
        self._used_at = time.monotonic()
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._closed = threading.Event()
        self._responses = transport.open_stream(iter(self._requests.get, None))
        threading.Thread(target=self._watch, name="boxwright-deadline", daemon=True).start()

    def send(
        self, packets: Sequence[RawPacket], parameters: Mapping[str, float | int | str], is_last: bool = False
    ) -> None:
        request = service_pb2.ModelInferRequest(model_name=self._model)
        count = len(packets)
        for name, datatype in _INPUTS:
            request.inputs.add(name=name, datatype=datatype, shape=(1, count))
        request.raw_input_contents.extend(
            [
                b"".join([part for each in packets for part in (_LENGTH.pack(len(each.data)), each.data)]),
                struct.pack(f"<{count}q", *[each.pts for each in packets]),
                bytes([each.is_keyframe for each in packets]),
            ]
        )
        for name in self._outputs:
            request.outputs.add(name=name)
        with self._sending:
            if not self._has_ended:
                place = {
                    "sequence_id": self._id,
                    "sequence_start": not self._has_started,
                    "sequence_end": is_last,
                }
                set_parameters(request, {**parameters, **place})
                self._has_started, self._has_ended, self._used_at = True, is_last, time.monotonic()
                self._requests.put(request)

    def receive(self) -> Reply:
        """The oldest request's outputs, without their batch axis."""
        self._used_at, self._is_waiting = time.monotonic(), True
        try:
            with self._reading:
                response = next(self._responses)
        except (grpc.RpcError, StopIteration) as error:
            if self._has_timed_out:
                raise RequestTimeoutError(
                    f"no answer came in {self._timeout_s:g} s: check the server's load, or raise the timeout"
                ) from error
            raise SequenceLostError(
                error.details() if isinstance(error, grpc.Call) else "it hung up"
            ) from error
        finally:
            self._used_at, self._is_waiting = time.monotonic(), False
        if self._closed.is_set():  # this may answer the request that closed it
            raise SequenceLostError("it was idle for too long")
        if response.error_message:
            raise error_in(response.error_message)
        answer = response.infer_response
        shapes = {output.name: output.shape[1:] for output in answer.outputs}
        return Reply("", dict(zip(shapes, answer.raw_output_contents, strict=True)), shapes)

    def close(self) -> None:
        """From any thread. It frees the decoder now, where the server would wait for it to be idle."""
        self._closed.set()
        if self._has_started:
            self.send([], {"newest": 0}, is_last=True)
        self._requests.put(None)

    def _watch(self) -> None:
        """gRPC has a deadline only for a whole stream."""
        while not self._closed.wait(min(_CHECK_INTERVAL_S, self._timeout_s / 2)):
            if time.monotonic() - self._used_at > (self._timeout_s if self._is_waiting else _IDLE_S):
                self._has_timed_out = self._is_waiting
                self.close()
        # A cancelled stream can lose the request that ends the sequence, and so frees the decoder. A stream
        # ends by itself only once all its answers have been read.
        deadline = threading.Timer(STREAM_END_S, self._responses.cancel)
        deadline.start()
        with self._reading, suppress(grpc.RpcError):
            for _ in self._responses:
                pass
        deadline.cancel()


def error_in(message: str) -> BoxwrightError:
    if message.startswith(protocol.REFUSED):
        return InvalidInputError(message.removeprefix(protocol.REFUSED))
    if message.startswith(protocol.FULL):
        return ServerUnavailableError(message.removeprefix(protocol.FULL))
    if message.startswith(protocol.FAILED):
        return ServerError(message.removeprefix(protocol.FAILED))
    return SequenceLostError(message)
