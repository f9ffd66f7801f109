"""A COCO instances file."""

import json
from pathlib import Path
from typing import Any

import msgspec

from boxwright_client.errors import BoxwrightError


class Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: int | None = None
    width: int | None = None

    @property
    def path(self) -> Path:
        """Tools that run on Windows write backslashes."""
        return Path(self.file_name.replace("\\", "/"))


class Category(msgspec.Struct):
    id: int
    name: str


class Instance(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: int | bool = 0
    segmentation: list[list[float]] | dict[str, Any] | None = None


class Annotations(msgspec.Struct):
    """The parts of a COCO instances file that scoring reads."""

    images: list[Image]
    categories: list[Category]
    annotations: list[Instance] = []  # a test set has none

    @property
    def has_masks(self) -> bool:
        return any(instance.segmentation for instance in self.annotations)


def read_annotations(path: Path) -> Annotations:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), Annotations)
    except (ValueError, msgspec.ValidationError) as error:
        raise BoxwrightError(f"{path} is not a COCO instances file: {error}") from error
