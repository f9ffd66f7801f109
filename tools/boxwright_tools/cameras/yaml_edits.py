"""Changes values in YAML text. Comments stay, and whatever is not changed stays exactly as it was typed."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import yaml
from yaml import MappingNode, Node

from boxwright_client.video.yaml_nodes import name_of

_INDENT = 2
_BLOCK_LEVELS = 3  # deeper mappings are written on one line


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


class _Entry(NamedTuple):
    name: str
    key: Node
    value: Node
    end: int


def edited(text: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """`old` is part of what the text says, and `new` is what that part is to say."""
    root = yaml.compose(text, yaml.BaseLoader)
    assert isinstance(root, MappingNode)
    line_break = "\r\n" if "\r\n" in text else "\n"
    pieces, position = [], 0
    for start, end, replacement in sorted(_Editor(text).edits(root, old, new, 1), key=lambda edit: edit[:2]):
        pieces += [text[position:start], replacement.replace("\n", line_break)]
        position = end
    return "".join(pieces) + text[position:]


class _Editor:
    def __init__(self, text: str) -> None:
        self._text = text
        # Where a block or an alias ends shows only in the tokens. Those with no width stand for indentation.
        spans = ((token.start_mark.index, token.end_mark.index) for token in yaml.scan(text, yaml.BaseLoader))
        self._tokens: list[tuple[int, int]] = [
            (start, start + len(text[start:end].rstrip())) for start, end in spans if end > start
        ]

    def edits(
        self, node: MappingNode, old: Mapping[str, Any], new: Mapping[str, Any], level: int
    ) -> Iterator[_Edit]:
        entries, removed = self._entries(node), old.keys() - new.keys()
        for entry in entries:
            if entry.name in new and new[entry.name] != old.get(entry.name):
                yield from self._change(
                    entry, old.get(entry.name), new[entry.name], bool(node.flow_style), level
                )
        written = {entry.name for entry in entries}
        added = {name: value for name, value in new.items() if name not in written}
        if node.flow_style:
            yield from self._edit_flow(node, entries, removed, added)
        else:
            yield from self._edit_block(entries, removed, added, level)

    def _change(self, entry: _Entry, old: Any, new: Any, in_flow: bool, level: int) -> Iterator[_Edit]:
        node, start = entry.value, entry.key.end_mark.index
        is_alias = node.start_mark.index < start
        if isinstance(node, MappingNode) and isinstance(new, dict) and not is_alias:
            removed = (old or {}).keys() - new.keys()
            if any(name_of(key) not in removed for key, _ in node.value):
                yield from self.edits(node, old or {}, new, level + 1)
                return
        column = entry.key.start_mark.column
        value = f" {_flow(new)}" if in_flow else _block_value(new, column, level)
        yield self._replacement(start, entry.end, f":{value}", column, in_flow)

    def _edit_block(
        self, entries: list[_Entry], removed: set[str], added: Mapping[str, Any], level: int
    ) -> Iterator[_Edit]:
        column = entries[0].key.start_mark.column
        for entry in entries:
            if entry.name in removed:
                start, end = entry.key.start_mark.index, self._line_end(entry.end)
                comments = "".join(f"\n{' ' * column}{comment}" for comment in self._comments(start, end))
                yield _Edit(
                    len(self._text[: start - column].removesuffix("\n").removesuffix("\r")), end, comments
                )
        if added:
            end = self._line_end(entries[-1].end)
            yield _Edit(end, end, _block(added, column, level))

    def _edit_flow(
        self, node: Node, entries: list[_Entry], removed: set[str], added: Mapping[str, Any]
    ) -> Iterator[_Edit]:
        kept = [place for place, entry in enumerate(entries) if entry.name not in removed]
        addition, column = _flow(added)[1:-1], node.start_mark.column
        if not kept:  # the document is {}
            yield _Edit(node.end_mark.index - 1, node.end_mark.index - 1, addition)
            return
        for entry, following in pairwise(entries[: kept[-1] + 1]):
            if entry.name in removed:
                yield self._replacement(
                    entry.key.start_mark.index, following.key.start_mark.index, "", column, True
                )
        yield self._replacement(
            entries[kept[-1]].end, entries[-1].end, addition and f", {addition}", column, True
        )

    def _entries(self, node: MappingNode) -> list[_Entry]:
        last = node.end_mark.index - bool(node.flow_style)
        limits = [*(key.start_mark.index for key, _ in node.value[1:]), last]
        return [
            _Entry(name_of(key), key, value, self._end_before(limit))
            for (key, value), limit in zip(node.value, limits, strict=False)
        ]

    def _end_before(self, limit: int) -> int:
        place = bisect_left(self._tokens, (limit, 0)) - 1
        return self._tokens[place - (self._text[slice(*self._tokens[place])] == ",")][1]

    def _replacement(self, start: int, end: int, text: str, column: int, in_flow: bool) -> _Edit:
        """The comments of the stretch that goes follow its replacement."""
        if comments := self._comments(start, end):
            text += "".join(f"\n{' ' * (column + _INDENT)}{line}" for line in comments + [""] * in_flow)
        return _Edit(start, end, text)

    def _comments(self, start: int, end: int) -> list[str]:
        tokens = self._tokens[bisect_left(self._tokens, (start, 0)) : bisect_left(self._tokens, (end, 0))]
        gaps = [
            self._text[after:before] for (_, after), (before, _) in pairwise([(0, start), *tokens, (end, 0)])
        ]
        return [comment for gap in gaps for comment in re.findall(r"#[^\r\n]*", gap)]

    def _line_end(self, position: int) -> int:
        return position + len(re.split(r"[\r\n]", self._text[position:], maxsplit=1)[0])


def _block(mapping: Mapping[str, Any], column: int, level: int) -> str:
    return "".join(
        f"\n{' ' * column}{_flow(name)}:{_block_value(value, column, level)}"
        for name, value in mapping.items()
    )


def _block_value(value: Any, column: int, level: int) -> str:
    is_block = isinstance(value, dict) and value and level <= _BLOCK_LEVELS
    return _block(value, column + _INDENT, level + 1) if is_block else f" {_flow(value)}"


def _flow(value: Any) -> str:
    listed = yaml.safe_dump(
        [value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=sys.maxsize
    )
    return listed.strip()[1:-1]
