"""COCO average precision, by pycocotools."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import msgspec
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import Annotations, Image, Instance, id_key
from boxwright_tools.evaluation.categories import match_categories

# Low enough to trace the whole precision-recall curve, as published figures do.
SCORE_THRESHOLD = 0.001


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


def score(annotations: Annotations, found: Mapping[Any, Detections], labels: Sequence[str]) -> Scores:
    """AP over the images in `found`, whose keys are their ids. Mask AP needs masks on both sides."""
    category_ids = match_categories(labels, annotations).category_ids
    images = [image for image in annotations.images if image.id in found]
    for image in images:
        _check_size(image, found[image.id])
    instances = [instance for instance in annotations.annotations if instance.image_id in found]
    if all(instance.iscrowd for instance in instances):
        raise BoxwrightError("these images have no annotated objects, so there is no AP to give")
    # Numbered afresh: pycocotools cannot sort ids of two types, and takes annotation 0 for "no match".
    numbers = {image_id: number for number, image_id in enumerate(sorted(found, key=id_key))}
    dataset: dict[str, Any] = {
        "info": {},
        "images": [
            {"id": numbers[image_id], "height": each.image_size[0], "width": each.image_size[1]}
            for image_id, each in found.items()
        ],
        "categories": msgspec.to_builtins(annotations.categories),
        "annotations": [
            _coco_instance(instance) | {"id": number, "image_id": numbers[instance.image_id]}
            for number, instance in enumerate(instances, 1)
        ],
    }
    results = [row for image in images for row in found[image.id].to_coco(numbers[image.id], category_ids)]
    box = _average_precision(dataset, results, "bbox")
    if not annotations.has_masks or any(detections.masks is None for detections in found.values()):
        return Scores(box, None)
    outlined = [instance for instance in dataset["annotations"] if instance["segmentation"]]
    if bare := len(instances) - len(outlined):
        log.print(f"{bare} of {len(instances)} annotations have no segmentation, and are left out of mask AP")
    # With a box beside it, pycocotools would size a mask by the box's area.
    results = [{key: value for key, value in row.items() if key != "bbox"} for row in results]
    return Scores(box, _average_precision({**dataset, "annotations": outlined}, results, "segm"))


def _check_size(image: Image, detections: Detections) -> None:
    if image.height and image.width and (image.height, image.width) != detections.image_size:
        height, width = detections.image_size
        raise BoxwrightError(
            f"{image.file_name} is {width}x{height} when upright, but is annotated as "
            f"{image.width}x{image.height}: it was resized, or annotated without its EXIF rotation"
        )


def _coco_instance(instance: Instance) -> dict[str, Any]:
    # Some tools write an area of 0 for every object, which would make all of them small.
    area = instance.area or instance.bbox[2] * instance.bbox[3]
    outline = instance.segmentation
    if isinstance(outline, list):
        # pycocotools fails on a polygon of fewer than three points, which covers nothing.
        outline = [polygon for polygon in outline if len(polygon) >= 6]
    fields = msgspec.structs.asdict(instance) | {"iscrowd": int(bool(instance.iscrowd))}
    return {**fields, "area": area, "bbox": list(instance.bbox), "segmentation": outline}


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
