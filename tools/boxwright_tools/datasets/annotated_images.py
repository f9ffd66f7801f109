"""Picture files with their annotations, whichever format they were read from."""

from pathlib import Path
from typing import NamedTuple

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.coco import Annotations, read_annotations


class AnnotatedImages(NamedTuple):
    paths: list[Path]  # one for each of `annotations.images`
    annotations: Annotations
    in_fractions: bool = False  # of each picture's width and height, rather than in pixels


def open_coco(folder: Path, annotations_file: Path) -> AnnotatedImages:
    annotations = read_annotations(annotations_file)
    paths = [folder / image.path for image in annotations.images]
    require_files(paths, "check --images")
    return AnnotatedImages(paths, annotations)


def require_files(paths: list[Path], advice: str) -> None:
    """All must be there: AP over some of them would pass for the whole dataset's."""
    if missing := [path for path in paths if not path.is_file()]:
        raise BoxwrightError(
            f"{len(missing)} of the {len(paths)} annotated images are missing, such as {missing[0]}; {advice}"
        )
