"""How much a detection overlaps an annotated object: by box, oriented box, mask or keypoints."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from boxwright_client.masks import Masks
from boxwright_client.overlap import pairwise_iou, prob_iou
from boxwright_tools.evaluation.pairing import Finds, Floats, Objects, Overlap, Rows, starts_of_runs

Rle = dict[str, Any]
Outline = list[list[float]] | Rle  # a COCO `segmentation`

# pycocotools counts the masks of one call in a byte.
_MASKS_AT_ONCE = 255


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


def of_masks(objects: Objects, outlines: Sequence[Outline], found: Sequence[Rle]) -> Overlap:
    def overlap(find_rows: Rows, object_rows: Rows) -> Floats:
        firsts = starts_of_runs(find_rows)
        # Finds that start with the same object have all the same ones, and share a table.
        tables = [np.empty(0)]
        for start, stop in pairwise([*starts_of_runs(object_rows[firsts]), len(firsts)]):
            masks = [found[row] for row in find_rows[firsts[start:stop]].tolist()]
            rows = object_rows[firsts[start] : firsts[start + 1] if start + 1 < len(firsts) else None]
            true = [_as_rle(outlines[row], *masks[0]["size"]) for row in rows.tolist()]
            tables.append(coco_mask.iou(masks, true, objects.is_crowd[rows].tolist()).ravel())
        return np.concatenate(tables)

    return overlap


def rles_of(masks: Masks) -> list[Rle]:
    return [{"size": masks.image_size, "counts": counts} for counts in masks.counts]


def mask_areas(masks: Sequence[Rle]) -> Floats:
    parts = (masks[start : start + _MASKS_AT_ONCE] for start in range(0, len(masks), _MASKS_AT_ONCE))
    return np.concatenate([np.empty(0), *map(coco_mask.area, parts)])


def _as_rle(outline: Outline, height: int, width: int) -> Any:
    if isinstance(outline, list):
        pieces = coco_mask.frPyObjects(outline, height, width)
        return pieces[0] if len(pieces) == 1 else coco_mask.merge(pieces)
    return coco_mask.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline
