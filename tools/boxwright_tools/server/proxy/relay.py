"""Reads each request whole, checks it, and sends Triton a plain one in its place."""

import asyncio
import re
import zlib
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path

import msgspec
from aiohttp import StreamReader, hdrs, web
from aiohttp.http import HttpProcessingError

from boxwright.cancellations import Cancellations
from boxwright_tools.server.proxy import bodies
from boxwright_tools.server.proxy.bodies import HttpError
from boxwright_tools.server.proxy.upstream import UnreachableError, Upstream, UpstreamReply
from boxwright_tools.server.settings import KEY_HEADER

_JSON_LENGTH = "Inference-Header-Content-Length"
_PATH = re.compile(r"(/[\w.~%:@+=,-]*){1,8}", re.ASCII)
_HEADER = re.compile(r"[\w-]+:[!-~][ -~]*", re.ASCII)
_NUMBER = re.compile("[0-9]{1,12}")
_MODEL_ACTION = re.compile(
    r"(?P<model>/v2/models/[^/]+(/versions/\d+)?)/(?P<action>infer|generate(_stream)?)"
)
# These describe one connection or one body. Triton also copies a form's body onto its stack, inflates a
# compressed one with no limit, and aborts on a weight in Accept-Encoding that is out of range.
_NOT_PASSED_ON = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"),
        *("content-length", "content-type", "content-encoding", "accept-encoding", _JSON_LENGTH.lower()),
        KEY_HEADER,  # any local user can read the key, so it is for `serve`'s own connections alone
    }
)
_TRITONS_ROUTES = ("/v2", "/metrics")
_UPLOAD_TYPES = ("multipart/", "image/", "video/")
_JSON_START = re.compile(rb"\s*([{\[]|$)")
_USE_THE_GATEWAY = (
    "This port speaks Triton's own protocol. To upload a picture, run `boxwright web`, "
    "and send it to that port's /detect/NAME"
)
_BODIES_HELD = 4  # the most memory that all bodies take, as a multiple of the limit on one
_SMALL_BODY_BYTES = 1 << 20
_SILENCE_LIMIT_S = 60
_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS


class Relay:
    """An aiohttp handler for one of Triton's ports. Its own errors have the form of Triton's."""

    def __init__(
        self, triton: Upstream, max_body_bytes: int, cancellations: Cancellations, ready_file: Path
    ) -> None:
        self._cancellations = cancellations
        self._triton = triton
        self._ready_file = ready_file
        self._max_body_bytes = max_body_bytes
        self._held_bytes = 0

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        received = bytearray()
        try:
            return await self._answer(request, received)
        except HttpError as error:
            return _error(error.status, _with_advice(error, request, received))
        except UnreachableError:
            return _error(HTTPStatus.SERVICE_UNAVAILABLE, "Triton is starting again, or stopping")
        finally:
            self._held_bytes -= len(received)

    async def _answer(self, request: web.BaseRequest, received: bytearray) -> web.Response:
        path = request.rel_url.raw_path
        model = _inferring_model(request.method, path)
        headers = "".join(map(_header_line, request.raw_headers))
        number = 0
        if model and request.method == hdrs.METH_POST:
            await self._read(request, self._max_body_bytes, received)
            number = self._cancellations.new_number()
            stated_length = request.headers.get(_JSON_LENGTH)
            body, json_length, classified = _checked_inference(received, stated_length, number)
            headers += f"{_JSON_LENGTH}: {json_length}\r\n"
            if classified:
                await self._refuse_classified_bytes(model, classified, headers)
        elif path == "/v2/health/ready" and not self._ready_file.exists():
            raise HttpError("not every model is being served: see the server's log")
        else:
            await self._read(request, bodies.MAX_DESCRIPTION_BYTES, received)
            body = bodies.checked_json(bytes(received))

        def can_repeat() -> bool:
            """Whether it is safe to send again. A request in a sequence is not, and it lacks our number."""
            return request.method == hdrs.METH_GET or (number > 0 and b"%d" % number in body)

        try:
            reply = await self._triton.send(request.method, path, headers, body, can_repeat)
        except asyncio.CancelledError:
            if number:  # Triton does not notice that a connection has closed
                self._cancellations.cancel(number)
            raise
        if model and b'"sequence_id"' in reply.body and reply.status == HTTPStatus.OK:
            reply = _mended(reply)
        response = web.Response(status=reply.status, headers=reply.headers, body=reply.body)
        if model and request.headers.get(hdrs.ACCEPT_ENCODING, "identity") != "identity":
            response.enable_compression()
        return response

    async def _read(self, request: web.BaseRequest, limit: int, body: bytearray) -> None:
        """Chunks are joined and compression is undone, so the limit is on what Triton would hold."""
        _check_size(request.content_length or 0, limit)
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        content, inflater = request.content, _inflater(request.headers.get(hdrs.CONTENT_ENCODING, ""))
        try:
            while not content.at_eof():
                part = content.read_nowait() or await _next_part(content)
                if inflater:
                    part = b"" if inflater.eof else inflater.decompress(part, limit + 1 - len(body))
                body += part
                self._held_bytes += len(part)
                _check_size(len(body), limit)
                if len(body) > _SMALL_BODY_BYTES and self._held_bytes > _BODIES_HELD * self._max_body_bytes:
                    raise HttpError("too many large requests at once", HTTPStatus.SERVICE_UNAVAILABLE)
        except TimeoutError:
            raise HttpError("the rest of the body did not come", HTTPStatus.REQUEST_TIMEOUT) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError, zlib.error):
            raise HttpError("the body is cut short, or not encoded as its headers say") from None

    async def _refuse_classified_bytes(self, model: str, names: list[str], headers: str) -> None:
        """Triton would divide by the size of an element, which for BYTES is 0."""
        reply = await self._triton.send(hdrs.METH_GET, model, headers, b"", lambda: True)
        metadata = msgspec.json.decode(reply.body)
        if reply.status != HTTPStatus.OK:
            raise HttpError(metadata["error"], HTTPStatus(reply.status))
        numeric = {output["name"] for output in metadata["outputs"] if output["datatype"] != "BYTES"}
        if not numeric.issuperset(names):
            raise HttpError("only a model's numeric outputs can be asked for as classifications")


