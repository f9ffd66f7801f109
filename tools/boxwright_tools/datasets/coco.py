"""A COCO instances file, read so that no flaw in it changes a score unnoticed."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np

from boxwright_client import oriented
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import has_roboflow_heading

Outline = list[list[float]] | dict[str, Any]  # polygons, or run lengths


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
    supercategory: Any = None
    keypoints: Any = None  # their names


class AnnotatedObject(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: int | bool | None = 0
    segmentation: Outline | None = None
    id: Any = None  # only to name it in messages
    keypoints: Any = None  # checked only where a model gives keypoints
    attributes: Any = None  # CVAT's
    # Set on reading a box with a rotation: its centre, sides and angle in radians. `bbox` is then around it.
    turned_box: list[float] | None = None

    @property
    def outline(self) -> Outline | None:
        """Its segmentation, without any polygon of fewer than three points, which covers nothing."""
        given = self.segmentation
        return [polygon for polygon in given if len(polygon) >= 6] if isinstance(given, list) else given


class Annotations(msgspec.Struct):
    """The parts of a COCO instances file that scoring reads."""

    images: list[Image]
    categories: list[Category]
    annotations: list[AnnotatedObject] = []  # a test set has none
    kpt_oks_sigmas: list[float] | None = None  # Ultralytics' name for each keypoint's tolerance

    @property
    def has_masks(self) -> bool:
        return any(instance.segmentation for instance in self.annotations)


class _UnreadOutline(AnnotatedObject):
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # type: ignore[assignment]


class _UnreadOutlines(Annotations):
    annotations: list[_UnreadOutline] = []  # type: ignore[assignment]


def read_annotations(path: Path, needs_outlines: bool = True) -> Annotations:
    """Reads and checks the file. In the result, ids have one spelling, and each `bbox` is upright."""
    try:
        annotations = _decode(path.read_bytes(), needs_outlines)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BoxwrightError(f"{path} is not a COCO instances file: {error}") from error
    if fault := next(_faults(annotations), None):
        raise BoxwrightError(f"{path}: {fault}")
    images = {id_key(image.id): image for image in annotations.images}
    for image_id, instances in by_image(annotations.annotations).items():
        if image := images.get(id_key(image_id)):
            for instance in instances:
                instance.image_id = image.id
                _apply_rotation(instance, image)
    is_zero_used = any(instance.category_id == 0 for instance in annotations.annotations)
    if not is_zero_used and has_roboflow_heading(msgspec.to_builtins(annotations.categories)):
        annotations.categories = [category for category in annotations.categories if category.id != 0]
    for doubt in _doubts(annotations):
        log.print(f"warning: {path}: {doubt}")
    return annotations


def _decode(content: bytes, needs_outlines: bool) -> Annotations:
    """Not strictly, because labelling tools write numbers as text, and whole numbers as 1.0."""
    try:
        if needs_outlines:
            return msgspec.json.decode(content, type=Annotations, strict=False)
        # Outlines are most of a file, and matter to a box only if it may have a rotation.
        annotations: Annotations = msgspec.json.decode(content, type=_UnreadOutlines, strict=False)
        for each in annotations.annotations:
            each.segmentation = (
                msgspec.json.decode(cast(bytes, each.segmentation), type=Outline | None, strict=False)
                if each.attributes
                else None
            )
        return annotations
    except (msgspec.DecodeError, UnicodeError):
        # Python's reader is four times slower, but also takes NaN, byte order marks and UTF-16.
        return msgspec.convert(json.loads(content), Annotations, strict=False)


def by_image(instances: Iterable[AnnotatedObject]) -> defaultdict[int | str, list[AnnotatedObject]]:
    groups = defaultdict(list)
    for instance in instances:
        groups[instance.image_id].append(instance)
    return groups


def id_key(image_id: int | str) -> tuple[int, str]:
    """A sort key that is equal for 139 and "139". Numbers sort by value, as they do in pycocotools."""
    text = str(image_id)
    return len(text) if text.isdigit() else 0, text


def name_some(names: Sequence[str]) -> str:
    shown = 12
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _rotation(instance: AnnotatedObject) -> float | None:
    """CVAT's rotation, in degrees clockwise about the box's centre. NaN if it is not a number."""
    degrees = instance.attributes.get("rotation") if isinstance(instance.attributes, dict) else None
    # An outline is saved as it lies, with the box around it.
    if degrees in (None, "") or instance.segmentation:
        return None
    try:
        return float(degrees)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _apply_rotation(instance: AnnotatedObject, image: Image) -> None:
    if (degrees := _rotation(instance)) is None:
        return
    x, y, width, height = instance.bbox
    instance.turned_box = [x + width / 2, y + height / 2, width, height, math.radians(degrees % 360)]
    if degrees % 180:
        # A turned box's corners may lie outside the picture, where no detection reaches.
        (corners,) = oriented.corners(np.array([instance.turned_box], np.float32))
        corners = corners.clip(0, (image.width or math.inf, image.height or math.inf))
        instance.bbox = (*corners.min(axis=0).tolist(), *np.ptp(corners, axis=0).tolist())
        instance.area = instance.area or width * height


def _faults(annotations: Annotations) -> Iterator[str]:
    for kind, entries in (("images", annotations.images), ("categories", annotations.categories)):
        counts = Counter(str(entry.id) for entry in entries)
        if repeated := [name for name, count in counts.items() if count > 1]:
            yield f"several {kind} have the id {name_some(repeated)}; give each its own"
    categories = {category.id for category in annotations.categories}
    for index, instance in enumerate(annotations.annotations):
        outline = instance.segmentation if isinstance(instance.segmentation, list) else []
        if instance.category_id not in categories:
            fault = f"category_id {instance.category_id}, which is not among the categories"
        elif not all(map(math.isfinite, instance.bbox)) or min(instance.bbox[2:]) < 0:
            fault = f"bbox {list(instance.bbox)}, which is not x, y, width and height"
        elif not 0 <= (instance.area or 0) < math.inf:
            fault = f"area {instance.area}"
        elif outline and not math.isfinite(sum(map(sum, outline))):
            fault = "NaN or infinity in its segmentation"
        elif not math.isfinite(_rotation(instance) or 0):
            fault = f"rotation {instance.attributes['rotation']!r:.40}, which is not a number of degrees"
        else:
            continue
        yield f"{name_instance(index, instance)} has {fault}"
    boxes = [instance.bbox for instance in annotations.annotations]
    if all(max(box) <= 1 for box in boxes) and any(number % 1 for box in boxes for number in box):
        yield "every bbox is within 0-1, but COCO's are in pixels; multiply them by their image's size"
    if _are_corners(annotations):
        yield "each bbox fits its image as two corners, but COCO's are x, y, width and height; convert them"


def _doubts(annotations: Annotations) -> Iterator[str]:
    images, instances = {image.id: image for image in annotations.images}, annotations.annotations
    # Not a fault, because cutting down `images` alone is a usual way to make a subset.
    if strays := [repr(instance.image_id) for instance in instances if instance.image_id not in images]:
        ids = name_some(list(dict.fromkeys(strays)))
        yield f"{len(strays)} annotations are left out, because no image has their image_id: {ids}"
    beyond = [
        name_instance(index, instance)
        for index, instance in enumerate(instances)
        if instance.image_id in images and _is_beyond(instance, images[instance.image_id])
    ]
    if beyond:
        yield (
            f"{len(beyond)} boxes reach far outside their image, first {beyond[0]}; "
            "a bbox is x, y, width and height, not two corners"
        )


def _is_beyond(instance: AnnotatedObject, image: Image) -> bool:
    x, y, width, height = instance.bbox
    return x + width > 1.1 * (image.width or math.inf) or y + height > 1.1 * (image.height or math.inf)


def _are_corners(annotations: Annotations) -> bool:
    """Whether every box makes sense as two corners, and some make none as they stand."""
    images, is_any_beyond = {id_key(image.id): image for image in annotations.images}, False
    for instance in annotations.annotations:
        if image := images.get(id_key(instance.image_id)):
            left, top, right, bottom = instance.bbox
            width, height = image.width or math.inf, image.height or math.inf
            if not (left <= right <= width + 1 and top <= bottom <= height + 1):
                return False
            is_any_beyond |= _is_beyond(instance, image)
    return is_any_beyond


def name_instance(index: int, instance: AnnotatedObject) -> str:
    place = f"annotations[{index}]"
    return place if instance.id is None else f"annotation {instance.id} ({place})"
