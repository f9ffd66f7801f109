"""What a caller may give as a source of video: its address for FFmpeg, and its name, without a password."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from boxwright_client.errors import InvalidInputError

SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_URL = re.compile(r"([a-z][a-z0-9+]*)://(.*)", re.IGNORECASE | re.DOTALL)
_WEBCAM = re.compile(r"(?:/dev/video)?([0-9]{1,3})")
_CREDENTIALS = re.compile(r".*:.*@", re.DOTALL)
_HOST = re.compile(r"(?P<name>[\w.-]+|\[[^]]*\])(?P<port>:\d+)?(?P<after>[/?]|$)")
_NUMBERED_HOST = re.compile(r"\d+(\.\d+){3}|\[.*|localhost")
_IN_QUERY = re.compile(r"/.*\?.*=", re.DOTALL)
# Some cameras take it in the path.
_PASSWORD = re.compile(r"(password|passwd|pass|pwd)=[^&/]*", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{([^}]*)(\}?)")
# FFmpeg keeps only 127 characters of an RTSP login, so no more is escaped than must be.
_PLAIN_IN_LOGIN = ":!$&'()*,;="


@dataclass(frozen=True)
class Source:
    kind: Literal["file", "url", "webcam"]
    address: str = field(repr=False)  # as FFmpeg opens it, with any password
    name: str
    ca: Path | None = None  # the certificates to trust, in place of the system's
    insecure: bool = False  # whether any certificate will do

    @property
    def has_login(self) -> bool:
        """Before its host."""
        return self.kind == "url" and "@" in self.address.split("/")[2]

    @property
    def has_password(self) -> bool:
        return self.has_login or (self.kind == "url" and bool(_PASSWORD.search(self.address)))

    @property
    def uses_tls(self) -> bool:
        return self.address.startswith(("rtsps:", "rtmps:", "https:"))


Location = str | os.PathLike[str] | int | Source
Locations = Location | Iterable[Location] | Mapping[str, Location]


def parse_source(
    location: Location, ca: str | os.PathLike[str] | None = None, insecure: bool = False
) -> Source:
    if isinstance(location, Source):
        return location
    if isinstance(location, int) and not isinstance(location, bool) and location >= 0:
        return Source("webcam", str(location), f"camera {location}")
    if not isinstance(location, str | os.PathLike):
        raise InvalidInputError(
            f"a source is a path, a URL or a webcam's number from 0, not this {type(location).__name__}"
        )
    if isinstance(location, str) and (url := _URL.fullmatch(location.strip())):
        scheme, (login, place) = url[1].lower(), _split_login(url[2])
        path, mark, query = place.partition("?")
        name = f"{scheme}://" + _PASSWORD.sub(r"\1=***", path)
        if scheme not in SCHEMES:
            raise InvalidInputError(f"{name}: a video's URL starts with one of {', '.join(SCHEMES)}")
        if path[:1] in ("", "/", ":"):
            raise InvalidInputError(f"its address has no host: write {scheme}://HOST/PATH")
        if ca is not None and insecure:
            raise InvalidInputError("give a camera either `ca` or `insecure`, not both")
        query = _PASSWORD.sub(lambda password: password[0].replace("#", "%23"), query)
        address = f"{scheme}://{_escape_typed(login)}{path}{mark}{query}"
        return Source("url", address, name, None if ca is None else checked_ca(Path(ca)), insecure)
    # A name in another encoding could not be printed, or written as JSON.
    name = os.fsencode(location).decode(errors="replace")
    # Absolute, or FFmpeg would take the start of a name such as 12:30.mp4 for a protocol.
    return Source("file", str(Path(location).absolute()), name)


def live_source(word: str, ca: str | os.PathLike[str] | None = None, insecure: bool = False) -> Source | None:
    """None unless the word is a URL, or names a webcam."""
    if webcam := _WEBCAM.fullmatch(word):
        return parse_source(int(webcam[1]))
    return parse_source(word, ca, insecure) if _URL.match(word.lstrip()) else None


def without_password(word: str) -> str:
    """For a message about a word that may be a mistyped URL."""
    return _CREDENTIALS.sub("...@", word)


def with_escaped_login(text: str) -> str:
    """Any URL, with its password escaped if it was typed with signs such as # or @."""
    if not (url := _URL.fullmatch(text.strip())):
        return text
    login, place = _split_login(url[2])
    return f"{url[1].lower()}://{_escape_typed(login)}{place}"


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