async def _next_part(content: StreamReader) -> bytes:
    """The next part of a body, with a time limit. `asyncio.wait_for` would start a task for each part."""
    timer = asyncio.get_running_loop().call_later(_SILENCE_LIMIT_S, content.set_exception, TimeoutError())
    try:
        return await content.readany()
    finally:
        timer.cancel()


@lru_cache(maxsize=256)
def _inferring_model(method: str, path: str) -> str | None:
    """The model's own route, if the path is its `infer`. Raises for what Triton is not to get."""
    if not (_PATH.fullmatch(path) and path.startswith(_TRITONS_ROUTES)):
        raise HttpError("Not Found", HTTPStatus.NOT_FOUND)
    if method not in (hdrs.METH_GET, hdrs.METH_POST):
        raise HttpError("Method Not Allowed", HTTPStatus.METHOD_NOT_ALLOWED)
    route = _MODEL_ACTION.fullmatch(path)
    if route and route["action"] != "infer":
        raise HttpError("the generate routes are closed: use infer", HTTPStatus.NOT_IMPLEMENTED)
    return route["model"] if route else None


@lru_cache(maxsize=256)
def _header_line(header: tuple[bytes, bytes]) -> str:
    """The header as a line for Triton, or "" if it is dropped. Triton would hang up on an odd one."""
    name, value = (part.decode("latin-1") for part in header)
    passes = name.lower() not in _NOT_PASSED_ON and _HEADER.fullmatch(f"{name}:{value}")
    return f"{name}: {value}\r\n" if passes else ""


def _inflater(encoding: str) -> "zlib._Decompress | None":
    if encoding in ("", "identity"):
        return None
    if encoding not in ("gzip", "deflate"):
        raise HttpError("Unsupported compression type", HTTPStatus.NOT_IMPLEMENTED)
    return zlib.decompressobj(_ZLIB_OR_GZIP)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        fix = "" if limit <= bodies.MAX_DESCRIPTION_BYTES else ": send less, or raise --max-http-bytes"
        raise HttpError(f"the body is over {limit:,} bytes{fix}", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _checked_inference(body: bytearray, stated: str | None, number: int) -> tuple[bytes, int, list[str]]:
    """The body for Triton, the length of its JSON, and the outputs that it wants as classifications."""
    if stated is not None and not (_NUMBER.fullmatch(stated) and int(stated) <= len(body)):
        raise HttpError(f"{_JSON_LENGTH} must be from 0 to {len(body)}, not {stated!r:.40}")
    length = len(body) if stated is None else int(stated)
    if not length:  # the whole body is one tensor
        return bytes(body), 0, []
    text, classified = bodies.checked_inference(body, length, number)
    whole = text if length == len(body) else b"".join([text, memoryview(body)[length:]])
    return whole, len(text), classified


def _mended(reply: UpstreamReply) -> UpstreamReply:
    length = int(reply.headers.get(_JSON_LENGTH, len(reply.body)))
    text = bodies.without_repeated_parameters(reply.body[:length])
    headers = reply.headers | ({_JSON_LENGTH: str(len(text))} if _JSON_LENGTH in reply.headers else {})
    return UpstreamReply(reply.status, headers, text + reply.body[length:])


def _with_advice(error: HttpError, request: web.BaseRequest, received: bytearray) -> str:
    """The error's message, with advice if the client seems to have taken this port for the gateway's."""
    is_too_large = error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    is_upload = _JSON_LENGTH not in request.headers and (
        request.content_type.startswith(_UPLOAD_TYPES)
        or not _JSON_START.match(received)
        or request.method == hdrs.METH_PUT
        or (is_too_large and not received)
    )
    is_lost = not request.path.startswith(_TRITONS_ROUTES)
    return f"{error}. {_USE_THE_GATEWAY}" if is_upload or is_lost else str(error)


def _error(status: HTTPStatus, message: str) -> web.Response:
    return web.Response(
        status=status, body=msgspec.json.encode({"error": message}), content_type="application/json"
    )
