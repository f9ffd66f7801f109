"""Annotated pictures and videos, and where each goes."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from boxwright_client.drawing import draw
from boxwright_client.errors import InvalidInputError
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, WRITABLE_SUFFIXES
from boxwright_tools.detecting.inputs import Source
from boxwright_tools.detecting.results import Result
from boxwright_tools.detecting.usage_error import UsageError
from boxwright_tools.detecting.video import CODEC_BY_SUFFIX, Frame, VideoFile

_JPEG_QUALITY = 92


def plan_targets(output: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    """`output` is one picture, one video or a folder. No target is an input, or another's target."""
    distinct = list(dict.fromkeys(sources))
    if output.is_dir() or not output.suffix:
        targets = _in_folder(output, distinct)
    else:
        _check_single_file(output, distinct)
        targets = {distinct[0]: output}
    _refuse_overwriting(list(targets.values()), distinct)
    return targets


def _refuse_overwriting(targets: Sequence[Path], sources: Sequence[Source]) -> None:
    inputs = {source.path.resolve() for source in sources if source.kind != "live"}
    for target in targets:
        if target.resolve() in inputs:
            raise _wrong(f"it would overwrite the input {target}; choose another place")


def _check_single_file(output: Path, sources: Sequence[Source]) -> None:
    suffix = output.suffix.lower()
    if suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        raise _wrong(f"{suffix} is not a picture, a video, .json or .jsonl; if it is a folder, make it first")
    if len(sources) > 1:
        raise _wrong(f"{len(sources)} inputs do not fit in {output}; name a folder")
    if sources[0].kind == "picture" and suffix not in WRITABLE_SUFFIXES:
        raise _wrong(f"a picture cannot be saved as {suffix}; use .jpg or .png")
    if sources[0].kind != "picture" and suffix not in CODEC_BY_SUFFIX:
        raise _wrong(f"a video cannot be saved as {suffix}; use {', '.join(CODEC_BY_SUFFIX)}")


def _in_folder(folder: Path, sources: Sequence[Source]) -> dict[Source, Path]:
    """Files keep their paths below the folder that they share, so that equal names do not collide."""
    paths = {source: Path(os.path.abspath(source.path)) for source in sources if source.kind != "live"}  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    targets = {source: folder / "live.mp4" for source in sources if source.kind == "live"}
    for source, path in paths.items():
        target = folder / path.relative_to(shared)
        writable, usual = (
            (WRITABLE_SUFFIXES, ".jpg") if source.kind == "picture" else (CODEC_BY_SUFFIX, ".mp4")
        )
        targets[source] = (
            target if target.suffix.lower() in writable else target.with_name(target.name + usual)
        )
    return targets


def _wrong(message: str) -> UsageError:
    return UsageError(message, flag="--output")


class AnnotatedFiles:
    def __init__(self, targets: dict[Source, Path], font: Path | None) -> None:
        self._targets = targets
        self._font = font
        self._video: tuple[Source, VideoFile] | None = None

    def write(self, result: Result) -> None:
        if result.frame is None:
            pixels = draw(result.source.path, result.found, font=self._font)
            try:
                Image.fromarray(pixels).save(self._place(result.source), quality=_JPEG_QUALITY)
            except ValueError as error:  # too large for the format
                raise InvalidInputError(f"cannot save it: {error}") from error
        else:
            pixels = draw(result.frame.pixels, result.found, font=self._font, channel_order="bgr")
            self._video_file(result).write(Frame(result.frame.number, pixels))

    def close(self) -> None:
        if self._video is not None:
            self._video[1].close()

    def _video_file(self, result: Result) -> VideoFile:
        if self._video is None or self._video[0] != result.source:
            self.close()
            self._video = (
                result.source,
                VideoFile(self._place(result.source), result.fps, *result.found.image_size),
            )
        return self._video[1]

    def _place(self, source: Source) -> Path:
        target = self._targets[source]
        target.parent.mkdir(parents=True, exist_ok=True)
        return target
