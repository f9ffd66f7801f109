"""What a request asks for, from its query and its Accept header. The contract declares the parameters.

They are not arguments of the route, since FastAPI would inspect each of them again for every upload.
"""

from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter
from python_multipart.multipart import parse_options_header
from starlette.datastructures import QueryParams

from boxwright_client.contract import PARAMETER_RULES, ParameterRule, Parameters, parse_parameters
from boxwright_client.errors import InvalidInputError
from boxwright_tools.web.replies import JSON

MEDIA_TYPES = {"json": JSON, "jpeg": "image/jpeg", "png": "image/png"}

_FORMAT_BY_RANGE = {media: name for name, media in MEDIA_TYPES.items()} | {"image/*": "jpeg", "*/*": "json"}
_FORMATS = {name: name for name in MEDIA_TYPES} | {"jpg": "jpeg"}
_RULES = PARAMETER_RULES | {
    "masks": ParameterRule("Whether a segmenter gives its masks.", kind=bool, default=True),
    "format": ParameterRule("jpeg and png give the drawn picture. So does an Accept header.", kind=str),
}


class UploadQuery(NamedTuple):
    parameters: Parameters
    masks: bool
    format: str  # a key of MEDIA_TYPES


def described_parameters() -> list[dict[str, object]]:
    """The query's part of the API's description."""
    described: list[dict[str, object]] = []
    for name, rule in _RULES.items():
        schema = TypeAdapter(rule.kind).json_schema()
        if rule.usual_value is not None:
            schema["default"] = rule.usual_value
        if rule.limits:
            allowed = rule.limits if rule.default is None else (*rule.limits, rule.default)
            schema |= {"minimum": min(allowed), "maximum": max(allowed)}
        if name == "format":
            schema["enum"] = list(MEDIA_TYPES)
        described.append({"name": name, "in": "query", "description": rule.description, "schema": schema})
    return described


@lru_cache(maxsize=32)  # most callers send the same again and again
def read_query(query_string: bytes, accept: str) -> UploadQuery:
    query = QueryParams(query_string)
    given = {name: _value(name, query.getlist(name)) for name in query}
    masks = _RULES["masks"].checked("masks", given.pop("masks", True))
    chosen = given.pop("format", "").lower() or _accepted_format(accept)
    if chosen not in _FORMATS:
        raise InvalidInputError(f"format must be one of {', '.join(MEDIA_TYPES)}, not {chosen!r:.80}")
    return UploadQuery(parse_parameters(given), masks, _FORMATS[chosen])


def _value(name: str, texts: list[str]) -> Any:
    if name not in _RULES:
        raise InvalidInputError(f"unknown parameter {name!r:.80}; the parameters are {', '.join(_RULES)}")
    # HTTP libraries write a list by repeating its name.
    if len(texts) > 1 and not _RULES[name].parse_list:
        raise InvalidInputError(f"{name} is given {len(texts)} times")
    return _converter(_RULES[name].kind).validate_python(",".join(texts))


@lru_cache
def _converter(kind: type) -> TypeAdapter[Any]:
    """Text that does not convert stays text, so that the contract refuses it in the server's own words."""
    wanted: Any = (int | float if kind in (int, float) else kind) | str
    in_order: Any = Annotated[wanted, Field(union_mode="left_to_right")]
    return TypeAdapter(str) if kind is str else TypeAdapter(in_order)


def _accepted_format(accept: str) -> str:
    """The most wanted. Among equals, a named type beats a wildcard, and then the first wins."""
    best, best_rank = "json", (0.0, True)
    for entry in accept.lower().split(","):
        media_type, options = parse_options_header(entry.strip())
        media_range = media_type.decode("latin-1")
        with suppress(ValueError):
            rank = (float(options.get(b"q", b"1")), "*" not in media_range)
            if media_range in _FORMAT_BY_RANGE and rank > best_rank:
                best, best_rank = _FORMAT_BY_RANGE[media_range], rank
    return best
