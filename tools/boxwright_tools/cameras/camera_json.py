"""A camera's settings as the API shows and takes them.

No password goes out. What comes in can reach only the network: it names no file, device or variable.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node

from boxwright_client import InvalidInputError
from boxwright_client.class_filter import format_classes
from boxwright_client.counting import Line, Zone
from boxwright_client.video.cameras import Camera
from boxwright_client.video.sources import SCHEMES, parse_source, without_password
from boxwright_client.video.sources_file import parse_cameras
from boxwright_client.video.yaml_nodes import compose, entries

_MASK = "***"
_READ_ONLY = ("name", "health", "counts")
_NETWORK_URL = re.compile(rf"\s*({'|'.join(SCHEMES)})://[^\0-\x1f]+", re.IGNORECASE)
# It is one step of a route's path.
_NAME = re.compile(r"(?!\s|\.+$)[^/\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{1,100}(?<!\s)")


def written_settings(camera: Camera, node: Node) -> dict[str, Any]:
    """In one form, however the file has them. The address is as it was typed, with any password."""
    typed = {word: value.value for word, _, value in entries(node)} if isinstance(node, MappingNode) else {}
    ca = typed["ca"] if camera.source.ca else None
    return _settings_of(camera, (typed["url"] if typed else node.value).strip(), ca)


def shown_settings(written: Mapping[str, Any]) -> dict[str, Any]:
    return {"lines": {}, "zones": {}, "ignore": {}, **written, "url": _masked(written["url"])}


def settings_to_write(name: str, sent: object, written: Mapping[str, Any]) -> dict[str, Any]:
    """`written` is empty for a new camera."""
    if not isinstance(sent, dict):
        raise InvalidInputError('send a JSON object, such as {"url": "rtsp://camera/live"}')
    if not written and not _NAME.fullmatch(name):
        raise InvalidInputError(
            "a camera's name is 1 to 100 characters on one line. "
            "It cannot have a /, have a space at either end, or be only dots"
        )
    settings = {word: value for word, value in sent.items() if word not in _READ_ONLY and value is not None}
    url, ca = settings.pop("url", None), settings.pop("ca", None)
    if ca not in (None, written.get("ca")):
        raise InvalidInputError("`ca` names a file, so it can be set only in the YAML file")
    if written and url in (None, _masked(written["url"])):
        url = written["url"]
    elif not isinstance(url, str) or not _NETWORK_URL.fullmatch(url):
        raise InvalidInputError(
            f"{name} needs a url that starts with one of {', '.join(SCHEMES)}. "
            "A file or a webcam can be named only in the YAML file"
        )
    elif "${" in url:
        raise InvalidInputError("a ${VARIABLE} can be used only in the YAML file")
    elif _MASK in url:
        raise InvalidInputError(
            f"to change the address, type it whole, with the real text in place of {_MASK}"
        )
    else:
        parse_source(url)  # which refuses one with no host
    # The file's own reader checks the rest, so that both take the same.
    text = yaml.safe_dump({name: {"url": "rtsp://camera", **settings}}, sort_keys=False)
    try:
        (camera,) = parse_cameras(compose(text.encode()), Path()).values()
    except InvalidInputError as error:
        raise InvalidInputError(re.sub(r"^line \d+: ", "", str(error))) from None
    return _settings_of(camera, url.strip(), ca)


def _settings_of(camera: Camera, url: str, ca: str | None) -> dict[str, Any]:
    places = camera.places
    settings = {
        "url": url,
        "ca": ca,
        "insecure": camera.source.insecure or None,
        "model": camera.model,
        "max_fps": _plain(camera.max_fps),
        **camera.parameters,
        "size": places.size and [*places.size],
        "lines": _shapes(places.lines),
        "zones": _shapes(places.zones),
        "ignore": _shapes(places.ignore),
    }
    return _without_none(settings)


def _shapes(shapes: Mapping[str, Line | Zone]) -> dict[str, Any] | None:
    return {name: _shape(shape) for name, shape in shapes.items()} or None


def _shape(shape: Line | Zone) -> dict[str, Any]:
    alerts = {"linger_seconds": shape.linger_seconds, "crowd": shape.crowd} if isinstance(shape, Zone) else {}
    classes = format_classes(shape.classes) if shape.classes else None
    return _without_none({"points": [*map(_plain, shape.coordinates)], "classes": classes, **alerts})


def _plain(number: float | None) -> float | None:
    return int(number) if number is not None and number == int(number) else number


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {word: value for word, value in settings.items() if value is not None}


def _masked(typed: str) -> str:
    """A query may hold a token under any name, so it is hidden whole."""
    if not _NETWORK_URL.match(typed):
        return without_password(typed.partition("?")[0])
    source = parse_source(typed)
    shown = source.name.replace("://", f"://{_MASK}@", 1) if source.has_login else source.name
    return f"{shown}?{_MASK}" if "?" in source.address else shown
