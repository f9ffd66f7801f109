"""The file of cameras, and the changes that are saved to it.

A slip can put a password anywhere in it, so messages give line numbers, and quote only plain names.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from boxwright_client.class_filter import format_classes, parse_classes
from boxwright_client.contract import PARAMETER_RULES
from boxwright_client.counting import Line, Zone
from boxwright_client.errors import InvalidInputError
from boxwright_client.video.cameras import Camera
from boxwright_client.video.sources import (
    Source,
    expand_variables,
    live_source,
    parse_source,
    without_password,
)

_MOST_BYTES = 1_000_000
_EXAMPLE = "as in door: {url: rtsp://camera/live}"
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)

_Reader = Callable[[Node], Any]


class _LocatedError(InvalidInputError):
    """Its message starts with a line number."""


class SourcesFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._settled = self._latest = self._content()
        self.cameras = self._parse(self._settled)

    def saved_change(self) -> dict[str, Camera] | None:
        """The cameras, once two looks in a row have found the same new content: an editor saves in steps.

        A bad edit raises, once.
        """
        earlier, self._latest = self._latest, self._content()
        if self._latest != earlier or self._latest == self._settled:
            return None
        self._settled = self._latest
        return self._parse(self._settled)

    def _content(self) -> bytes | str:
        """Or why there is none. It is read whole, since a file that is swapped may keep its time and size."""
        try:
            with self.path.open("rb") as file:
                return file.read(_MOST_BYTES + 1)
        except OSError as error:
            return f"cannot read it: {error.strerror}"

    def _parse(self, content: bytes | str) -> dict[str, Camera]:
        try:
            if isinstance(content, str):
                raise InvalidInputError(content)
            return parse_cameras(_document(content), self.path.parent)
        except InvalidInputError as error:
            raise InvalidInputError(f"{without_password(str(self.path))}: {error}") from None


def _document(content: bytes) -> Node:
    """As nodes, which know their lines, keep duplicate keys, and leave names like `no` and `01` as text."""
    if len(content) > _MOST_BYTES:
        raise InvalidInputError(f"it is larger than {_MOST_BYTES:,} bytes")
    try:
        document: Node | None = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else "check indents and quotes"
        raise InvalidInputError(f"line {mark.line + 1 if mark else 1}: this is not YAML; {hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise InvalidInputError("it is not YAML text; save it as UTF-8") from None
    if document is None:
        raise InvalidInputError("it is empty; write {} to have no cameras")
    return document


def parse_cameras(document: Node, folder: Path) -> dict[str, Camera]:
    """From a mapping of names to cameras. Paths are relative to `folder`."""
    cameras = {}
    for name, key, node in _entries(document, f"the file must give each camera a name, {_EXAMPLE}"):
        nodes = _settings(name, node, "url", ("url", *_CAMERA_READERS))
        if not isinstance(url := nodes.pop("url", None), ScalarNode) or not url.value.strip():
            raise _wrong(key, f"{name} needs a url, {_EXAMPLE}")
        settings = _read(nodes, _CAMERA_READERS)
        ca_file = folder / os.path.expanduser(settings.pop("ca")) if "ca" in settings else None  # noqa: PTH111
        source = _source(name, url, folder, ca_file, settings.pop("insecure", False))
        with _located(key, name):
            cameras[name] = Camera(source, **settings)
    return cameras


def split_numbers(text: str) -> list[str]:
    """With or without spaces, and brackets around each point."""
    return re.split(r"\s*[,;]\s*|\s+", re.sub(r"[()\[\]]", " ", text).strip())


def _entries(node: Node, otherwise: str = "") -> Iterator[tuple[str, Node, Node]]:
    if not isinstance(node, MappingNode):
        raise _wrong(node, otherwise)
    names = set()
    for key, value in node.value:
        name = key.value.strip() if isinstance(key, ScalarNode) else ""
        if not name or re.search(r"://|:.*@", name):
            raise _wrong(key, "a name is missing here, or the space after its colon")
        if name in names:
            raise _wrong(key, f"{name} is there twice")
        names.add(name)
        yield name, key, value


def _settings(name: str, node: Node, main: str, known: Sequence[str]) -> dict[str, Node]:
    """The main setting may stand alone, in place of the mapping. One that has no value is left out."""
    if not isinstance(node, MappingNode):
        return {main: node}
    settings = {}
    for word, key, value in _entries(node):
        if word not in known:
            raise _wrong(key, f"{name} can have {', '.join(known)}, but not {word!r:.40}")
        if value.value not in ("", "~", "null"):
            settings[word] = value
    return settings


def _read(nodes: Mapping[str, Node], readers: Mapping[str, _Reader]) -> dict[str, Any]:
    values = {}
    for word, node in nodes.items():
        with _located(node, word):
            values[word] = readers[word](node)
    return values


def _shapes(kind: type[Line | Zone], **readers: _Reader) -> _Reader:
    """A reader of named shapes, each of which is its points, or a mapping with those and further settings."""

    def read(node: Node) -> dict[str, Line | Zone]:
        shapes = {}
        for name, key, value in _entries(node, "each needs a name, as in {door: [640, 0, 640, 720]}"):
            nodes = _settings(name, value, "points", ("points", *readers))
            if (points := nodes.pop("points", None)) is None:
                raise _wrong(key, f"{name} needs its points")
            settings = _read(nodes, readers)
            with _located(key, name):
                shapes[name] = kind(_numbers(points), **settings)
        return shapes

    return read


def _numbers(node: Node, depth: int = 0) -> Iterator[str]:
    """One flat list, or a list of points."""
    if isinstance(node, SequenceNode) and depth < 2:
        for item in node.value:
            yield from _numbers(item, depth + 1)
    else:
        yield from split_numbers(node.value) if isinstance(node, ScalarNode) else [""]


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise InvalidInputError("it takes one value")
    if re.search(r"://|:.*@", node.value):
        raise InvalidInputError("an address belongs after url")
    return str(node.value).strip()


def _number(node: Node) -> float:
    try:
        number = float(_text(node))
    except ValueError:
        raise InvalidInputError("it must be a number, such as 10 or 0.5, with no unit") from None
    return int(number) if number.is_integer() else number


def _switch(node: Node) -> bool:
    if (word := _text(node).lower()) not in _SWITCHES:
        raise InvalidInputError("it must be true or false")
    return _SWITCHES[word]


def _size(node: Node) -> tuple[int, int]:
    sides = [side for word in _numbers(node) for side in re.split("[xX\u00d7]", word) if side]
    if len(sides) != 2 or not all(re.fullmatch("[0-9]{1,5}", side) and int(side) for side in sides):
        raise InvalidInputError("it must be a width and a height in pixels, as in [1920, 1080]")
    return int(sides[0]), int(sides[1])


def _classes(node: Node) -> str:
    """As `--classes` takes them, or a list of those, or a mapping from labels to their scores."""
    if isinstance(node, MappingNode):
        labelled = _entries(node)
        text = format_classes(
            {label: _number(score) if score.value else None for label, _, score in labelled}
        )
    elif isinstance(node, SequenceNode):
        words = map(_text, node.value)
        text = ",".join(format_classes([word]) if "," in word else word for word in words)
    else:
        text = _text(node)
    parse_classes(text)
    return text


def _source(name: str, url: ScalarNode, folder: Path, ca: Path | None, insecure: bool) -> Source:
    with _located(url, name):
        location = expand_variables(url.value.strip())
    try:
        is_live = live_source(location) is not None
    except InvalidInputError:  # its message would quote the address
        is_live = False
    with _located(url, name):
        if is_live and (live := live_source(location, ca=ca, insecure=insecure)):
            return live
        if os.path.exists(path := folder / os.path.expanduser(location)):  # noqa: PTH110, PTH111 (they never raise)
            return parse_source(path)
    raise _wrong(url, f"{name}'s url is not an rtsp, rtmp or http address, a webcam's number or a file")


@contextmanager
def _located(node: Node, name: str) -> Iterator[None]:
    try:
        yield
    except _LocatedError:
        raise
    except InvalidInputError as error:
        raise _wrong(node, f"{name}: {error}") from None


def _wrong(node: Node, problem: str) -> InvalidInputError:
    return _LocatedError(f"line {node.start_mark.line + 1}: {problem}")


_READERS_BY_KIND: dict[type, _Reader] = {float: _number, int: _number, bool: _switch, str: _text}
_CAMERA_READERS: dict[str, _Reader] = {
    "lines": _shapes(Line, classes=_classes),
    "zones": _shapes(Zone, classes=_classes, linger_seconds=_number, crowd=_number),
    "ignore": _shapes(Zone, classes=_classes),
    "size": _size,
    "model": _text,
    "max_fps": _number,
    "ca": _text,
    "insecure": _switch,
    **{name: _READERS_BY_KIND[rule.kind] for name, rule in PARAMETER_RULES.items()},
    "classes": _classes,
}
