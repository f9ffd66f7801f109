"""The picture in a request's body: a multipart file, JSON with Base64, or the file itself.

FastAPI would read a declared body whole before the route runs. Here it is read only when the route has room
for it, and only up to the limit.
"""

import asyncio
import codecs
import re
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import pybase64
from fastapi import HTTPException, Request
from pydantic import BaseModel, Field
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.types import Message

from boxwright_client.errors import InvalidInputError
from boxwright_tools.web.replies import FILE_SCHEMA, JSON

if TYPE_CHECKING:
    from python_multipart.multipart import MultipartCallbacks

UNNAMED = "upload"
# An upload that stalls would keep its place from the others.
SILENCE_S = 30.0

_MOST_PARTS = 16
_ADDRESS = re.compile(rb"\s*[a-zA-Z][a-zA-Z0-9+.-]{0,20}://")
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_NO_FETCHING = "the gateway never fetches a URL: download the picture, and send its bytes"
_HOW = "send a picture as in: curl -F image=@street.jpg"
_IN_QUERY = "parameters go in the query, as in ?score_threshold=0.4"


class FormUpload(BaseModel):
    """One file, as curl -F image=@street.jpg sends it."""

    image: str = Field(json_schema_extra={"format": "binary"})


class JsonUpload(BaseModel):
    """The "image" is Base64 or a data: URL, and "source" may name the picture."""

    image: str
    source: str = UNNAMED


# For the API's description, since FastAPI does not see the body.
BODY_CONTENT = {
    "multipart/form-data": {"schema": FormUpload.model_json_schema()},
    "application/octet-stream": {
        "schema": FILE_SCHEMA | {"description": "The file itself. Any image/* type will do too."}
    },
    JSON: {"schema": JsonUpload.model_json_schema()},
}


class Upload(NamedTuple):
    name: str
    data: bytes


class _FormPart(NamedTuple):
    disposition: dict[bytes, bytes]
    data: bytes


def refuse_large_body(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(
            413, f"the body is over the limit of {limit:,} bytes: send less, or raise --max-body-bytes"
        )


async def read_upload(request: Request, limit: int) -> Upload:
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise HTTPException(415, f"the body is compressed with {encoding!r:.40}: send it as it is")
    request = _capped(request, limit)
    content_type = request.headers.get("content-type", "")
    media_type = content_type.partition(";")[0].strip().lower()
    if media_type == "multipart/form-data":
        return _from_form(await _form_parts(request, content_type))
    body = b"".join([chunk async for chunk in request.stream()])
    if not body:
        raise InvalidInputError(f"the request has no body: {_HOW}")
    # curl calls every body a form, and `fetch` calls every string text. No picture starts with a brace.
    if media_type == JSON or body[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        return _from_json(body)
    if _ADDRESS.match(body):
        raise InvalidInputError(_NO_FETCHING)
    # Every format has zero bytes, and `curl -d @FILE` drops them.
    if media_type == "application/x-www-form-urlencoded" and b"\0" not in body:
        raise InvalidInputError(f"the body is text, or a file that curl's -d has stripped: {_HOW}")
    return Upload(UNNAMED, body)


def _capped(request: Request, limit: int) -> Request:
    """The same request, with limits on silence and on size, which a chunked body does not state."""
    loop, reading = asyncio.get_running_loop(), asyncio.current_task()
    assert reading is not None
    received, stalled = 0, False

    def give_up() -> None:
        nonlocal stalled
        stalled = True
        reading.cancel()

    async def receive() -> Message:
        nonlocal received
        # A bare timer, since AnyIO's timeout is slow and Python 3.10 has no asyncio.timeout.
        timer = loop.call_later(SILENCE_S, give_up)
        try:
            message = await request.receive()
        except asyncio.CancelledError:
            if not stalled:
                raise
            raise HTTPException(
                408, f"the upload stalled for {SILENCE_S:g} s", {"Connection": "close"}
            ) from None
        finally:
            timer.cancel()
        received += len(message.get("body", b""))
        refuse_large_body(received, limit)
        return message

    return Request(request.scope, receive)


def _from_form(parts: list[_FormPart]) -> Upload:
    files = []
    for options, data in parts:
        if b"filename" in options:
            files.append(Upload(_header_text(options[b"filename"]) or UNNAMED, data))
        elif _ADDRESS.match(data):
            raise InvalidInputError(_NO_FETCHING)
        else:
            name = _header_text(options.get(b"name", b""))
            advice = _HOW if name in ("image", "file") else _IN_QUERY
            raise InvalidInputError(f"the form's field {name!r:.80} is text, not a file: {advice}")
    if len(files) != 1:
        raise InvalidInputError(f"the multipart form has {len(files)} whole files, and a request takes one")
    return files[0]


async def _form_parts(request: Request, content_type: str) -> list[_FormPart]:
    """Starlette's own forms are slower, and put large files on disk."""
    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise InvalidInputError("the Content-Type of a multipart form must give its boundary")
    parts: list[_FormPart] = []
    name, value, headers = bytearray(), bytearray(), dict[bytes, bytes]()
    content = bytearray()

    def end_header() -> None:
        headers[bytes(name.lower())] = bytes(value)
        del name[:], value[:]

    def end_part() -> None:
        _, disposition = parse_options_header(headers.pop(b"content-disposition", b""))
        parts.append(_FormPart(disposition, bytes(content)))
        content.clear()
        if len(parts) > _MOST_PARTS:
            raise InvalidInputError(f"the form has over {_MOST_PARTS} parts, and a request takes one file")

    callbacks: MultipartCallbacks = {
        "on_header_field": lambda data, start, end: name.extend(data[start:end]),
        "on_header_value": lambda data, start, end: value.extend(data[start:end]),
        "on_header_end": end_header,
        "on_part_data": lambda data, start, end: content.extend(memoryview(data)[start:end]),
        "on_part_end": end_part,
    }
    try:
        parser = MultipartParser(boundary, callbacks)
        async for chunk in request.stream():
            parser.write(chunk)
    except FormParserError as error:
        raise InvalidInputError(f"the body is not a valid multipart form: {_HOW}") from error
    return parts


def _header_text(value: bytes) -> str:
    """Windows' curl sends a file's name in the system's code page."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def _from_json(body: bytes) -> Upload:
    try:
        fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"the body is not valid JSON: {error}") from error
    if isinstance(fields, dict) and "url" in fields:
        raise InvalidInputError(_NO_FETCHING)
    if not isinstance(fields, dict) or not isinstance(fields.get("image"), str):
        raise InvalidInputError('the JSON must be an object whose "image" is Base64 text or a data: URL')
    text, name = fields.pop("image"), fields.pop("source", UNNAMED)
    if fields:
        raise InvalidInputError(f"the JSON has the unknown key {next(iter(fields))!r:.80}: {_IN_QUERY}")
    if not isinstance(name, str):
        raise InvalidInputError('"source" must be text: the name that the answer gives the picture')
    return Upload(name, _from_base64(text))


def _from_base64(text: str) -> bytes:
    """In either alphabet, with or without line breaks and padding."""
    prefix = _DATA_URL.match(text)
    digits = text[prefix.end() if prefix else 0 :].encode(errors="replace")
    if _ADDRESS.match(digits):
        raise InvalidInputError(_NO_FETCHING)
    with suppress(ValueError):  # most is plain, and is read in one quick pass
        return pybase64.b64decode(digits, validate=True)
    digits = digits.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n")
    try:
        return pybase64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InvalidInputError(f'"image" is neither Base64 nor a data: URL in Base64: {error}') from error
