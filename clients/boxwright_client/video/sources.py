"""What a caller may give as a source of video, and its name, which holds no password."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from boxwright_client.errors import InvalidInputError

Location = str | os.PathLike[str] | int
Locations = Location | Iterable[Location] | Mapping[str, Location]

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_URL = re.compile(r"([a-z][a-z0-9+]*)://(.*)", re.IGNORECASE | re.DOTALL)
_WITH_QUERY = re.compile(r"(?:[^/]*@)?((?:[\w.-]+|\[[^]]*\])(?::\d+)?/[^?@]*)\?[^@]*=")
# Some cameras take it in the path.
_PASSWORD = re.compile(r"(password|passwd|pass|pwd)=[^&/]*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "url", "webcam"]
    address: str = field(repr=False)  # as FFmpeg opens it, with any password
    name: str


def parse_source(location: Location) -> Source:
    if isinstance(location, int) and not isinstance(location, bool) and location >= 0:
        return Source("webcam", str(location), f"camera {location}")
    if not isinstance(location, str | os.PathLike):
        raise InvalidInputError(
            f"a source is a path, a URL or a webcam's number from 0, not this {type(location).__name__}"
        )
    if isinstance(location, str) and (url := _URL.fullmatch(location.strip())):
        scheme = url[1].lower()
        name = f"{scheme}://{_without_secrets(url[2])}"
        if scheme not in SCHEMES:
            raise InvalidInputError(f"{name}: a video's URL starts with one of {', '.join(SCHEMES)}")
        return Source("url", scheme + url[0][len(scheme) :], name)
    # A name in another encoding could not be printed, or written as JSON.
    name = os.fsencode(location).decode(errors="replace")
    # Absolute, or FFmpeg would take the start of a name such as 12:30.mp4 for a protocol.
    return Source("file", str(Path(location).absolute()), name)


def _without_secrets(address: str) -> str:
    """People type passwords that hold @, / or ? without escaping them, before the host or in the query."""
    usual = _WITH_QUERY.match(address)
    return _PASSWORD.sub(r"\1=***", usual[1] if usual else address.rpartition("@")[2].partition("?")[0])


def name_sources(locations: Locations) -> dict[str, Source]:
    """Sources that would share a name, such as channels that differ only in their query, are numbered."""
    if isinstance(locations, Mapping):
        return {name: parse_source(location) for name, location in locations.items()}
    named: dict[str, Source] = {}
    is_one = isinstance(locations, str | bytes) or not isinstance(locations, Iterable)
    for source in map(parse_source, [locations] if is_one else locations):  # type: ignore[arg-type]
        name, copies = source.name, 1
        while name in named:
            copies += 1
            name = f"{source.name} ({copies})"
        named[name] = source
    return named
