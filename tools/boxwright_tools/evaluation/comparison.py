"""Pairs one kind of result with the annotations, by pycocotools, and gives the AP."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from boxwright_client.overlap import pairwise_iou, prob_iou

Kind = Literal["box", "mask", "keypoints", "oriented"]
Row = dict[str, Any]  # a COCO annotation or result
Curve = NDArray[np.float64]  # the precision at each of `RECALLS`

RECALLS = np.linspace(0, 1, 101)
_COCO_KINDS = {"box": "bbox", "mask": "segm", "keypoints": "keypoints", "oriented": "bbox"}
_AT_50, _AT_75 = 0, 5  # among the ten overlap thresholds


class AveragePrecision(NamedTuple):
    """AP overall and by size of object. It is None for a size that no annotated object has."""

    ap: float
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None


class Mark(NamedTuple):
    """An annotated object or a detection, and whether it has a partner at an overlap of 0.5."""

    image: int
    category_id: int
    shape: Sequence[float]  # x, y, width and height, or an oriented box's five numbers
    score: float  # an object has its partner's, or 0
    is_paired: bool


class Comparison(NamedTuple):
    """The outcome for one kind of result. It leaves out crowds, and the detections that fall on them."""

    overall: AveragePrecision
    by_category: dict[int, AveragePrecision]  # of those that have objects
    curves: dict[int, Curve]  # of the same, at an overlap of 0.5
    objects: list[Mark]
    finds: list[Mark]


def compare(
    kind: Kind, dataset: dict[str, Any], results: list[Row], most: int, sigmas: Sequence[float] | None = None
) -> Comparison:
    """`most` detections count for each class and image."""
    with redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = dataset
        truth.createIndex()
        # `loadRes` fails on an empty list.
        found = truth.loadRes(results) if results else COCO()
        evaluation = (_OrientedEval if kind == "oriented" else COCOeval)(truth, found, _COCO_KINDS[kind])
        evaluation.params.maxDets = [most]
        evaluation.params.areaRng = Params("bbox").areaRng
        if sigmas is not None:
            evaluation.params.kpt_oks_sigmas = np.array(sigmas)
        evaluation.evaluate()
        evaluation.accumulate()
    # [overlap threshold, recall, category, size], and -1 where there is no object
    precision = evaluation.eval["precision"][..., 0]
    areas = _trapezoid_areas(evaluation) if kind == "oriented" else precision.mean(axis=1)
    places = {int(id_): k for k, id_ in enumerate(evaluation.params.catIds) if areas[0, k, 0] >= 0}
    return Comparison(
        _summary(areas),
        {id_: _summary(areas[:, [k]]) for id_, k in places.items()},
        {id_: precision[_AT_50, :, k, 0] for id_, k in places.items()},
        *_marks(evaluation, "oriented_box" if kind == "oriented" else "bbox"),
    )


def overlaps(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> NDArray[Any]:
    """[len(first), len(second)]: the IoU of boxes, or the ProbIoU of oriented ones."""
    if not first or not second:
        return np.zeros((len(first), len(second)))
    if len(first[0]) == 4:
        rows, columns = ([(x, y, x + w, y + h) for x, y, w, h in boxes] for boxes in (first, second))
        return pairwise_iou(rows, columns)
    return prob_iou(np.array(first, np.float32)[:, None], np.array(second, np.float32)[None])


class _OrientedEval(COCOeval):  # type: ignore[misc]
    def _prepare(self) -> None:
        super()._prepare()
        for rows in (*self._gts.values(), *self._dts.values()):
            for row in rows:
                row["area"] = row["oriented_box"][2] * row["oriented_box"][3]

    def computeIoU(self, image: int, category: int) -> NDArray[Any]:
        finds = sorted(self._dts[image, category], key=lambda row: -row["score"])[: self.params.maxDets[-1]]
        objects = self._gts[image, category]
        return overlaps([row["oriented_box"] for row in finds], [row["oriented_box"] for row in objects])


def _summary(areas: NDArray[np.float64]) -> AveragePrecision:
    """`areas` is [overlap threshold, category, size]."""

    def mean(values: NDArray[np.float64]) -> float | None:
        return float(values[values >= 0].mean()) if (values >= 0).any() else None

    ap, ap50, ap75 = (mean(areas[at, :, 0]) or 0.0 for at in (slice(None), _AT_50, _AT_75))
    return AveragePrecision(ap, ap50, ap75, *(mean(areas[..., size]) for size in (1, 2, 3)))


def _pairings(evaluation: COCOeval, category: int, size: int) -> Iterator[dict[str, Any]]:
    """What pycocotools paired in each image. Both numbers are places in its lists."""
    images = len(evaluation.params.imgIds)
    start = (category * len(evaluation.params.areaRng) + size) * images
    return filter(None, evaluation.evalImgs[start : start + images])


def _trapezoid_areas(evaluation: COCOeval) -> NDArray[np.float64]:
    """Oriented AP is published by Ultralytics' rule, which joins a curve's points where COCO's steps down."""
    params = evaluation.params
    areas = np.full((len(params.iouThrs), len(params.catIds), len(params.areaRng)), -1.0)
    for category, size in np.ndindex(*areas.shape[1:]):
        pairings = list(_pairings(evaluation, category, size))
        if count := sum(np.count_nonzero(each["gtIgnore"] == 0) for each in pairings):
            order = np.argsort(-np.concatenate([each["dtScores"] for each in pairings]), kind="stable")
            partners = np.hstack([each["dtMatches"] for each in pairings])[:, order]
            ignored = np.hstack([each["dtIgnore"] for each in pairings])[:, order]
            for threshold, (partner, is_ignored) in enumerate(zip(partners, ignored, strict=True)):
                areas[threshold, category, size] = _trapezoid_area(partner[~is_ignored] > 0, count)
    return areas


def _trapezoid_area(is_right: NDArray[np.bool_], objects: int) -> float:
    if not is_right.any():
        return 0.0
    right = is_right.cumsum()
    best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
    recalls = np.r_[0, right, right[-1], objects] / objects
    heights = np.interp(RECALLS, recalls, np.r_[1, best_from_here, 0, 0])
    return float((heights[1:] + heights[:-1]).mean() / 2)


def _marks(evaluation: COCOeval, shape_key: str) -> tuple[list[Mark], list[Mark]]:
    def mark(row: Row, score: float, partner: float) -> Mark:
        return Mark(row["image_id"], row["category_id"], row[shape_key], score, bool(partner))

    truth, found = evaluation.cocoGt.anns, evaluation.cocoDt.anns
    objects, finds = [], []
    for category in range(len(evaluation.params.catIds)):
        for each in _pairings(evaluation, category, 0):
            objects += [
                mark(truth[id_], found[int(partner)]["score"] if partner else 0.0, partner)
                for id_, partner, is_ignored in zip(
                    each["gtIds"], each["gtMatches"][_AT_50], each["gtIgnore"], strict=True
                )
                if not is_ignored
            ]
            finds += [
                mark(found[id_], found[id_]["score"], partner)
                for id_, partner, is_ignored in zip(
                    each["dtIds"], each["dtMatches"][_AT_50], each["dtIgnore"][_AT_50], strict=True
                )
                if not is_ignored
            ]
    return objects, finds
