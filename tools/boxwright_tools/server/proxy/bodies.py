"""Checks what Triton takes on trust in a request's JSON, and mends the JSON of its replies.

Triton gets the JSON as it is written again here, so that it cannot read a repeated key in another way.
"""

import math
import re
from functools import lru_cache
from http import HTTPStatus
from typing import Annotated

import msgspec
from msgspec import UNSET, Raw, UnsetType

# The limit on all but the tensors' values. Triton's time grows with the square of the number of keys.
MAX_DESCRIPTION_BYTES = 64 << 10
_MAX_OBJECTS = 4096
_MAX_ELEMENTS = 1 << 40
_ABSENT = Raw()
_REPEATED_SEQUENCE = re.compile(
    rb'("sequence_id":("(?:[^"\\]|\\.)*"|\d+),"sequence_start":\w+,"sequence_end":\w+)(?:,\1)+'
)


class HttpError(Exception):
    """The proxy answers the request itself, with this message and status."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class _Input(msgspec.Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: Raw
    parameters: Raw = _ABSENT
    data: Raw = _ABSENT


class _InferRequest(msgspec.Struct, omit_defaults=True):
    inputs: list[_Input]
    id: str | UnsetType = UNSET
    parameters: Raw = _ABSENT
    outputs: Raw = _ABSENT


class _OutputParameters(msgspec.Struct):
    classification: int = 0


class RequestedOutput(msgspec.Struct):
    name: str
    parameters: _OutputParameters = msgspec.field(default_factory=_OutputParameters)


_decode_request = msgspec.json.Decoder(_InferRequest).decode
_decode_shape = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0)]]).decode
_decode_outputs = msgspec.json.Decoder(list[RequestedOutput]).decode


def checked_inference(body: bytearray, length: int, number: int) -> tuple[bytes, list[str]]:
    """The JSON that a body starts with, and the outputs that it wants as classifications.

    A request that is in no sequence gets `number` as its id, by which it can be cancelled.
    """
    try:
        if length > MAX_DESCRIPTION_BYTES:
            _limit_objects(body, length)
        request = _decode_request(memoryview(body)[:length])
        _limit_description(request)
        for tensor in request.inputs:
            _check_shape(tensor)
        request.parameters = _numbered(bytes(request.parameters) or b"{}", number)
        classified: list[str] = []
        if request.outputs:
            request.outputs, classified = _checked_outputs(bytes(request.outputs))
        return msgspec.json.encode(request), classified
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise _unreadable(error) from None


def checked_json(text: bytes) -> bytes:
    """Checks the body of any route but inference, and gives it without repeated keys."""
    try:
        return _without_repeats(text) if text else text
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise _unreadable(error) from None


def without_repeated_parameters(reply: bytes) -> bytes:
    """An ensemble's reply has the `sequence_*` parameters once for each step that gave it an output."""
    head, outputs, rest = reply.partition(b',"outputs":[')
    return _REPEATED_SEQUENCE.sub(rb"\1", head) + outputs + rest


def _numbered(parameters: bytes, number: int) -> Raw:
    if not parameters.startswith(b"{") or b'"sequence_' in parameters:
        return Raw(parameters)
    rest = parameters[1:].lstrip()
    return Raw(b'{"sequence_id":%d%b%b' % (number, b"" if rest == b"}" else b",", rest))


@lru_cache(maxsize=32)
def _checked_outputs(text: bytes) -> tuple[Raw, list[str]]:
    """Cached, since a client asks for the same outputs again and again."""
    outputs = Raw(_without_repeats(text))
    return outputs, [each.name for each in _decode_outputs(outputs) if each.parameters.classification]


def _without_repeats(text: bytes) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(text))


def _unreadable(error: Exception) -> HttpError:
    # Triton's parser recurses with no limit. Ours gives up long before Triton's stack would.
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.200}"
    return HttpError(f"failed to parse the request's JSON: {cause}")


def _limit_objects(body: bytearray, length: int) -> None:
    """Limits the JSON's objects before it is parsed, since each takes many times its length in memory."""
    position = 0
    for _ in range(_MAX_OBJECTS):
        position = body.find(b"{", position, length) + 1
        if not position:
            return
    raise HttpError(f"the request's JSON has over {_MAX_OBJECTS} braces: send tensors as binary data")


def _limit_description(request: _InferRequest) -> None:
    size = len(request.id or "") + len(request.parameters) + len(request.outputs)
    for tensor in request.inputs:
        size += len(tensor.name) + len(tensor.datatype) + len(tensor.shape) + len(tensor.parameters)
    if size > MAX_DESCRIPTION_BYTES:
        raise HttpError(
            f"the request's names, shapes and parameters take over {MAX_DESCRIPTION_BYTES:,} bytes"
        )


def _check_shape(tensor: _Input) -> None:
    """Triton allocates what a shape says before it counts the values, and its products overflow."""
    shape = _decode_shape(tensor.shape)
    if math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise HttpError(f"input {tensor.name!r:.100} has an impossible shape: {shape!s:.100}")
    # A value and its comma take two bytes at least.
    if tensor.data and 2 * math.prod(shape) > len(tensor.data):
        raise HttpError(f"input {tensor.name!r:.100} has too few values for its shape {shape!s:.100}")
