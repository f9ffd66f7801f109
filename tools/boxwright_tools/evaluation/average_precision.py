"""Average precision of every kind of result that both a model and its annotations have."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import AnnotatedObject, Annotations, Image, id_key
from boxwright_tools.evaluation import keypoints
from boxwright_tools.evaluation.comparison import AveragePrecision, Comparison, Kind, Row, compare
from boxwright_tools.evaluation.label_matching import match_categories

# Low enough to trace the whole precision-recall curve, as published figures do.
SCORE_THRESHOLD = 0.001
# How many detections of a class count in an image: COCO's number, and Ultralytics' for oriented boxes.
COCO_MOST_DETECTIONS = 100
MOST_ORIENTED_DETECTIONS = 300


class Scores(NamedTuple):
    box: AveragePrecision
    mask: AveragePrecision | None
    keypoints: AveragePrecision | None = None
    oriented: AveragePrecision | None = None


def score(
    annotations: Annotations,
    found: Mapping[Any, Detections],
    labels: Sequence[str],
    most: int | None = None,
    keypoint_names: keypoints.KeypointNames = (),
) -> Scores:
    """AP over the images in `found`, whose keys are their ids.

    `most` detections count for each class and image. By default, as many count as in published figures.
    """
    category_ids = match_categories(labels, annotations).category_ids
    if found and (points := next(iter(found.values())).keypoints) is not None:
        annotations = keypoints.in_model_order(annotations, points.shape[1], keypoint_names, category_ids)
    comparisons = compare_all(annotations, found, category_ids, most)
    overall = {kind: comparison.overall for kind, comparison in comparisons.items()}
    return Scores(overall["box"], overall.get("mask"), overall.get("keypoints"), overall.get("oriented"))


def compare_all(
    annotations: Annotations,
    found: Mapping[Any, Detections],
    category_ids: Mapping[int, int],
    most: int | None = None,
) -> dict[Kind, Comparison]:
    """Scores each kind of result. A `Mark`'s image is the place of its id in `sorted(found, key=id_key)`."""
    images = [image for image in annotations.images if image.id in found]
    for image in images:
        _check_size(image, found[image.id])
    instances = [instance for instance in annotations.annotations if instance.image_id in found]
    if all(instance.iscrowd for instance in instances):
        raise BoxwrightError("these images have no annotated objects, so there is no AP to give")
    # Numbered afresh: pycocotools cannot sort ids of two types, and takes annotation 0 for "no match".
    numbers = {image_id: number for number, image_id in enumerate(sorted(found, key=id_key))}
    objects = [
        _coco_instance(instance) | {"id": number, "image_id": numbers[instance.image_id]}
        for number, instance in enumerate(annotations.annotations, 1)
        if instance.image_id in found
    ]
    results = [row for image in images for row in found[image.id].to_coco(numbers[image.id], category_ids)]
    dataset = {
        "info": {},
        "images": [
            {"id": numbers[image_id], "height": each.image_size[0], "width": each.image_size[1]}
            for image_id, each in found.items()
        ],
        "categories": msgspec.to_builtins(annotations.categories),
    }

    def run(kind: Kind, truth: list[Row], usual: int, sigmas: list[float] | None = None) -> None:
        # pycocotools sizes a result by the first of box, mask and keypoints that it has.
        hidden = {"mask": ("bbox",), "keypoints": ("bbox", "segmentation")}.get(kind, ())
        rows = [{key: value for key, value in row.items() if key not in hidden} for row in results]
        comparisons[kind] = compare(kind, {**dataset, "annotations": truth}, rows, most or usual, sigmas)

    comparisons: dict[Kind, Comparison] = {}
    run("box", objects, COCO_MOST_DETECTIONS)
    sample = next(iter(found.values()))
    if sample.oriented_boxes is not None and (turned := _with_oriented_boxes(objects)):
        run("oriented", turned, MOST_ORIENTED_DETECTIONS)
    if sample.keypoints is not None:
        count = sample.keypoints.shape[1]
        if posed := _with_keypoints(objects, annotations, count):
            run("keypoints", posed, keypoints.COCO_MOST_POSES, keypoints.sigmas_for(annotations, count))
    if all(each.masks is not None for each in found.values()) and (outlined := _with_outlines(objects)):
        run("mask", outlined, COCO_MOST_DETECTIONS)
    return comparisons


def _check_size(image: Image, detections: Detections) -> None:
    if image.height and image.width and (image.height, image.width) != detections.image_size:
        height, width = detections.image_size
        raise BoxwrightError(
            f"{image.file_name} is {width}x{height} when upright, but is annotated as "
            f"{image.width}x{image.height}: it was resized, or annotated without its EXIF rotation"
        )


def _coco_instance(instance: AnnotatedObject) -> dict[str, Any]:
    # Some tools write an area of 0 for every object, which would make all of them small.
    area = instance.area or instance.bbox[2] * instance.bbox[3]
    outline = instance.segmentation
    if isinstance(outline, list):
        # pycocotools fails on a polygon of fewer than three points, which covers nothing.
        outline = [polygon for polygon in outline if len(polygon) >= 6]
    fields = msgspec.structs.asdict(instance) | {"iscrowd": int(bool(instance.iscrowd))}
    return {**fields, "area": area, "bbox": list(instance.bbox), "segmentation": outline}


def _with_outlines(objects: list[Row]) -> list[Row]:
    outlined = [row for row in objects if row["segmentation"]]
    if outlined and (bare := len(objects) - len(outlined)):
        log.print(f"{bare} of {len(objects)} annotations have no segmentation, and are left out of mask AP")
    return outlined


def _with_keypoints(objects: list[Row], annotations: Annotations, count: int) -> list[Row]:
    all_points = keypoints.annotated_points(annotations, count)
    posed = []
    for row in objects:
        instance, points = annotations.annotations[row["id"] - 1], all_points[row["id"] - 1]
        area = instance.area or keypoints.BOX_FILL * row["area"]
        labelled = np.count_nonzero(points[:, 2] > 0)
        posed.append(row | {"keypoints": points.ravel().tolist(), "num_keypoints": labelled, "area": area})
    if any(row["num_keypoints"] for row in posed):
        return posed
    log.print("the annotations have no keypoints, so there is no keypoint AP")
    return []


def _with_oriented_boxes(objects: list[Row]) -> list[Row]:
    """Gives each object an oriented box: its turned box, or the smallest rectangle around its polygons."""
    boxes = [row["turned_box"] or _smallest_rectangle(row["segmentation"]) for row in objects]
    if not any(boxes):
        log.print("the annotations have no corners or polygons, so there is no oriented AP")
        return []
    if bare := boxes.count(None):
        log.print(f"{bare} of {len(objects)} annotations have no corners, and are taken as upright boxes")
    return [
        row | {"oriented_box": box or _upright(*row["bbox"])} for row, box in zip(objects, boxes, strict=True)
    ]


def _smallest_rectangle(polygons: object) -> list[float] | None:
    if not isinstance(polygons, list) or not polygons:
        return None
    points = [point for polygon in polygons for point in zip(polygon[::2], polygon[1::2], strict=False)]
    centre, sides, degrees = cv2.minAreaRect(np.array(points, np.float32))
    return [*centre, *sides, math.radians(degrees)]


def _upright(x: float, y: float, width: float, height: float) -> list[float]:
    return [x + width / 2, y + height / 2, width, height, 0.0]
