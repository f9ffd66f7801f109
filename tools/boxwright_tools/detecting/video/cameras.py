"""A source of video with its own lines and zones, and the options that all sources share."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from boxwright_client import Client, InvalidInputError
from boxwright_client.counting import Line, Zone
from boxwright_tools.console import UsageError
from boxwright_tools.detecting.inputs import InputSource

Shape = TypeVar("Shape", Line, Zone)


class Camera(NamedTuple):
    source: InputSource
    lines: Mapping[str, Line]
    zones: Mapping[str, Zone]


class VideoOptions(NamedTuple):
    track: bool = False
    lines: Mapping[str, Line] = {}
    zones: Mapping[str, Zone] = {}
    sources_file: Path | None = None
    summary: Path | None = None
    events: Path | None = None
    max_fps: float | None = None
    processes: int | None = None
    connect: Callable[[], Client] | None = None  # how other processes reach the server


def parse_shapes(words: Iterable[str], kind: type[Shape], flag: str) -> dict[str, Shape]:
    """From NAME=X1,Y1,X2,Y2,..."""
    shapes: dict[str, Shape] = {}
    for word in words:
        name, _, numbers = (part.strip() for part in word.rpartition("="))
        if not name:
            raise UsageError(f"{word!r:.80} needs a name, as in door=640,0,640,720", flag)
        if name in shapes:
            raise UsageError(f"two are named {name!r}", flag)
        try:
            shapes[name] = kind(split_numbers(numbers))
        except InvalidInputError as error:
            raise UsageError(f"{name}: {error}", flag) from error
    return shapes


def split_numbers(text: str) -> list[str]:
    """With or without spaces, and brackets around each point."""
    return re.split(r"\s*[,;]\s*|\s+", re.sub(r"[()\[\]]", " ", text).strip())


def misplaced_shapes(camera: Camera, image_size: tuple[int, int]) -> Iterator[str]:
    """Those that would silently count nothing."""
    height, width = image_size
    shapes: list[tuple[str, Line | Zone]] = [*camera.lines.items(), *camera.zones.items()]
    for name, shape in shapes:
        xs, ys = shape.coordinates[::2], shape.coordinates[1::2]
        if max(shape.coordinates) <= 1 or min(xs) > width or min(ys) > height or min(max(xs), max(ys)) < 0:
            yield f"nothing can reach {name}: give its points in pixels of the {width}x{height} picture"
