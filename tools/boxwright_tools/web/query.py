"""What a request asks for, from its query and its Accept header."""

from contextlib import suppress
from typing import NamedTuple

from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from boxwright_client.contract import Parameters, parse_parameters
from boxwright_client.errors import InvalidInputError
from boxwright_tools.web.replies import JSON

MEDIA_TYPES = {"json": JSON, "jpeg": "image/jpeg", "png": "image/png"}

_NAMES = (*Parameters._fields, "masks", "format")
_FORMAT_BY_RANGE = {media: name for name, media in MEDIA_TYPES.items()} | {"image/*": "jpeg", "*/*": "json"}
_FORMATS = {name: name for name in MEDIA_TYPES} | {"jpg": "jpeg"}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Query(NamedTuple):
    parameters: Parameters
    masks: bool
    format: str  # a key of MEDIA_TYPES


def read_query(request: Request) -> Query:
    given: dict[str, str] = {}
    for name in request.query_params:
        if name not in _NAMES:
            raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {', '.join(_NAMES)}")
        values = request.query_params.getlist(name)
        # HTTP libraries write a list by repeating its name.
        if len(values) > 1 and name != "classes":
            raise InvalidInputError(f"{name} is given {len(values)} times")
        given[name] = ",".join(values)
    masks = given.pop("masks", "true").lower()
    if masks not in _TRUTHS:
        raise InvalidInputError(f"masks must be true or false, not {masks!r:.80}")
    chosen = given.pop("format", "").lower() or _accepted_format(request.headers.get("accept", ""))
    if chosen not in _FORMATS:
        raise InvalidInputError(f"format must be one of {', '.join(MEDIA_TYPES)}, not {chosen!r:.80}")
    typed = {name: text if name == "classes" else _number(text) for name, text in given.items()}
    return Query(parse_parameters(typed), _TRUTHS[masks], _FORMATS[chosen])


def _number(text: str) -> int | float | str:
    """Other text stays as it is, for the contract to say what it should have been."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _accepted_format(accept: str) -> str:
    """The most wanted. Among equals, a named type beats a wildcard, and then the first wins."""
    best, best_rank = "json", (0.0, True)
    for entry in accept.lower().split(","):
        media_type, options = parse_options_header(entry.strip())
        media_range, quality = (
            media_type.decode("latin-1"),
            _number(options.get(b"q", b"1").decode("latin-1")),
        )
        if media_range in _FORMAT_BY_RANGE and not isinstance(quality, str):
            rank = (quality, "*" not in media_range)
            if rank > best_rank:
                best, best_rank = _FORMAT_BY_RANGE[media_range], rank
    return best
