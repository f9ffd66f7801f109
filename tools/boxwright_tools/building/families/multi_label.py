"""Gives a box several labels, or leaves it only its best. Each label of a box is a candidate.

The number of candidates is fixed here, so that no request can add to the work of selecting them. A last row
holds the best score that found no room, so that the server can say when an answer lacks it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from boxwright.manifest import LEFT_OUT_CLASS
from boxwright_client.contract import WHOLE_PICTURE_TASKS, Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.head import ClassScores, Head, HeadBuilder
from boxwright_tools.building.graphs.builder import GraphBuilder

# For heads that need NMS. The limit is for each box, so weak labels never push out another box.
LABELS_A_BOX = 4
# A weaker label that is left out is not reported. At tracking's low threshold, most frames have one.
_NOTABLE = Parameters().score_threshold
# For heads with no NMS: how many pairs of a query and a class DETR's own post-processing keeps.
_USUAL_PAIRS = 300
_LARGEST_TENSORRT_TOP_K = 3840


class _ChosenLabels(NamedTuple):
    scores: str  # [B,N,1]
    classes: str  # [B,N,1], as integers
    follow: Callable[[str], str]  # from [B,A,W] to the chosen boxes' [B,N,W]
    next_best: str | None = None  # [B,A,1]: the score of each box's best label that was left out


def with_labels(builder: HeadBuilder, head: Head) -> Head:
    """Gives boxes several labels or one, as the user chose or else as the model's own code does."""
    multi_label = builder.options.multi_label
    if builder.export.task.name in WHOLE_PICTURE_TASKS:
        return head
    wanted = head.multi_label if multi_label is None else multi_label
    if head.class_count == 1:
        return head._replace(multi_label=False)
    if head.scores:
        head = _with_weaker_labels(builder, head, head.scores) if wanted else head
    elif head.multi_label:
        head = head if wanted else _without_weaker_labels(builder, head)
    elif wanted:
        raise BoxwrightError("--multi-label needs every class's score, and this export gives only the best")
    return head._replace(multi_label=wanted)


def _with_weaker_labels(builder: HeadBuilder, head: Head, table: ClassScores) -> Head:
    assert head.class_count
    exact = builder.exact
    if logits := builder.before_sigmoid(table.tensor):
        table = table._replace(tensor=logits, logits=True)
    # Planes are large, and RF-DETR's segmenters keep only as many pairs as they have queries.
    pairs = max(table.box_count, 0 if head.mask_planes else _USUAL_PAIRS)
    if head.nms or pairs > _LARGEST_TENSORRT_TOP_K:
        scores, classes, follow, next_best = _best_of_each_box(builder, table, head.class_count)
    else:
        scores, classes, follow, next_best = _best_pairs(builder, table, head.class_count, pairs)

    def probabilities(values: str, objectness: str | None) -> str:
        values = exact.op("Sigmoid", values) if table.logits else values
        return exact.op("Mul", values, objectness) if objectness else values

    scores = probabilities(scores, table.objectness and follow(table.objectness))
    classes = exact.cast(classes)
    if next_best:
        best = exact.reduce_max(probabilities(next_best, table.objectness), 1)
        notable = exact.op("Mul", exact.op("Min", best, 1.0), exact.cast(exact.op("Greater", best, _NOTABLE)))
        scores = exact.concat([scores, exact.op("Neg", notable)], 1)
        marker = exact.op("Add", exact.op("Mul", exact.slice(classes, 1, 0, 1), 0.0), float(LEFT_OUT_CLASS))
        classes = exact.concat([classes, marker], 1)
        follow = partial(_with_spare_row, exact, follow)
    if head.mask_planes:
        chosen = follow(exact.reshape(head.mask_planes, 0, 0, -1))
        head = head._replace(mask_planes=exact.op("Reshape", chosen, _shape_like(exact, head.mask_planes, 0)))
    corners = follow(exact.slice(head.candidates, 2, 0, 4))
    return head._replace(
        candidates=builder.candidates(corners, scores, classes),
        has_left_out_row=bool(next_best),
        field_values=head.field_values and follow(head.field_values),
        coefficients=head.coefficients and follow(head.coefficients),
    )


def _best_of_each_box(builder: HeadBuilder, table: ClassScores, class_count: int) -> _ChosenLabels:
    pick, labels = builder.pick, min(LABELS_A_BOX, class_count)
    ranked_scores, ranked_classes = (
        tensor if table.axis == 1 else pick.transpose(tensor, 0, 2, 1)
        for tensor in pick.top_k(table.tensor, min(labels + 1, class_count), table.axis)
    )

    def ranks(tensor: str, start: int, stop: int) -> str:
        return pick.reshape(pick.slice(tensor, 1, start, stop), 0, -1, 1)

    return _ChosenLabels(
        ranks(ranked_scores, 0, labels),
        ranks(ranked_classes, 0, labels),
        lambda tensor: builder.exact.concat([tensor] * labels, 1),
        ranks(ranked_scores, labels, labels + 1) if class_count > labels else None,
    )


def _with_spare_row(builder: GraphBuilder, follow: Callable[[str], str], tensor: str) -> str:
    return builder.concat([follow(tensor), builder.slice(tensor, 1, 0, 1)], 1)


def _best_pairs(builder: HeadBuilder, table: ClassScores, class_count: int, most: int) -> _ChosenLabels:
    pick, exact = builder.pick, builder.exact
    by_box = table.tensor if table.axis == 2 else pick.transpose(table.tensor, 0, 2, 1)
    count = min(most, table.box_count * class_count)
    scores, pairs = (
        pick.reshape(best, 0, -1, 1) for best in pick.top_k(pick.reshape(by_box, 0, -1), count, 1)
    )
    boxes = exact.op("Div", pairs, exact.integers(class_count))
    classes = exact.op("Sub", pairs, exact.op("Mul", boxes, exact.integers(class_count)))

    def follow(tensor: str) -> str:
        return exact.op(
            "GatherElements", tensor, exact.op("Expand", boxes, _shape_like(exact, tensor, 1)), axis=1
        )

    return _ChosenLabels(scores, classes, follow)


def _shape_like(builder: GraphBuilder, tensor: str, leading: int) -> str:
    """The shape of `tensor`, with its first two sides replaced by `leading`."""
    rest = builder.slice(builder.op("Shape", tensor), 0, 2, 4)
    return builder.concat([builder.integers(leading, leading), rest], 0)


def _without_weaker_labels(builder: HeadBuilder, head: Head) -> Head:
    """For an export that picks its own pairs: zeroes a row's score if a better row has the same box."""
    exact = builder.exact

    def against_each_row(comparison: str, column: str) -> str:
        return exact.op(comparison, column, exact.transpose(column, 0, 2, 1))

    *corners, scores, classes = (exact.slice(head.candidates, 2, at, at + 1) for at in range(6))
    tie_lost = exact.op("And", against_each_row("Equal", scores), against_each_row("Greater", classes))
    beaten = exact.op("Or", against_each_row("Less", scores), tie_lost)
    for corner in corners:
        beaten = exact.op("And", beaten, against_each_row("Equal", corner))
    repeats = exact.op("Greater", exact.reduce_max(exact.cast(beaten), 2), 0.0)
    scores = exact.op("Where", repeats, np.zeros((1, 1, 1), np.float32), scores)
    return head._replace(candidates=exact.concat([*corners, scores, classes], 2))
