"""Annotated pictures and videos, and where each goes."""

import io
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from boxwright_client.detections import Detections
from boxwright_client.drawing import draw
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.pixel_values import Pixels
from boxwright_tools import outputs
from boxwright_tools.console import UsageError
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, WRITABLE_SUFFIXES
from boxwright_tools.detecting.blurring import blur
from boxwright_tools.detecting.inputs import InputSource

WRITABLE_VIDEO_SUFFIXES = (".mp4", ".webm", ".mkv", ".mov", ".avi")
_JPEG_QUALITY = 92


def plan_targets(output: Path, sources: Sequence[InputSource]) -> dict[InputSource, Path]:
    """`output` is one picture, one video or a folder. No target is an input, or another's target."""
    distinct = list(dict.fromkeys(sources))
    if is_folder(output):
        outputs.check_folder(output)
        targets = _in_folder(output, distinct)
    else:
        _check_single_file(output, distinct)
        targets = {distinct[0]: output}
    inputs = (source.path for source in distinct if source.kind != "live")
    if target := outputs.overwritten(targets.values(), inputs):
        raise _wrong(f"it would overwrite the input {target}; choose another place")
    return targets


def is_folder(output: Path) -> bool:
    return output.is_dir() or not output.suffix


def named_target(folder: Path, name: str, taken: Container[Path]) -> Path:
    """For a camera's video. Its name is anyone's text, and must not lead out of the folder."""
    stem = re.sub(r"[^\w-]+", "_", name).strip("_")[:60] or "camera"
    return _untaken(folder / f"{stem}.mp4", taken)


def _untaken(target: Path, taken: Container[Path]) -> Path:
    return next(each for each in outputs.numbered(target) if each not in taken)


def _check_single_file(output: Path, sources: Sequence[InputSource]) -> None:
    suffix = output.suffix.lower()
    if suffix not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
        raise _wrong(f"{suffix} is not a picture, a video, .json or .jsonl; if it is a folder, make it first")
    if len(sources) > 1:
        raise _wrong(f"{len(sources)} inputs do not fit in {output}; name a folder")
    if sources[0].kind == "picture" and suffix not in WRITABLE_SUFFIXES:
        raise _wrong(f"a picture cannot be saved as {suffix}; use .jpg or .png")
    if sources[0].kind != "picture" and suffix not in WRITABLE_VIDEO_SUFFIXES:
        raise _wrong(f"a video cannot be saved as {suffix}; use {', '.join(WRITABLE_VIDEO_SUFFIXES)}")


def _in_folder(folder: Path, sources: Sequence[InputSource]) -> dict[InputSource, Path]:
    """Files keep their paths below the folder that they share, so that equal names do not collide."""
    paths = {source: Path(os.path.abspath(source.path)) for source in sources if source.kind != "live"}  # noqa: PTH100
    shared = os.path.commonpath([path.parent for path in paths.values()]) if paths else ""
    targets: dict[InputSource, Path] = {}
    taken: set[Path] = set()
    pictures: dict[Path, Path] = {}  # so that a picture that is named twice gets one target
    for source, path in paths.items():
        target = folder / path.relative_to(shared)
        writable, usual = (
            (WRITABLE_SUFFIXES, ".jpg") if source.kind == "picture" else (WRITABLE_VIDEO_SUFFIXES, ".mp4")
        )
        if target.suffix.lower() not in writable:
            target = target.with_name(target.name + usual)
        if source.kind == "picture":
            targets[source] = pictures.setdefault(path, _untaken(target, taken))
        else:
            # A name with .partial in it could be that of another video's unfinished file.
            targets[source] = _untaken(
                target.with_name(target.name.replace(outputs.PARTIAL, "-partial")), taken
            )
        taken.add(targets[source])
    live = [source for source in sources if source.kind == "live"]
    for source in live:
        targets[source] = named_target(folder, source.name if len(live) > 1 else "live", taken)
        taken.add(targets[source])
    return targets


def _wrong(message: str) -> UsageError:
    return UsageError(message, flag="--output")


class PictureJob(NamedTuple):
    source: InputSource
    found: Detections | InvalidInputError
    target: Path | None
    font: Path | None
    blurred: frozenset[int]


def save_picture(job: PictureJob) -> BoxwrightError | None:
    """Returns its failure, so that the other jobs of a worker's message are not lost with it."""
    if isinstance(job.found, InvalidInputError):
        return job.found
    try:
        if job.target:
            if job.blurred:
                blur(pixels := as_seen(job.source.path, job.found), job.found, job.blurred)
            else:
                pixels = draw(job.source.path, job.found, font=job.font)
            outputs.write_whole(job.target, encoded(pixels, job.target.suffix, _JPEG_QUALITY))
    except BoxwrightError as error:
        return error
    return None


def as_seen(picture: Path | bytes, found: Detections) -> Pixels:
    """The picture as the model saw it."""
    return draw(picture, found[:0])


def encoded(pixels: Pixels, suffix: str, quality: int) -> bytes:
    file, image_format = io.BytesIO(), Image.registered_extensions()[suffix.lower()]
    try:
        Image.fromarray(pixels).save(file, image_format, quality=quality)
    except (ValueError, OSError) as error:  # too large for the format
        raise InvalidInputError(f"cannot save it: {error}") from error
    return file.getvalue()
