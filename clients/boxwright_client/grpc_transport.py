"""KServe v2 over gRPC, on Triton's own message types."""

import threading
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from boxwright_client.errors import (
    OVERLOADED,
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
    WrongPortError,
)
from boxwright_client.transport import WORKER_DIED, Call, InputTensor, ModelConfig, Query, Reply, Tls

_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # By default gRPC waits up to two minutes before it tries a restarted server, and shares that wait
    # between channels.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # A name with several addresses, such as a headless Kubernetes service, is balanced request by request.
    ("grpc.lb_policy_name", "round_robin"),
)
# How long a stream that has sent its last request may take to end, before it is cancelled.
STREAM_END_S = 1.0
_LENGTH_DELIMITED = 2
_RAW_INPUT_TAG = bytes(
    [service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]
)
_ERROR_BY_CODE: dict[grpc.StatusCode, type[BoxwrightError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidInputError,
    grpc.StatusCode.NOT_FOUND: ModelNotFoundError,
    grpc.StatusCode.UNAVAILABLE: ServerUnavailableError,
    grpc.StatusCode.CANCELLED: ServerUnavailableError,  # by a server that is stopping
    grpc.StatusCode.DEADLINE_EXCEEDED: RequestTimeoutError,
}


class GrpcTransport:
    def __init__(self, address: str, tls: Tls | None) -> None:
        if tls is None:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        else:
            credentials = grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.certificate))
            self._channel = grpc.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        self._streams: set[Any] = set()
        self._stream_ended = threading.Condition()
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._infer = self._channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            response_deserializer=service_pb2.ModelInferResponse.FromString,
        )

    def infer(self, query: Query, tensor: InputTensor, call: Call) -> Reply:
        reply = _finish(self._infer, lambda: _infer_request(query, tensor), call)
        shapes = {output.name: output.shape for output in reply.outputs}
        return Reply(reply.model_version, dict(zip(shapes, reply.raw_output_contents, strict=True)), shapes)

    def open_stream(self, requests: Iterator[Any]) -> Any:
        """gRPC's own call, which iterates over the responses."""
        try:
            stream = self._stub.ModelStreamInfer(requests)
        except ValueError as error:
            raise BoxwrightError("the client is closed") from error
        self._streams.add(stream)
        stream.add_done_callback(self._forget)
        return stream

    def _forget(self, stream: Any) -> None:
        with self._stream_ended:
            self._streams.discard(stream)
            self._stream_ended.notify_all()

    def model_config(self, model: str, version: str, call: Call) -> ModelConfig:
        request = service_pb2.ModelConfigRequest(name=model, version=version)
        return read_model_config(_send(self._stub.ModelConfig, request, call).config)

    def model_names(self, call: Call) -> set[str]:
        reply = _send(self._stub.ModelStatistics, service_pb2.ModelStatisticsRequest(), call)
        return {model.name for model in reply.model_stats}

    def is_ready(self, call: Call) -> bool:
        return bool(_send(self._stub.ServerReady, service_pb2.ServerReadyRequest(), call).ready)

    def register_region(self, name: str, byte_size: int, call: Call) -> None:
        request = service_pb2.SystemSharedMemoryRegisterRequest(
            name=name, key=f"/{name}", byte_size=byte_size
        )
        _send(self._stub.SystemSharedMemoryRegister, request, call)

    def unregister_region(self, name: str, call: Call) -> None:
        request = service_pb2.SystemSharedMemoryUnregisterRequest(name=name)
        _send(self._stub.SystemSharedMemoryUnregister, request, call)

    def close(self) -> None:
        # Closing cancels the streams that are still ending, which can keep Triton from unloading their model.
        with self._stream_ended:
            self._stream_ended.wait_for(lambda: not self._streams, STREAM_END_S)
        self._channel.close()


def read_model_config(config: Any) -> ModelConfig:
    """From Triton's protobuf message."""
    parameters = {name: value.string_value for name, value in config.parameters.items()}
    outputs = [output.name for output in config.output]
    versions = list(map(str, config.version_policy.specific.versions))
    return ModelConfig(config.max_batch_size, outputs, parameters, versions)


def _read(path: str | PathLike[str] | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()


def set_parameters(request: Any, parameters: Mapping[str, float | int | str]) -> None:
    for name, value in parameters.items():
        if isinstance(value, str):
            request.parameters[name].string_param = value
        elif isinstance(value, bool):
            request.parameters[name].bool_param = value
        elif isinstance(value, int):
            request.parameters[name].int64_param = value
        else:
            request.parameters[name].double_param = value


def _infer_request(query: Query, tensor: InputTensor) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=query.model)
    set_parameters(request, query.parameters.to_wire())
    for name in query.outputs:
        request.outputs.add(name=name)
    described = request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
    if tensor.region is not None:
        described.parameters["shared_memory_region"].string_param = tensor.region
        described.parameters["shared_memory_byte_size"].int64_param = tensor.byte_size
        return bytes(request.SerializeToString())
    # Protobuf would copy the pictures three more times, holding the GIL, so their field is appended here.
    return b"".join([request.SerializeToString(), _RAW_INPUT_TAG, _varint(tensor.byte_size), *tensor.parts])


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _send(method: Any, request: Any, call: Call) -> Any:
    return _finish(method, lambda: request, call)


def _finish(method: Any, make_request: Callable[[], Any], call: Call) -> Any:
    try:
        if not call.cancellable:
            # Ctrl-C while gRPC starts a future can leave a channel that never answers or closes.
            return method(make_request(), call.remaining_s)
        pending = call.on_sender(lambda: method.future(make_request(), call.remaining_s))
        call.on_cancel(pending.cancel)
        # gRPC's own waits wake several times a second, which adds up over many slow requests.
        is_done = threading.Event()
        pending.add_done_callback(lambda _: is_done.set())
        is_done.wait()
        return pending.result()
    except (grpc.FutureCancelledError, ValueError) as error:  # ValueError: the channel is closed
        raise BoxwrightError("the request was cancelled, or the client closed") from error
    except grpc.RpcError as error:
        raise _error(error.code(), " ".join((error.details() or error.code().name).split())) from error


def _error(code: grpc.StatusCode, details: str) -> BoxwrightError:
    if code == grpc.StatusCode.UNAVAILABLE and OVERLOADED in details:
        return OverloadedError(details)
    if "protocol is restricted" in details:  # Triton calls this UNAVAILABLE, but waiting will not help
        return ServerError("the server keeps this route closed")
    if "http1.x server" in details:
        return WrongPortError(
            "it speaks HTTP, not gRPC: use the gRPC port (usually 8001), or put http:// before the address"
        )
    if "last error" in details and details.endswith("Socket closed"):  # without `serve`, there is no reply
        return ServerUnavailableError(f"it hung up, as Triton's HTTP port does on a gRPC client: {details}")
    if "RST_STREAM" in details:  # from a proxy whose server went away in the middle of a reply
        return ServerUnavailableError(details)
    if WORKER_DIED.search(details):
        return ServerUnavailableError(details)
    if details.endswith("status: 413"):
        return InvalidInputError("the request is larger than a proxy on the way allows (HTTP 413)")
    return _ERROR_BY_CODE.get(code, ServerError)(details)
