"""What the words on `detect`'s command line stand for."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, LeftOut, list_images

_CAMERA = re.compile(r"(?:/dev/video)?([0-9]{1,3})")
_URL = re.compile(r"([a-z][a-z0-9+]*)://(?:.*@)?(.*)", re.IGNORECASE | re.DOTALL)


class Source(NamedTuple):
    kind: Literal["picture", "video", "live"]
    location: str | int  # a path, a stream's URL or a camera's number
    name: str  # for results and messages: it holds no password

    @property
    def path(self) -> Path:
        return Path(str(self.location))


def find_sources(words: Iterable[str]) -> tuple[list[Source], list[BoxwrightError]]:
    """The sources in order, and what is wrong with the words that give none."""
    sources: list[Source] = []
    problems = []
    for word in words:
        try:
            sources += _sources_of(word)
        except BoxwrightError as error:
            problems.append(error)
    return sources, problems


def _sources_of(word: str) -> list[Source]:
    if url := _URL.fullmatch(word):
        scheme = url[1].lower()
        name = f"{scheme}://{url[2].partition('?')[0]}"
        if scheme not in ("rtsp", "rtsps"):
            raise BoxwrightError(f"{name}: only rtsp:// and rtsps:// addresses are read; download it first")
        return [Source("live", scheme + word[len(scheme) :], name)]
    path = Path(word)
    if word and path.is_dir():
        return [_file(image) for image in list_images(path)]
    if (camera := _CAMERA.fullmatch(word)) and not path.is_file():
        return [Source("live", int(camera[1]), f"camera {camera[1]}")]
    if word and path.exists():
        return [_file(path)]
    return _matching(word)


def _matching(word: str) -> list[Source]:
    files, left_out = [], LeftOut()
    for match in sorted(map(Path, glob.glob(word, recursive=True))):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if match.is_dir():
            if "**" not in word:
                left_out.add(match, "a glob enters folders only with **")
        elif match.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            files.append(match)
        else:
            left_out.add(match, "not a picture or video format that is read")
    left_out.report(word)
    if not files:
        raise BoxwrightError(f"{word}: no such file or folder, and no picture or video matches it")
    return [_file(file) for file in files]


def _file(path: Path) -> Source:
    is_video = path.suffix.lower() in VIDEO_SUFFIXES
    # A name in another encoding could not be printed, or written as JSON.
    name = str(path).encode(errors="surrogateescape").decode(errors="replace")
    return Source("video" if is_video else "picture", str(path), name)
