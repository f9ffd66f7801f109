"""A classifier's dataset: a folder of pictures for each class."""

from pathlib import Path

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.annotated_images import DEFAULT_SPLIT, choose_split, is_usual_split
from boxwright_tools.datasets.image_files import LeftOut, list_images

_CVAT_UNLABELLED = "no_label"


def split_folder(folder: Path, split: str | None) -> Path:
    """`folder` holds a folder for each split or, if no split is asked for, may hold the classes itself."""
    if not folder.is_dir():
        raise BoxwrightError(f"{folder} is not a folder; a classifier is scored on a folder for each class")
    names = sorted(path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
    # A class may be called "train", but then its neighbours are not splits.
    splits = list(filter(is_usual_split, names))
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
