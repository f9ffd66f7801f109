"""COCO average precision, by pycocotools, with categories matched to a model's labels by name."""

import io
import json
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

# Low enough to trace the whole precision-recall curve, as published figures do.
SCORE_THRESHOLD = 0.001

# Darknet's and Pascal VOC's names for COCO classes, as `_plain` writes them.
_SYNONYMS = {
    "aeroplane": "airplane",
    "doughnut": "donut",
    "hairdryer": "hairdrier",
    "mobilephone": "cellphone",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "television": "tv",
    "tvmonitor": "tv",
}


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


class Matching(NamedTuple):
    category_ids: dict[int, int]  # by class id
    unmatched_labels: list[str]  # their detections are left out
    unmatched_categories: list[str]  # annotated, but unknown to the model: they score 0


class AveragePrecision(NamedTuple):
    """A size that no annotated object has is None."""

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


class Scores(NamedTuple):
    box: AveragePrecision
    mask: AveragePrecision | None


def read_annotations(path: Path) -> Annotations:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), Annotations)
    except (ValueError, msgspec.ValidationError) as error:
        raise BoxwrightError(f"{path} is not a COCO instances file: {error}") from error


def match_categories(labels: Sequence[str], annotations: Annotations) -> Matching:
    """Names that are equal match first; then case, spacing, punctuation and usual synonyms are set aside."""
    annotated = {instance.category_id for instance in annotations.annotations}
    # Where two categories share a name, as in Roboflow's exports, the one in use comes last and wins.
    categories = sorted(annotations.categories, key=lambda category: category.id in annotated)
    by_name = {category.name: category.id for category in categories}
    by_plain_name = {_plain(category.name): category.id for category in categories}
    matches = [by_name.get(label, by_plain_name.get(_plain(label))) for label in labels]
    category_ids = {class_id: match for class_id, match in enumerate(matches) if match is not None}
    missed = annotated.difference(matches)
    if not category_ids or (annotated and missed == annotated):
        names = [category.name for category in annotations.categories]
        raise BoxwrightError(
            f"no label of the model ({_name_some(labels)}) is an annotated category ({_name_some(names)}); "
            "build it with --labels that match"
        )
    return Matching(
        category_ids,
        list(dict.fromkeys(label for label, match in zip(labels, matches, strict=True) if match is None)),
        [category.name for category in categories if category.id in missed],
    )


def match_and_report(labels: Sequence[str], annotations: Annotations) -> Matching:
    matching = match_categories(labels, annotations)
    if matching.unmatched_labels:
        log.print(f"labels that are no category, and are left out: {_name_some(matching.unmatched_labels)}")
    if matching.unmatched_categories:
        log.print(f"categories that are no label, and score 0: {_name_some(matching.unmatched_categories)}")
    return matching


def score(annotations: Annotations, found: Mapping[Any, Detections], labels: Sequence[str]) -> Scores:
    """AP over the images in `found`, whose keys are their ids. Mask AP needs masks on both sides."""
    category_ids = match_categories(labels, annotations).category_ids
    images = [image for image in annotations.images if image.id in found]
    for image in images:
        _check_size(image, found[image.id])
    instances = [instance for instance in annotations.annotations if instance.image_id in found]
    if all(instance.iscrowd for instance in instances):
        raise BoxwrightError("these images have no annotated objects, so there is no AP to give")
    dataset: dict[str, Any] = {
        "info": {},
        "images": [
            {"id": image_id, "height": each.image_size[0], "width": each.image_size[1]}
            for image_id, each in found.items()
        ],
        "categories": msgspec.to_builtins(annotations.categories),
        # pycocotools takes an id of 0 for "no match", so they are numbered afresh.
        "annotations": [_coco_instance(instance, number) for number, instance in enumerate(instances, 1)],
    }
    results = [row for image in images for row in found[image.id].to_coco(image.id, category_ids)]
    box = _average_precision(dataset, results, "bbox")
    if not annotations.has_masks or any(detections.masks is None for detections in found.values()):
        return Scores(box, None)
    outlined = [instance for instance in dataset["annotations"] if instance["segmentation"]]
    # With a box beside it, pycocotools would size a mask by the box's area.
    results = [{key: value for key, value in row.items() if key != "bbox"} for row in results]
    return Scores(box, _average_precision({**dataset, "annotations": outlined}, results, "segm"))


def _name_some(names: Sequence[str]) -> str:
    shown = 12
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _plain(name: str) -> str:
    plain = "".join(name.casefold().replace("_", " ").replace("-", " ").split())
    return _SYNONYMS.get(plain, plain)


def _check_size(image: Image, detections: Detections) -> None:
    if image.height and image.width and (image.height, image.width) != detections.image_size:
        height, width = detections.image_size
        raise BoxwrightError(
            f"{image.file_name} is {width}x{height} when upright, but is annotated as "
            f"{image.width}x{image.height}: it was resized, or annotated without its EXIF rotation"
        )


def _coco_instance(instance: Instance, number: int) -> dict[str, Any]:
    area = instance.bbox[2] * instance.bbox[3] if instance.area is None else instance.area
    outline = instance.segmentation
    if isinstance(outline, list):
        # pycocotools fails on a polygon of fewer than three points, which covers nothing.
        outline = [polygon for polygon in outline if len(polygon) >= 6]
    fields = msgspec.structs.asdict(instance)
    return {**fields, "id": number, "area": area, "bbox": list(instance.bbox), "segmentation": outline}


def _average_precision(dataset: dict[str, Any], results: list[dict[str, Any]], kind: str) -> AveragePrecision:
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = dataset
        truth.createIndex()
        # `loadRes` fails on an empty list.
        evaluation = COCOeval(truth, truth.loadRes(results) if results else COCO(), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    ap, ap50, ap75, *by_size = map(float, evaluation.stats[:6])
    return AveragePrecision(ap, ap50, ap75, *(None if value < 0 else value for value in by_size))
