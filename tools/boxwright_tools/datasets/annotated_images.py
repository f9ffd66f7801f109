"""Pictures with their annotations: a COCO file's images, a classifier's class folders, and splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import Annotations, Image, name_some, read_annotations
from boxwright_tools.datasets.image_files import LeftOut, list_images

# Label Studio puts this before the name of a file that it stores.
_STORAGE_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
DEFAULT_SPLIT = "val"
_SPELLINGS = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_CVAT_UNLABELLED = "no_label"


class AnnotatedImages(NamedTuple):
    paths: list[Path]  # one for each of `annotations.images`
    annotations: Annotations
    in_fractions: bool = False  # of each picture's width and height, rather than in pixels


def open_coco(folder: Path, annotations_file: Path, needs_outlines: bool = True) -> AnnotatedImages:
    annotations = read_annotations(annotations_file, needs_outlines)
    paths = find_images(folder, annotations.images)
    require_files(paths, "check --images")
    return AnnotatedImages(paths, annotations)


def find_images(folder: Path, images: Sequence[Image]) -> list[Path]:
    """Each image's file. One that is not at its path, which may be a labelling tool's, is looked for by name.

    An image that is not found keeps its path.
    """
    paths = [folder / image.path for image in images]
    lost = _missing(paths)
    if not lost:
        return paths
    files = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in names:
            files[name].append(Path(parent, name))
    found = {at: file for at in lost if (file := _namesake(images[at], files))}
    # One file cannot stand for images that the annotations tell apart by their folders.
    claims = Counter(file for file, _ in {(found.get(at, path), path) for at, path in enumerate(paths)})
    found = {at: file for at, file in found.items() if claims[file] == 1}
    if found:
        at = min(found)
        log.print(f"found {len(found)} images by name alone, such as {found[at]} for {images[at].file_name}")
    return [found.get(at, path) for at, path in enumerate(paths)]


def _namesake(image: Image, files: Mapping[str, list[Path]]) -> Path | None:
    # As in /data/local-files/?d=day%201/a.jpg, and in https://bucket/a.jpg?signature=...
    in_url = Path(unquote(image.file_name.split("?d=")[-1].partition("?")[0]).replace("\\", "/"))
    for path in (image.path, in_url, in_url.parent / _STORAGE_PREFIX.sub("", in_url.name)):
        if namesakes := files.get(path.name):
            shared = {file: _shared_ending(file, path) for file in sorted(namesakes)}
            most = max(shared.values())
            closest = [str(file) for file, parts in shared.items() if parts == most]
            if len(closest) > 1:
                raise BoxwrightError(
                    f"the annotated image {image.file_name} could be any of {name_some(closest)}; "
                    "name the folder that holds only the right one"
                )
            return Path(closest[0])
    return None


def _shared_ending(first: Path, second: Path) -> int:
    """How many folders and names, counted from the end, are the same."""
    return sum(takewhile(bool, map(eq, reversed(first.parts), reversed(second.parts))))


def require_files(paths: list[Path], advice: str) -> None:
    """Raises if a file is missing, because AP over the rest would pass for the whole dataset's."""
    if missing := [paths[at] for at in _missing(paths)]:
        raise BoxwrightError(
            f"{len(missing)} of the {len(paths)} annotated images are missing, such as {missing[0]}; {advice}"
        )


def _missing(paths: Sequence[Path]) -> list[int]:
    """The places of those that are not files. Listing a folder is quicker than asking for each file."""

    @cache
    def files_in(folder: str) -> set[str]:
        try:
            return {entry.name for entry in os.scandir(folder or ".") if entry.is_file()}
        except (OSError, ValueError):
            return set()

    return [
        at
        for at, (folder, name) in enumerate(map(os.path.split, paths))
        if name not in files_in(folder) and not os.path.isfile(paths[at])  # noqa: PTH113 (Path's can raise)
    ]


def choose_split(wanted: str, splits: Collection[str], place: object) -> str:
    """The dataset's own name for a split. Roboflow calls `val` `valid`, and CVAT calls it `Validation`."""
    if wanted in splits:
        return wanted
    alike = [name for name in splits if _usual_spelling(name) == _usual_spelling(wanted)]
    if len(alike) != 1:
        choice = f"choose one of {name_some(list(splits))} with --split" if splits else "it has none at all"
        raise BoxwrightError(f"{place} has no split called {wanted!r}; {choice}")
    return alike[0]


def _usual_spelling(name: str) -> str:
    return _SPELLINGS.get(name.casefold(), name.casefold())


def split_folder(folder: Path, split: str | None) -> Path:
    """The folder that holds the classes: that of a split, or `folder` itself if it has no splits."""
    if not folder.is_dir():
        raise BoxwrightError(f"{folder} is not a folder; a classifier is scored on a folder for each class")
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    # A class may be called "train", but then its neighbours are not splits.
    splits = [name for name in names if _usual_spelling(name) in _SPELLINGS.values()]
    if split is None and len(splits) < min(2, len(names) or 1):
        return folder
    chosen = folder / choose_split(split or DEFAULT_SPLIT, names, folder)
    log.print(f"reading {chosen}")
    return chosen


def read_class_folders(folder: Path) -> dict[Path, str]:
    """Each picture, with the name of the folder directly under `folder` that holds it."""
    classes, left_out = {}, LeftOut()
    for path in list_images(folder):
        name, *below = path.relative_to(folder).parts
        if below and name != _CVAT_UNLABELLED:
            classes[path] = name
        else:
            left_out.add(path, "in no class's folder")
    if not classes:
        raise BoxwrightError(f"{folder} must hold a folder for each class, with its pictures inside")
    left_out.report(folder)
    return classes
