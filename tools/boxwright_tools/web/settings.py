"""Who may use the gateway, and how much they may send. Light enough for `--help`."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from boxwright_client.errors import InvalidInputError

API_KEY_VARIABLE = "BOXWRIGHT_API_KEY"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080
DEFAULT_MAX_BODY_BYTES = 64_000_000
ANY = "*"
# Further requests wait unread, so memory does not grow with the number of callers.
MOST_UPLOADS = 64

_CORES_FOR_A_WORKER, _MOST_DEFAULT_WORKERS = 3, 5
_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class GatewaySettings:
    api_key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()  # besides localhost and IP addresses
    origins: tuple[str, ...] = ()  # besides the gateway's own
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    font: Path | None = None
    samples: tuple[Path, ...] = ()  # pictures that the page offers
    workers: int = 1  # processes, among which the limits on uploads and drawings are divided


def default_workers() -> int:
    """The server often shares the cores. Windows cannot pass a connection to another process in this way."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores // _CORES_FOR_A_WORKER, _MOST_DEFAULT_WORKERS)) if os.name == "posix" else 1


def api_key_from_environment() -> str | None:
    """An empty one is refused, so that a secret which failed to arrive does not leave the gateway open."""
    if API_KEY_VARIABLE not in os.environ:
        return None
    key = os.environ[API_KEY_VARIABLE].strip()
    if not re.fullmatch("[!-~]+", key):
        fault = "has spaces or characters beyond ASCII, which a header cannot carry" if key else "is empty"
        raise InvalidInputError(f"{API_KEY_VARIABLE} {fault}: give it a key, or unset it")
    return key


def checked_origin(text: str) -> str:
    """As a browser writes it: in lower case, with no usual port and no last slash."""
    if text == ANY:
        return text
    wrong = InvalidInputError(f"{text!r} is not an origin: write SCHEME://HOST[:PORT], with no path or *")
    try:
        parts = urlsplit(text.strip().lower())
        port = parts.port
    except ValueError as error:
        raise wrong from error
    if not (parts.scheme and parts.hostname) or parts.path.strip("/") or parts.query or ANY in text:
        raise wrong
    usual = port is not None and port == _USUAL_PORTS.get(parts.scheme)
    return f"{parts.scheme}://{parts.netloc.rpartition(':')[0] if usual else parts.netloc}"


def checked_host(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+", text, re.ASCII):
        raise InvalidInputError(f"{text!r} is not a host's name: write it with no scheme or port")
    return text.lower().rstrip(".")
