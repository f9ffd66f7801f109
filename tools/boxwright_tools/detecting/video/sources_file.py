"""The file of cameras, and the changes that are saved to it.

A slip can put a password anywhere in it, so messages give line numbers, and quote only plain names.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from boxwright_client import BoxwrightError, InvalidInputError
from boxwright_client.counting import Line, Zone
from boxwright_tools.detecting.inputs import InputSource, live_source, without_password
from boxwright_tools.detecting.video.cameras import Camera, Shape, split_numbers

_MOST_BYTES = 1_000_000
_KEYS = ("url", "lines", "zones")
_VARIABLE = re.compile(r"\$\{([^}]*)(\}?)")
_EXAMPLE = "as in door: {url: rtsp://camera/live}"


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
            return _cameras(_document(content), self.path.parent)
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


def _cameras(document: Node, folder: Path) -> dict[str, Camera]:
    cameras = {}
    for name, key, node in _entries(document, f"the file must give each camera a name, {_EXAMPLE}"):
        settings: dict[str, Node] = {"url": node} if isinstance(node, ScalarNode) else {}
        for word, setting, value in () if settings else _entries(node, f"{name} must be {_EXAMPLE}"):
            if word not in _KEYS:
                raise _wrong(setting, f"{name} can have {', '.join(_KEYS)}, but not {word!r:.40}")
            settings[word] = value
        if not isinstance(url := settings.get("url"), ScalarNode) or not url.value.strip():
            raise _wrong(key, f"{name} needs a url")
        lines, zones = _shapes(settings.get("lines"), Line), _shapes(settings.get("zones"), Zone)
        cameras[name] = Camera(_source(name, url, folder), lines, zones)
    return cameras


def _entries(node: Node, otherwise: str) -> Iterator[tuple[str, Node, Node]]:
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


def _shapes(node: Node | None, kind: type[Shape]) -> dict[str, Shape]:
    if node is None or node.value == "":
        return {}
    shapes = {}
    for name, key, value in _entries(
        node, "each line or zone needs a name, as in {door: [640, 0, 640, 720]}"
    ):
        try:
            shapes[name] = kind(_numbers(value))
        except InvalidInputError as error:
            raise _wrong(key, f"{name}: {error}") from None
    return shapes


def _numbers(node: Node, depth: int = 0) -> Iterator[str]:
    """One flat list, or a list of points."""
    if isinstance(node, SequenceNode) and depth < 2:
        for item in node.value:
            yield from _numbers(item, depth + 1)
    else:
        yield from split_numbers(node.value) if isinstance(node, ScalarNode) else [""]


def _source(name: str, url: ScalarNode, folder: Path) -> InputSource:
    text = url.value.strip()

    def expand(variable: re.Match[str]) -> str:
        if not variable[2] or not variable[1].isidentifier():
            raise _wrong(url, "write a variable as ${NAME}")
        if variable[1] not in os.environ:
            raise _wrong(url, f"the environment has no variable {variable[1]}")
        is_credential = "://" in text[: variable.start()] and "@" in text[variable.end() :]
        # A password may hold @, / or #, and may be escaped already.
        value = os.environ[variable[1]]
        return quote(value, ":%", errors="surrogateescape") if is_credential else value

    location = _VARIABLE.sub(expand, text)
    try:
        if live := live_source(location):
            return live._replace(name=name)
    except BoxwrightError:
        pass
    else:
        if os.path.exists(path := folder / os.path.expanduser(location)):  # noqa: PTH110, PTH111 (they never raise)
            return InputSource("video", str(path), name)
    raise _wrong(url, f"{name}'s url is not an rtsp, rtmp or http address, a webcam's number or a file")


def _wrong(node: Node, problem: str) -> InvalidInputError:
    return InvalidInputError(f"line {node.start_mark.line + 1}: {problem}")
