"""Reads YAML that people write, as nodes that know their lines, and follows the changes saved to a file.

A slip can put a password anywhere in it, so messages give line numbers, and quote only plain names.
"""

import codecs
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml
from yaml import MappingNode, Node, ScalarNode

from boxwright_client.errors import InvalidInputError
from boxwright_client.video.sources import without_password

_MOST_BYTES = 1_000_000
_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
# Text that is copied from a web page has no-break spaces where YAML needs plain ones.
_SEPARATING_SPACES = re.compile(r"(?<![^\r\n:,-])[ \xa0]+")
_HINTS = {"'\\t'": "indent with spaces, not tabs", "'`'": "remove the lines of ```"}

Reader = Callable[[Node], Any]
_Value = TypeVar("_Value")


class _LocatedError(InvalidInputError):
    """Its message starts with a line number."""


class FollowedFile(Generic[_Value]):
    """`value` is what `read` made of the file at first."""

    def __init__(self, path: Path, read: Callable[[Node], _Value]) -> None:
        self.path, self._read = path, read
        self._parsed: tuple[bytes, _Value] | None = None
        self._settled = self._latest = self._content()
        self.value = self.parse(self._settled)

    def saved_change(self) -> _Value | None:
        """Its value, once two looks in a row have found the same new content: an editor saves in steps.

        A bad edit raises, once.
        """
        earlier, self._latest = self._latest, self._content()
        if self._latest != earlier or self._latest == self._settled:
            return None
        self._settled = self._latest
        return self.parse(self._settled)

    def parse(self, content: bytes | str) -> _Value:
        with self.naming_errors():
            if isinstance(content, str):
                raise InvalidInputError(content)
            if self._parsed is None or self._parsed[0] != content:
                self._parsed = content, self._read(compose(content))
            return self._parsed[1]

    def note_written(self, content: bytes) -> None:
        """The caller's own change is no news to it, though somebody's undoing of it will be."""
        self._settled = self._latest = content

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError(f"{without_password(str(self.path))}: {error}") from None

    def _content(self) -> bytes | str:
        """Or why there is none. It is read whole, since a file that is swapped may keep its time and size."""
        try:
            with self.path.open("rb") as file:
                return file.read(_MOST_BYTES + 1)
        except OSError as error:
            return f"cannot read it: {error.strerror}"


def compose(content: bytes) -> Node:
    """As nodes, which know their lines, keep duplicate keys, and leave names like `no` and `01` as text."""
    if len(content) > _MOST_BYTES:
        raise InvalidInputError(f"it is larger than {_MOST_BYTES:,} bytes")
    try:
        document: Node | None = yaml.compose(decoded(content)[0], yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = next(
            (_HINTS[sign] for sign in _HINTS if sign in str(error.problem)), "check indents and quotes"
        )
        raise InvalidInputError(f"line {mark.line + 1 if mark else 1}: this is not YAML; {hint}") from None
    except (yaml.YAMLError, UnicodeError, RecursionError):
        raise InvalidInputError("it is not YAML text; save it as UTF-8") from None
    if document is None:
        raise InvalidInputError("it is empty; write {} to have no cameras")
    return document


def decoded(content: bytes) -> tuple[str, str]:
    """Its text, and the encoding in which to write that back."""
    encoding = _ENCODINGS.get(content[:2], "utf-8")
    return _SEPARATING_SPACES.sub(lambda spaces: " " * len(spaces[0]), content.decode(encoding)), encoding


def entries(node: Node, otherwise: str = "") -> Iterator[tuple[str, Node, Node]]:
    if not isinstance(node, MappingNode):
        raise wrong(node, otherwise)
    names = set()
    for key, value in node.value:
        name = name_of(key)
        if not name or re.search(r"://|:.*@", name):
            raise wrong(key, "a name is missing here, or the space after its colon")
        if name in names:
            raise wrong(key, f"{name} is there twice")
        names.add(name)
        yield name, key, value


def name_of(key: Node) -> str:
    """JSON escapes an emoji as two halves, which PyYAML does not join."""
    text: str = key.value.strip() if isinstance(key, ScalarNode) else ""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def settings_of(name: str, node: Node, main: str, known: Sequence[str]) -> dict[str, Node]:
    """The main setting may stand alone, in place of the mapping. One that has no value is left out."""
    if not isinstance(node, MappingNode):
        return {main: node}
    settings = {}
    for word, key, value in entries(node):
        if word not in known:
            raise wrong(key, f"{name} can have {', '.join(known)}, but not {word!r:.40}")
        if value.value not in ("", "~", "null"):
            settings[word] = value
    return settings


def read_settings(nodes: Mapping[str, Node], readers: Mapping[str, Reader]) -> dict[str, Any]:
    values = {}
    for word, node in nodes.items():
        with located(node, word):
            values[word] = readers[word](node)
    return values


def read_text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise InvalidInputError("it takes one value")
    if re.search(r"://|:.*@", node.value):
        raise InvalidInputError("an address belongs after url")
    return str(node.value).strip()


def read_number(node: Node) -> float:
    try:
        number = float(read_text(node))
    except ValueError:
        raise InvalidInputError("it must be a number, such as 10 or 0.5, with no unit") from None
    return int(number) if number.is_integer() else number


def read_switch(node: Node) -> bool:
    if (word := read_text(node).lower()) not in _SWITCHES:
        raise InvalidInputError("it must be true or false")
    return _SWITCHES[word]


def read_path(node: Node, folder: Path) -> Path:
    return folder / os.path.expanduser(read_text(node))  # noqa: PTH111 (it never raises)


@contextmanager
def located(node: Node, name: str) -> Iterator[None]:
    try:
        yield
    except _LocatedError:
        raise
    except InvalidInputError as error:
        raise wrong(node, f"{name}: {error}") from None


def wrong(node: Node, problem: str) -> InvalidInputError:
    return _LocatedError(f"line {node.start_mark.line + 1}: {problem}")
