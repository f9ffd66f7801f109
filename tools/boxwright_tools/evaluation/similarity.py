"""How much a detection overlaps an annotated object: by box, oriented box, mask or keypoints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from boxwright_client.detections import Detections
from boxwright_client.overlap import pairwise_iou, prob_iou
from boxwright_tools.datasets.coco import AnnotatedObject, Outline
from boxwright_tools.evaluation.pairing import Finds, Floats, Objects, Overlap, Rows

# pycocotools counts the masks of one call in a byte.
_MASKS_AT_ONCE = 255


class MaskMeasures(NamedTuple):
    """All that AP needs of one image's masks."""

    areas: Floats
    overlaps: Floats  # [masks, objects]: as for boxes, and 0 across categories


def overlaps(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> NDArray[Any]:
    """[len(first), len(second)]: the IoU of boxes, or the ProbIoU of oriented ones."""
    if not first or not second:
        return np.zeros((len(first), len(second)))
    if len(first[0]) == 4:
        rows, columns = ([(x, y, x + w, y + h) for x, y, w, h in boxes] for boxes in (first, second))
        return pairwise_iou(rows, columns)
    return prob_iou(np.array(first, np.float32)[:, None], np.array(second, np.float32)[None])


def of_boxes(objects: Objects, finds: Finds) -> Overlap:
    """IoU or, with a crowd, the share of the detection that lies in it."""

    def overlap(find_rows: Rows, object_rows: Rows) -> Floats:
        x, y, width, height = finds.shapes.take(find_rows, axis=0).T
        true_x, true_y, true_width, true_height = objects.shapes.take(object_rows, axis=0).T
        across = np.minimum(x + width, true_x + true_width) - np.maximum(x, true_x)
        down = np.minimum(y + height, true_y + true_height) - np.maximum(y, true_y)
        shared, own = across.clip(0) * down.clip(0), width * height
        union = np.where(objects.is_crowd[object_rows], own, own + true_width * true_height - shared)
        return np.asarray(np.divide(shared, union, out=np.zeros(len(shared)), where=shared > 0))

    return overlap


def of_oriented_boxes(objects: Objects, finds: Finds) -> Overlap:
    found, true = finds.shapes.astype(np.float32), objects.shapes.astype(np.float32)
    return lambda find_rows, object_rows: prob_iou(found[find_rows], true[object_rows]).astype(float)


def of_keypoints(objects: Objects, true: Floats, found: Floats, sigmas: Sequence[float]) -> Overlap:
    """COCO's object keypoint similarity. `true` is [N,P,3], and `found` [M,P,2]."""
    variances = (2 * np.array(sigmas)) ** 2

    def overlap(find_rows: Rows, object_rows: Rows) -> Floats:
        points, is_labelled = found[find_rows], true[object_rows, :, 2] > 0
        gaps = points - true[object_rows, :, :2]
        # An object with no labelled point draws the detections within a box's length of it.
        is_bare = ~is_labelled.any(axis=1)
        corner, sides = np.split(objects.shapes[object_rows[is_bare], None], 2, axis=2)
        gaps[is_bare] = points[is_bare] - points[is_bare].clip(corner - sides, corner + 2 * sides)
        is_labelled[is_bare] = True
        errors = (gaps**2).sum(axis=2) / variances / (objects.areas[object_rows, None] + np.spacing(1)) / 2
        return np.asarray(np.exp(-errors).sum(axis=1, where=is_labelled) / is_labelled.sum(axis=1))

    return overlap


def measure_masks(
    instances: Sequence[AnnotatedObject], found: Detections, category_ids: Mapping[int, int]
) -> MaskMeasures:
    """Of one image and its objects."""
    masks = [
        {"size": found.image_size, "counts": each} for each in (found.masks.counts if found.masks else ())
    ]
    rows, columns = defaultdict(list), defaultdict(list)
    for row, class_id in enumerate(found.class_ids.tolist()):
        rows[category_ids.get(class_id)].append(row)
    for column, instance in enumerate(instances):
        if instance.category_id in rows and (outline := instance.outline):
            columns[instance.category_id].append(
                (column, _as_rle(outline, *found.image_size), bool(instance.iscrowd))
            )
    table = np.zeros((len(masks), len(instances)))
    for id_, objects in columns.items():
        places, true, is_crowd = map(list, zip(*objects, strict=True))
        table[np.array(rows[id_])[:, None], places] = coco_mask.iou(
            [masks[row] for row in rows[id_]], true, is_crowd
        )
    parts = (masks[start : start + _MASKS_AT_ONCE] for start in range(0, len(masks), _MASKS_AT_ONCE))
    return MaskMeasures(np.concatenate([np.empty(0), *map(coco_mask.area, parts)]), table)


def of_masks(measures: Sequence[MaskMeasures], kept: Rows, columns: Rows) -> Overlap:
    """`kept` has each find's place among all the masks, and `columns` each object's in its image's table."""
    values = np.concatenate([each.overlaps.ravel() for each in measures])
    masks, objects = np.array([each.overlaps.shape for each in measures]).T
    widths = np.repeat(objects, masks)
    starts = (widths.cumsum() - widths)[kept]
    return lambda find_rows, object_rows: values[starts[find_rows] + columns[object_rows]]


def _as_rle(outline: Outline, height: int, width: int) -> Any:
    if isinstance(outline, list):
        pieces = coco_mask.frPyObjects(outline, height, width)
        return pieces[0] if len(pieces) == 1 else coco_mask.merge(pieces)
    return coco_mask.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline
