"""What the words on `detect`'s command line stand for."""

import glob
import itertools
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from boxwright_client.errors import BoxwrightError
from boxwright_client.picture_files import JPEG_SIGNATURE
from boxwright_client.video.sources import live_source, without_password
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, LeftOut, list_images


class InputSource(NamedTuple):
    kind: Literal["picture", "video", "live"]
    location: str | int  # a path, a stream's URL or a camera's number
    name: str  # for results and messages: it holds no password

    @property
    def path(self) -> Path:
        return Path(str(self.location))


def find_sources(words: Iterable[str]) -> tuple[list[InputSource], list[BoxwrightError]]:
    """The sources in order, and what is wrong with the words that give none."""
    sources: list[InputSource] = []
    video_names: set[str] = set()
    problems = []
    for word in words:
        try:
            for source in _sources_of(word):
                if source.kind != "picture":
                    source = source._replace(name=_unused(source.name, video_names))
                    video_names.add(source.name)
                sources.append(source)
        except BoxwrightError as error:
            problems.append(error)
    return sources, problems


def _unused(name: str, taken: Container[str]) -> str:
    """Numbers a repeated name. Names leave out a URL's query, so two channels of a recorder may share one."""
    numbered = (f"{name} ({copy})" for copy in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _sources_of(word: str) -> list[InputSource]:
    path = Path(word)
    if (live := live_source(word)) and not (word.isdecimal() and path.exists()):
        return [InputSource("live", int(live.address) if live.kind == "webcam" else word, live.name)]
    if word and path.is_dir():
        return [_file(image, "picture") for image in list_images(path)]
    if word and path.exists():
        return [_file(path, "video" if _is_video(path) else "picture")]
    return _matching(word)


def _matching(word: str) -> list[InputSource]:
    files, left_out = [], LeftOut()
    for match in sorted(map(Path, glob.glob(word, recursive=True))):  # noqa: PTH207 (Path.glob takes no absolute pattern)
        if match.is_dir():
            if "**" not in word:
                left_out.add(match, "a glob enters folders only with **")
        elif match.suffix.lower() in IMAGE_SUFFIXES:  # there may be too many to open each first
            files.append(_file(match, "picture"))
        elif _is_video(match):
            files.append(_file(match, "video"))
        else:
            left_out.add(match, "not a picture or video format that is read")
    left_out.report(word)
    if not files:
        raise BoxwrightError(
            f"{without_password(word)}: no such file or folder, and no picture or video matches it"
        )
    return files


def _is_video(path: Path) -> bool:
    """The suffix comes first, so that a damaged video is reported as one."""
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    if not path.is_file():
        return False
    if path.suffix.lower() in IMAGE_SUFFIXES:
        with suppress(OSError), path.open("rb") as file:
            if file.read(4).startswith((JPEG_SIGNATURE, b"\x89PNG")):
                return False
    # Here, so that the usual pictures do not wait for FFmpeg to load.
    from boxwright_client.video.containers import is_video

    return is_video(path)


def _file(path: Path, kind: Literal["picture", "video"]) -> InputSource:
    # A name in another encoding could not be printed, or written as JSON.
    name = str(path).encode(errors="surrogateescape").decode(errors="replace")
    return InputSource(kind, str(path), name)
