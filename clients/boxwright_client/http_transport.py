"""KServe v2 over HTTP, with Triton's binary tensor extension.

`tritonclient.http` runs on gevent and cannot be shared between threads, so this uses urllib3.
"""

import base64
import json
import socket
import ssl
from contextlib import suppress
from contextvars import ContextVar
from http.client import BadStatusLine
from typing import Any
from urllib.parse import quote

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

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
from boxwright_client.transport import WORKER_DIED, Call, InputTensor, ModelConfig, Query, Reply

_HEADER_LENGTH = "Inference-Header-Content-Length"
_KEPT_CONNECTIONS = 64
_PROXY_ERRORS: dict[int, type[BoxwrightError]] = {
    413: InvalidInputError,
    **dict.fromkeys((429, 502, 503, 504), ServerUnavailableError),
}
_TRITON_ERRORS: dict[int, type[BoxwrightError]] = {
    **_PROXY_ERRORS,
    400: InvalidInputError,
    404: ModelNotFoundError,
}
# urllib3 passes nothing of a caller's on to the connection that it picks.
_CALL: ContextVar[Call] = ContextVar("call")


class _Connection(HTTPConnection):
    """Hangs up when its call is cancelled, which is the only way that HTTP has to tell the server."""

    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        _CALL.get().on_cancel(self._hang_up)
        super().send(data)

    def _hang_up(self) -> None:
        if sock := self.sock:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


class HttpTransport:
    def __init__(self, url: str, context: ssl.SSLContext | None, login: bytes) -> None:
        """`login` is USER:PASSWORD for a proxy in front of the server, or empty."""
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Basic {base64.b64encode(login).decode()}"} if login else {}
        self._pool = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS, retries=False, ssl_context=context)
        self._pool.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}

    def infer(self, query: Query, tensor: InputTensor, call: Call) -> Reply:
        header = _infer_header(query, tensor)
        body = call.on_sender(lambda: b"".join([header, *tensor.parts])) if tensor.region is None else header
        headers = {_HEADER_LENGTH: str(len(header))}
        reply, binary = self._send(f"{_model_path(query.model)}/infer", call, body, headers)
        outputs, start = {}, 0
        for output in reply["outputs"]:
            end = start + output.get("parameters", {}).get("binary_data_size", 0)
            outputs[output["name"]], start = binary[start:end], end
        shapes = {output["name"]: output["shape"] for output in reply["outputs"]}
        return Reply(reply["model_version"], outputs, shapes)

    def model_config(self, model: str, version: str, call: Call) -> ModelConfig:
        config, _ = self._send(f"{_model_path(model, version)}/config", call)
        parameters = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
        outputs = [output["name"] for output in config["output"]]
        versions = config.get("version_policy", {}).get("specific", {}).get("versions", ())
        return ModelConfig(config["max_batch_size"], outputs, parameters, list(map(str, versions)))

    def model_names(self, call: Call) -> set[str]:
        reply, _ = self._send("models/stats", call)
        return {model["name"] for model in reply["model_stats"]}

    def is_ready(self, call: Call) -> bool:
        return self._request("health/ready", call).status == 200

    def register_region(self, name: str, byte_size: int, call: Call) -> None:
        body = json.dumps({"key": f"/{name}", "offset": 0, "byte_size": byte_size}).encode()
        self._send(f"systemsharedmemory/region/{name}/register", call, body)

    def unregister_region(self, name: str, call: Call) -> None:
        self._send(f"systemsharedmemory/region/{name}/unregister", call, b"")

    def close(self) -> None:
        self._pool.clear()

    def _send(
        self, path: str, call: Call, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[Any, bytes]:
        """The JSON of the reply, and the bytes after it."""
        reply = self._request(path, call, body, headers)
        if reply.status != 200:
            raise _error(reply, self._url)
        if body is None and not reply.data.startswith(b"{"):  # the metrics port takes any route
            raise _not_triton(self._url)
        length = int(reply.headers.get(_HEADER_LENGTH, len(reply.data)))
        try:
            return json.loads(reply.data[:length] or b"{}"), reply.data[length:]
        except ValueError as error:
            raise _not_triton(self._url) from error

    def _request(
        self, path: str, call: Call, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        _CALL.set(call)
        method = "GET" if body is None else "POST"
        timeout = urllib3.Timeout(total=call.remaining_s, connect=call.timeout_s)
        try:
            return self._pool.request(
                method,
                f"{self._url}/v2/{path}",
                body,
                headers=self._headers | (headers or {}),
                timeout=timeout,
            )
        except urllib3.exceptions.ReadTimeoutError as error:
            raise RequestTimeoutError(str(error)) from error
        except urllib3.exceptions.HTTPError as error:
            if any(map(_is_http2, error.args)):
                raise WrongPortError(
                    "it speaks gRPC, not HTTP: use the HTTP port (usually 8000), or write grpc:// for http://"
                ) from error
            raise ServerUnavailableError(str(error.__cause__ or error)) from error
        finally:
            call.on_cancel(None)  # the connection is back in the pool


def _is_http2(cause: object) -> bool:
    """An HTTP/2 server opens with a SETTINGS frame: three bytes of length, then the type, 4."""
    return isinstance(cause, BadStatusLine) and cause.args[0][3:4] == "\x04"


def _not_triton(url: str) -> ServerError:
    return ServerError(f"{url} does not answer as Triton does; check the address")


def _model_path(model: str, version: str = "") -> str:
    return f"models/{quote(model, safe='')}" + (f"/versions/{version}" if version else "")


def _infer_header(query: Query, tensor: InputTensor) -> bytes:
    location: dict[str, object] = {"binary_data_size": tensor.byte_size}
    if tensor.region is not None:
        location = {"shared_memory_region": tensor.region, "shared_memory_byte_size": tensor.byte_size}
    request: dict[str, object] = {
        "parameters": {**query.parameters.to_wire(), "binary_data_output": True},
        "inputs": [
            {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "parameters": location}
        ],
    }
    if query.outputs:
        request["outputs"] = [{"name": name, "parameters": {"binary_data": True}} for name in query.outputs]
    return json.dumps(request).encode()


def _error(reply: urllib3.BaseHTTPResponse, url: str) -> BoxwrightError:
    try:
        message = reply.json()["error"]
        if reply.status == 503 and OVERLOADED in message:
            return OverloadedError(message)
        if WORKER_DIED.search(message):
            return ServerUnavailableError(message)
        return _TRITON_ERRORS.get(reply.status, ServerError)(message)
    except (ValueError, KeyError, TypeError):
        message = f"a proxy or another program at {url} answered {reply.status} {reply.reason}"
        return _PROXY_ERRORS.get(reply.status, ServerError)(message)
