"""The YAML form of cameras, which `detect --sources` and `watch` share."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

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
)
from boxwright_client.video.yaml_nodes import (
    FollowedFile,
    Reader,
    entries,
    located,
    read_number,
    read_path,
    read_settings,
    read_switch,
    read_text,
    settings_of,
    wrong,
)

_EXAMPLE = "as in door: {url: rtsp://camera/live}"


def follow_sources(path: Path) -> FollowedFile[dict[str, Camera]]:
    return FollowedFile(path, partial(parse_cameras, folder=path.parent))


def parse_cameras(document: Node, folder: Path) -> dict[str, Camera]:
    """From a mapping of names to cameras. Paths are relative to `folder`."""
    cameras = {}
    for name, key, node in entries(document, f"the file must give each camera a name, {_EXAMPLE}"):
        nodes = settings_of(name, node, "url", ("url", *_CAMERA_READERS))
        if not isinstance(url := nodes.pop("url", None), ScalarNode) or not url.value.strip():
            raise wrong(key, f"{name} needs a url, {_EXAMPLE}")
        settings = read_settings(nodes, _CAMERA_READERS | {"ca": partial(read_path, folder=folder)})
        source = _source(name, url, folder, settings.pop("ca", None), settings.pop("insecure", False))
        with located(key, name):
            cameras[name] = Camera(source, **settings)
    return cameras


def split_numbers(text: str) -> list[str]:
    """With or without spaces, and brackets around each point."""
    return re.split(r"\s*[,;]\s*|\s+", re.sub(r"[()\[\]]", " ", text).strip())


def _shapes(kind: type[Line | Zone], **readers: Reader) -> Reader:
    """A reader of named shapes, each of which is its points, or a mapping with those and further settings."""

    def read(node: Node) -> dict[str, Line | Zone]:
        shapes = {}
        for name, key, value in entries(node, "each needs a name, as in {door: [640, 0, 640, 720]}"):
            nodes = settings_of(name, value, "points", ("points", *readers))
            if (points := nodes.pop("points", None)) is None:
                raise wrong(key, f"{name} needs its points")
            settings = read_settings(nodes, readers)
            with located(key, name):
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


def _size(node: Node) -> tuple[int, int]:
    sides = [side for word in _numbers(node) for side in re.split("[xX\u00d7]", word) if side]
    if len(sides) != 2 or not all(re.fullmatch("[0-9]{1,5}", side) and int(side) for side in sides):
        raise InvalidInputError("it must be a width and a height in pixels, as in [1920, 1080]")
    return int(sides[0]), int(sides[1])


def _classes(node: Node) -> str:
    """As `--classes` takes them, or a list of those, or a mapping from labels to their scores."""
    if isinstance(node, MappingNode):
        labelled = entries(node)
        text = format_classes(
            {label: read_number(score) if score.value else None for label, _, score in labelled}
        )
    elif isinstance(node, SequenceNode):
        words = map(read_text, node.value)
        text = ",".join(format_classes([word]) if "," in word else word for word in words)
    else:
        text = read_text(node)
    parse_classes(text)
    return text


def _source(name: str, url: ScalarNode, folder: Path, ca: Path | None, insecure: bool) -> Source:
    with located(url, name):
        location = expand_variables(url.value.strip())
    try:
        is_live = live_source(location) is not None
    except InvalidInputError:  # its message would quote the address
        is_live = False
    with located(url, name):
        if is_live and (live := live_source(location, ca=ca, insecure=insecure)):
            return live
        if os.path.exists(path := folder / os.path.expanduser(location)):  # noqa: PTH110, PTH111 (they never raise)
            return parse_source(path)
    raise wrong(url, f"{name}'s url is not an rtsp, rtmp or http address, a webcam's number or a file")


_READERS_BY_KIND: dict[type, Reader] = {
    float: read_number,
    int: read_number,
    bool: read_switch,
    str: read_text,
}
# What a camera may set for itself, and `watch` for all of its cameras.
SHARED_READERS: dict[str, Reader] = {
    "model": read_text,
    "max_fps": read_number,
    **{name: _READERS_BY_KIND[rule.kind] for name, rule in PARAMETER_RULES.items()},
    "classes": _classes,
}
_CAMERA_READERS: dict[str, Reader] = {
    "lines": _shapes(Line, classes=_classes),
    "zones": _shapes(Zone, classes=_classes, linger_seconds=read_number, crowd=read_number),
    "ignore": _shapes(Zone, classes=_classes),
    "size": _size,
    "ca": read_text,
    "insecure": read_switch,
    **SHARED_READERS,
}
