"""Finds the pictures in a folder, reporting the files that it leaves out, and names those that are saved."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

WRITABLE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
IMAGE_SUFFIXES = WRITABLE_SUFFIXES | {".avif", ".heic", ".heif", ".hif"}
VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".h265", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg"}
    | {".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"}
)
_FORMATS = "JPEG, PNG, WebP, AVIF, HEIC, BMP or TIFF"
_NAMES_SHOWN = 3
# What some file system forbids, or would take for a path, a hidden file or a device, and what ends a line.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f\u2028\u2029/\\:*?"<>|]|^[. ]|[. ]\Z|^(?=(?i:con|prn|aux|nul|(com|lpt)\d)(\.|\Z))'
)
_MOST_NAME_BYTES = 180


class LeftOut:
    """Files that are passed over, by reason."""

    def __init__(self) -> None:
        self._paths: defaultdict[str, list[Path]] = defaultdict(list)

    def add(self, path: Path, reason: str = f"not {_FORMATS}") -> None:
        self._paths[reason].append(path)

    def report(self, place: object) -> None:
        for reason, paths in self._paths.items():
            # One name is shown for each suffix, so that a GIF is not lost among a thousand label files.
            kinds = {path.suffix.lower(): path.name for path in sorted(paths, reverse=True)}
            names = sorted(kinds.values())[:_NAMES_SHOWN]
            shown = ", ".join(names) + ", ..." * (len(paths) > len(names))
            log.print(f"{place}: left out {len(paths)} ({shown}): {reason}")


class UniqueNames:
    """Turns any text into the name of a file or folder. No two are alike, even where case is ignored."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(map(_folded, taken))

    def take(self, text: str) -> str:
        end = text.encode(errors="replace")[-_MOST_NAME_BYTES:].decode(errors="ignore")
        safe = _UNSAFE.sub("_", end) or "_"
        names = itertools.chain([safe], (f"{safe}-{copy}" for copy in itertools.count(2)))
        name = next(each for each in names if _folded(each) not in self._taken)
        self._taken.add(_folded(name))
        return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@cache
def folder_names(labels: tuple[str, ...]) -> tuple[str, ...]:
    """A folder for each class. A label is anyone's text, and must not lead out of the folder above."""
    return tuple(map(UniqueNames().take, labels))


def list_images(folder: Path, expected: Collection[str] = ()) -> list[Path]:
    """The pictures in `folder` and below it, sorted: at least one.

    The rest are counted on stderr, unless they have an `expected` suffix.
    """
    if not folder.is_dir():
        raise BoxwrightError(f"{folder} is not a folder")
    images, left_out = [], LeftOut()
    for path in _files(folder, [folder.resolve()], left_out):
        if path.suffix.lower() in IMAGE_SUFFIXES:
            images.append(path)
        elif path.suffix.lower() in VIDEO_SUFFIXES:
            left_out.add(path, "a folder's videos are read only by name, or with a glob")
        elif path.suffix.lower() not in expected:
            left_out.add(path)
    left_out.report(folder)
    if not images:
        raise BoxwrightError(f"{folder} holds no {_FORMATS} pictures")
    return images


def _files(folder: Path, roots: list[Path], left_out: LeftOut) -> Iterator[Path]:
    """`roots` are the real folders that are being read. It gains the target of each link that is followed."""
    try:
        # Unlike a path, an entry knows whether it is a folder without asking the system again.
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        left_out.add(folder, f"cannot be listed ({error.strerror})")
        return
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith("."):
            # They hold thumbnails, and macOS's `._photo.jpg` is no picture.
            left_out.add(path, "hidden")
        elif not (os.path.isdir(path) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112 (never raises)
            yield path
        elif not entry.is_symlink():
            yield from _files(path, roots, left_out)
        elif any(_are_nested(path.resolve(), root) for root in roots):
            left_out.add(path, "a link into, or above, a folder that is read already")
        else:
            roots.append(path.resolve())
            yield from _files(path, roots, left_out)


def _are_nested(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)
