"""The AP of one kind of result, and which objects and detections have a partner."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_tools.evaluation.pairing import (
    NO_PARTNER,
    Finds,
    Floats,
    Objects,
    Overlap,
    Pairing,
    Rows,
    of_each_size,
    pair,
)

Kind = Literal["box", "mask", "keypoints", "oriented"]
Curve = NDArray[np.float64]  # the precision at each of `RECALLS`

RECALLS = np.linspace(0, 1, 101)
_AT_50, _AT_75 = 0, 5  # among the ten overlap thresholds
_ANY_SIZE = 0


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


class Marks(NamedTuple):
    """The fields of many a `Mark`, as columns."""

    images: Rows
    category_ids: Rows
    shapes: Floats
    scores: NDArray[np.float32]
    is_paired: NDArray[np.bool_]

    def chosen(self, is_chosen: NDArray[np.bool_]) -> Iterator[Mark]:
        return map(Mark, *(column[is_chosen].tolist() for column in self))


class Comparison(NamedTuple):
    """The outcome for one kind of result. It leaves out crowds, and the detections that fall on them."""

    overall: AveragePrecision
    by_category: dict[int, AveragePrecision]  # of those that have objects
    curves: dict[int, Curve]  # of the same, at an overlap of 0.5
    objects: Marks
    finds: Marks  # in the order of their category ids, and then best first


def compare(
    kind: Kind, objects: Objects, finds: Finds, overlap: Overlap, most: int, category_ids: Sequence[int]
) -> Comparison:
    """`most` detections count for each class and image. `category_ids` has each category's id, in order."""
    pairing = pair(objects, finds, overlap, most)
    counted = objects.counted()
    bounds = np.searchsorted(finds.categories[pairing.ranked], np.arange(len(category_ids) + 1)).tolist()
    sizes, thresholds, _ = pairing.partners.shape
    areas, curves = np.full((thresholds, len(category_ids), sizes), -1.0), {}
    for size, is_of_size in enumerate(of_each_size(finds.areas[pairing.ranked])):
        totals = np.bincount(objects.categories[counted[size]], minlength=len(category_ids)).tolist()
        for threshold, partners in enumerate(pairing.partners[size]):
            is_right, counts = _verdicts(pairing.places, partners, counted[size], is_of_size)
            for category, total in enumerate(totals):
                if total:
                    own = slice(*bounds[category : category + 2])
                    verdicts = is_right[own][counts[own]]
                    curve = _stepped_curve(verdicts, total)
                    area = _trapezoid_area(verdicts, total) if kind == "oriented" else curve.mean()
                    areas[threshold, category, size] = area
                    if (size, threshold) == (_ANY_SIZE, _AT_50):
                        curves[category] = curve
    return Comparison(
        _summary(areas),
        {category_ids[category]: _summary(areas[:, [category]]) for category in curves},
        {category_ids[category]: curve for category, curve in curves.items()},
        *_marks(objects, finds, pairing, np.array(category_ids)),
    )


def _verdicts(
    places: Rows, partners: NDArray[np.int32], counted: NDArray[np.bool_], is_of_size: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which ranked finds are right, and which count: with a partner if that does, or else by their size."""
    is_paired = partners != NO_PARTNER
    is_right, counts, paired = np.zeros_like(is_of_size), is_of_size.copy(), places[is_paired]
    is_right[paired] = counts[paired] = counted[partners[is_paired]]
    return is_right, counts


def _stepped_curve(is_right: NDArray[np.bool_], objects: int) -> Curve:
    """COCO's: at each recall, the best precision from there on."""
    (places,) = is_right.nonzero()
    right = np.arange(1, len(places) + 1)
    best_from_here = np.zeros(len(places) + 1)
    best_from_here[:-1] = np.maximum.accumulate((right / (places + 1))[::-1])[::-1]
    return best_from_here.take((right / objects).searchsorted(RECALLS))


def _trapezoid_area(is_right: NDArray[np.bool_], objects: int) -> float:
    """Oriented AP is published by Ultralytics' rule, which joins a curve's points where COCO's steps down."""
    if not is_right.any():
        return 0.0
    right = is_right.cumsum()
    best_from_here = np.maximum.accumulate((right / np.arange(1, len(right) + 1))[::-1])[::-1]
    recalls = np.r_[0, right, right[-1], objects] / objects
    heights = np.interp(RECALLS, recalls, np.r_[1, best_from_here, 0, 0])
    return float((heights[1:] + heights[:-1]).mean() / 2)


def _summary(areas: NDArray[np.float64]) -> AveragePrecision:
    """`areas` is [overlap threshold, category, size]."""

    def mean(values: NDArray[np.float64]) -> float | None:
        return float(values[values >= 0].mean()) if (values >= 0).any() else None

    ap, ap50, ap75 = (mean(areas[at, :, 0]) or 0.0 for at in (slice(None), _AT_50, _AT_75))
    return AveragePrecision(ap, ap50, ap75, *(mean(areas[..., size]) for size in (1, 2, 3)))


def _marks(objects: Objects, finds: Finds, pairing: Pairing, category_ids: Rows) -> tuple[Marks, Marks]:
    ranked, places, partners = pairing.ranked, pairing.places, pairing.partners[_ANY_SIZE, _AT_50]
    counted = objects.counted()[_ANY_SIZE]
    is_right, counts = _verdicts(places, partners, counted, of_each_size(finds.areas[ranked])[_ANY_SIZE])
    is_paired = partners != NO_PARTNER
    scores, is_found = np.zeros(len(counted), np.float32), np.zeros(len(counted), bool)
    scores[partners[is_paired]], is_found[partners[is_paired]] = finds.scores[ranked[places[is_paired]]], True

    def where(table: Objects | Finds, rows: Rows) -> tuple[Rows, Rows, Floats]:
        return table.images[rows], category_ids[table.categories[rows]], table.shapes.take(rows, axis=0)

    return (
        Marks(*where(objects, np.flatnonzero(counted)), scores[counted], is_found[counted]),
        Marks(*where(finds, ranked[counts]), finds.scores[ranked[counts]], is_right[counts]),
    )