def expand_variables(text: str) -> str:
    """Replaces each ${NAME} in an address. A user name or password from one is taken literally."""
    for variable in _VARIABLE.finditer(text):
        if not variable[2] or not variable[1].isidentifier():
            raise InvalidInputError("write a variable as ${NAME}")
        if variable[1] not in os.environ:
            raise InvalidInputError(f"the environment has no variable {variable[1]}")

    def value(variable: re.Match[str]) -> str:
        # A secret that was saved in a file often brings that file's last line break.
        return os.environ[variable[1]].rstrip("\r\n")

    def expand_field(text: str) -> str:
        """Any other field's value may be a token that is escaped already, or several fields."""
        is_password = _PASSWORD.search(text)
        return _VARIABLE.sub(lambda each: _escape(value(each), "") if is_password else value(each), text)

    start, separator, rest = text.partition("://")
    if not separator:
        return _VARIABLE.sub(value, text)
    # The parts are found first, so that nothing in a value can move them.
    blanked = _VARIABLE.sub(lambda variable: "x" * len(variable[0]), rest)
    login_length = len(_split_login(blanked)[0])
    login, (path, mark, query) = rest[:login_length], rest[login_length:].partition("?")
    if _VARIABLE.search(login):
        typed = map(_escape_part, _VARIABLE.split(login[:-1])[::3])
        values = [_escape(value(variable)) for variable in _VARIABLE.finditer(login)]
        login = "".join(before + after for before, after in zip(typed, [*values, "@"], strict=True))
    query = "&".join(map(expand_field, query.split("&")))
    return _VARIABLE.sub(value, f"{start}://") + login + _VARIABLE.sub(value, path) + mark + query


def _split_login(text: str) -> tuple[str, str]:
    """What follows a URL's scheme, as its login with the closing @, and the rest.

    People type passwords that hold @, / or ? without escaping them, and a path or a query may hold @ too.
    So the login ends before whatever looks most like a host. Among equals, the longest shows least.
    """
    starts = [0, *(at.end() for at in re.finditer("@", text))]

    def likeness(start: int) -> tuple[int, int]:
        login, host = text[:start], _HOST.match(text, start)
        is_path = "/" in login.partition(":")[0]
        if not host or is_path or (_IN_QUERY.search(login) and host["after"] != "/"):
            return -1, start
        if _NUMBERED_HOST.fullmatch(host["name"]):
            return 2, start
        # At the very start, what looks like a port may be the first digits of a password.
        is_likely = "." in host["name"] or (start and host["port"])
        return int(bool(is_likely) and host["after"] != "?"), start

    start = max(starts, key=likeness)
    return text[:start], text[start:]


def _escape_typed(login: str) -> str:
    user, colon, password = login.removesuffix("@").partition(":")
    return login and f"{_escape_part(user)}{colon}{_escape_part(password)}@"


def _escape_part(typed: str) -> str:
    """It is taken to be escaped already only if a program could have escaped it so: none writes A as %41."""
    decoded = unquote(typed, errors="replace")
    is_escaped = not (
        re.search(r"[#?/@]|%(?![0-9a-f]{2})|%(3\d|[46][1-9a-f]|[57][0-9a])", typed, re.IGNORECASE)
        or re.search(r"[\0-\x1f\ufffd]", decoded)
    )
    return _escape(decoded if is_escaped else typed)


def _escape(text: str, plain: str = _PLAIN_IN_LOGIN) -> str:
    return quote(text, plain, errors="surrogateescape")


def checked_ca(path: Path) -> Path:
    """FFmpeg would only say that the camera's certificate is bad."""
    try:
        ssl.create_default_context(cafile=path)
    except ssl.SSLError:
        raise InvalidInputError(f"{path} holds no certificate in PEM format") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    return path.absolute()
