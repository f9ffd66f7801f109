"""Average precision of every kind of result that both a model and its annotations have."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.datasets.coco import AnnotatedObject, Annotations, Image, by_image, id_key
from boxwright_tools.evaluation import keypoints, similarity
from boxwright_tools.evaluation.comparison import AveragePrecision, Comparison, Kind, compare
from boxwright_tools.evaluation.label_matching import match_categories
from boxwright_tools.evaluation.pairing import Finds, Floats, Objects, Overlap, Rows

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
    measured: Mapping[Any, similarity.MaskMeasures] | None = None,
) -> dict[Kind, Comparison]:
    """Scores each kind of result. A `Mark`'s image is the place of its id in `sorted(found, key=id_key)`.

    `measured` has each image's masks, if they were measured as they came.
    """
    for image in annotations.images:
        if image.id in found:
            _check_size(image, found[image.id])
    rows = [row for row, instance in enumerate(annotations.annotations) if instance.image_id in found]
    instances = [annotations.annotations[row] for row in rows]
    if all(instance.iscrowd for instance in instances):
        raise BoxwrightError("these images have no annotated objects, so there is no AP to give")
    images = {image_id: number for number, image_id in enumerate(sorted(found, key=id_key))}
    categories = {
        id_: number for number, id_ in enumerate(sorted(each.id for each in annotations.categories))
    }
    answers = [found[image_id] for image_id in images]
    objects = _objects(instances, images, categories)
    finds, kept = _finds(answers, {class_id: categories[id_] for class_id, id_ in category_ids.items()})

    def run(kind: Kind, objects: Objects, finds: Finds, overlap: Overlap, usual: int) -> None:
        comparisons[kind] = compare(kind, objects, finds, overlap, most or usual, list(categories))

    def column(name: str) -> Floats:
        return np.asarray(np.concatenate([getattr(each, name) for each in answers])[kept], float)

    comparisons: dict[Kind, Comparison] = {}
    run("box", objects, finds, similarity.of_boxes(objects, finds), COCO_MOST_DETECTIONS)
    if answers[0].oriented_boxes is not None and (boxes := _oriented_boxes(instances)):
        true, turned = np.array(boxes), column("oriented_boxes")
        both = (
            objects._replace(shapes=true, areas=_areas(true)),
            finds._replace(shapes=turned, areas=_areas(turned)),
        )
        run("oriented", *both, similarity.of_oriented_boxes(*both), MOST_ORIENTED_DETECTIONS)
    if answers[0].keypoints is not None:
        count = answers[0].keypoints.shape[1]
        true = np.array(keypoints.annotated_points(annotations, count))[rows]
        if posed := _posed(objects, instances, true):
            points = column("keypoints")[..., :2]
            overlap = similarity.of_keypoints(posed, true, points, keypoints.sigmas_for(annotations, count))
            spanned = finds._replace(areas=np.ptp(points, axis=1).prod(axis=1))
            run("keypoints", posed, spanned, overlap, keypoints.COCO_MOST_POSES)
    if all(each.masks is not None for each in answers) and (outlined := _outlined(instances)):
        own = by_image(instances)
        measures = [
            measured[id_] if measured else similarity.measure_masks(own[id_], found[id_], category_ids)
            for id_ in images
        ]
        counters = {id_: itertools.count() for id_ in own}
        columns = np.array([next(counters[each.image_id]) for each in instances])
        overlap = similarity.of_masks(measures, kept, columns[outlined])
        masked = finds._replace(areas=np.concatenate([each.areas for each in measures])[kept])
        run("mask", Objects._make(each[outlined] for each in objects), masked, overlap, COCO_MOST_DETECTIONS)
    return comparisons


def _check_size(image: Image, detections: Detections) -> None:
    if image.height and image.width and (image.height, image.width) != detections.image_size:
        height, width = detections.image_size
        raise BoxwrightError(
            f"{image.file_name} is {width}x{height} when upright, but is annotated as "
            f"{image.width}x{image.height}: it was resized, or annotated without its EXIF rotation"
        )


def _objects(
    instances: Sequence[AnnotatedObject], images: Mapping[Any, int], categories: Mapping[int, int]
) -> Objects:
    is_crowd = np.array([bool(each.iscrowd) for each in instances])
    return Objects(
        np.array([images[each.image_id] for each in instances]),
        np.array([categories[each.category_id] for each in instances]),
        np.array([each.bbox for each in instances], float),
        # Some tools write an area of 0 for every object, which would make all of them small.
        np.array([each.area or each.bbox[2] * each.bbox[3] for each in instances], float),
        is_crowd,
        is_ignored=is_crowd,
    )


def _finds(answers: Sequence[Detections], categories: Mapping[int, int]) -> tuple[Finds, Rows]:
    """The detections whose classes have a category, and their places among all."""
    class_ids = np.concatenate([each.class_ids for each in answers])
    by_class = [categories.get(class_id, -1) for class_id in range(class_ids.max(initial=0) + 1)]
    own = np.array(by_class)[class_ids]
    kept = np.flatnonzero(own >= 0)
    boxes = np.concatenate([each.boxes for each in answers]).take(kept, axis=0)
    boxes[:, 2:] -= boxes[:, :2]
    shapes, images = boxes.astype(float), np.repeat(np.arange(len(answers)), list(map(len, answers)))
    scores = np.concatenate([each.scores for each in answers])
    return Finds(images[kept], own[kept], shapes, _areas(shapes), scores[kept]), kept


def _areas(shapes: Floats) -> Floats:
    return shapes[:, 2] * shapes[:, 3]


def _outlined(instances: Sequence[AnnotatedObject]) -> list[int]:
    rows = [row for row, instance in enumerate(instances) if instance.outline]
    if rows and (bare := len(instances) - len(rows)):
        log.print(f"{bare} of {len(instances)} annotations have no segmentation, and are left out of mask AP")
    return rows


def _posed(objects: Objects, instances: Sequence[AnnotatedObject], points: Floats) -> Objects | None:
    has_points = (points[..., 2] > 0).any(axis=1)
    if not has_points.any():
        log.print("the annotations have no keypoints, so there is no keypoint AP")
        return None
    fills = np.array([1 if each.area else keypoints.BOX_FILL for each in instances])
    return objects._replace(areas=fills * objects.areas, is_ignored=objects.is_crowd | ~has_points)


def _oriented_boxes(instances: Sequence[AnnotatedObject]) -> list[list[float]]:
    """Each object's turned box, or the smallest rectangle around its polygons."""
    boxes = [each.turned_box or _smallest_rectangle(each.outline) for each in instances]
    if not any(boxes):
        log.print("the annotations have no corners or polygons, so there is no oriented AP")
        return []
    if bare := boxes.count(None):
        log.print(f"{bare} of {len(boxes)} annotations have no corners, and are taken as upright boxes")
    return [box or _upright(*each.bbox) for each, box in zip(instances, boxes, strict=True)]


def _smallest_rectangle(polygons: object) -> list[float] | None:
    if not isinstance(polygons, list) or not polygons:
        return None
    import cv2  # here, so that other tasks do not wait for it

    points = [point for polygon in polygons for point in zip(polygon[::2], polygon[1::2], strict=False)]
    centre, sides, degrees = cv2.minAreaRect(np.array(points, np.float32))
    return [*centre, *sides, math.radians(degrees)]


def _upright(x: float, y: float, width: float, height: float) -> list[float]:
    return [x + width / 2, y + height / 2, width, height, 0.0]
