"""Finds a split's pictures and their label files. Paths are often written for another folder or machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.annotated_images import require_files
from boxwright_tools.datasets.image_files import IMAGE_SUFFIXES, list_images
from boxwright_tools.datasets.label_files import read_text
from boxwright_tools.datasets.yolo.data_yaml import DataYaml

_LABELS_FOR = {"images": "labels", "Images": "Labels"}
# Label files, and what Ultralytics caches beside pictures.
_COMPANIONS = (".txt", ".cache", ".npy")


def find_sources(data: DataYaml, split: str) -> list[Path]:
    """The folders, lists and pictures that the split names."""
    return [_find_source(_as_path(entry), data, split) for entry in data.splits[split]]


def find_pictures(sources: Sequence[Path], data: DataYaml) -> list[Path]:
    pictures = [picture for source in sources for picture in _pictures_in(source, data)]
    distinct = sorted(set(pictures))
    if repeats := len(pictures) - len(distinct):
        log.print(f"{data.file}: {repeats} images are listed again, and count once")
    return distinct


def find_label_file(picture: Path) -> Path | None:
    """The picture's label file: under `labels` in place of the last `images`, or else beside the picture."""
    files = (
        folder / (picture.stem + suffix)
        for folder in _label_folders(picture.parent)
        for suffix in (".txt", ".TXT")
    )
    # A broken link is a label file that cannot be read, rather than a picture of nothing.
    return next(filter(os.path.lexists, files), None)


def label_folder(picture_folder: Path) -> Path:
    parts = list(picture_folder.parts)
    if places := [place for place, part in enumerate(parts) if part in _LABELS_FOR]:
        parts[places[-1]] = _LABELS_FOR[parts[places[-1]]]
    return Path(*parts)


def _label_folders(picture_folder: Path) -> Iterator[Path]:
    yield label_folder(picture_folder)
    yield picture_folder
    yield label_folder(picture_folder.resolve())


def _find_source(entry: Path, data: DataYaml, split: str) -> Path:
    here, roots = _home(data), _roots(data)
    as_written = _first_that_exists([root / entry for root in roots])
    # Roboflow writes ../valid/images for a folder that is beside its data.yaml.
    without_dots = [root.joinpath(*entry.parts[1:]) for root in roots if entry.parts[:1] == ("..",)]
    roboflow = _first_that_exists(without_dots)
    if as_written and roboflow and not as_written.samefile(roboflow) and len(entry.parts) > 1:
        raise BoxwrightError(
            f"{data.file}: {split} could be {as_written}, as written, or {roboflow}, as Roboflow means it; "
            "write the full path"
        )
    if found := as_written or roboflow:
        return found
    if moved := _first_that_exists([here / tail for tail in _tails(entry)]):
        log.print(f"{data.file}: there is no {_as_path(data.root) / entry}, so {moved} is read")
        return moved
    raise BoxwrightError(
        f"{data.file}: cannot find {entry}, which {split} names; it is not at {_tidy(roots[0] / entry)}"
    )


def _roots(data: DataYaml) -> list[Path]:
    """Where `path` may lead: Ultralytics starts from the working folder or from its `datasets`."""
    here, root = _home(data), _as_path(data.root)
    if root == Path():
        return [here]
    own_folder = [here] if root.name == here.name else []
    in_datasets = [start / "datasets" / root for start in (here, Path.cwd())]
    return [here / root, Path.cwd() / root, *own_folder, *in_datasets]


def _pictures_in(source: Path, data: DataYaml) -> list[Path]:
    if source.is_dir():
        return list_images(source, expected=_COMPANIONS)
    if source.suffix.lower() in IMAGE_SUFFIXES:
        return [source]
    roots = list(dict.fromkeys([source.parent, *_roots(data)]))
    pictures, moved = [], []
    for line in filter(str.strip, read_text(source).split("\n")):
        entry = _as_path(line)
        # CVAT starts each line with a data/ that it does not write.
        cvat = [source.parent.joinpath(*entry.parts[1:])] if entry.parts[:1] == ("data",) else []
        found = _first_that_exists([*(root / entry for root in roots), *cvat, Path.cwd() / entry])
        if not found and (found := _first_that_exists([_home(data) / tail for tail in _tails(entry)])):
            moved.append(f"{found} for {entry}")
        pictures.append(found or _tidy(source.parent / entry))
    require_files(pictures, f"{source} lists it")
    if moved:
        log.print(
            f"{source}: {len(moved)} images are not where it says, so others are read, such as {moved[0]}"
        )
    return pictures


def _tails(entry: Path) -> list[Path]:
    """The path, then ever shorter ends of it. A bare `images` could hold every split, so it is not one."""
    parts = [part for part in entry.parts if part not in ("..", entry.anchor)]
    return [Path(*parts[start:]) for start in range(len(parts)) if not start or parts[start:] != ["images"]]


def _first_that_exists(paths: Sequence[Path]) -> Path | None:
    return next(filter(os.path.exists, map(_tidy, paths)), None)


def _home(data: DataYaml) -> Path:
    return data.file.parent.resolve()


def _tidy(path: Path) -> Path:
    """Removes `..` without following links, since a linked picture's labels lie beside the link."""
    return Path(os.path.normpath(path))


def _as_path(written: str) -> Path:
    return Path(os.path.expanduser(written.strip().replace("\\", "/")))  # noqa: PTH111 (Path's raises on ~nobody)
