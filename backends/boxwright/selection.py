"""What decides which of an image's candidates are kept."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import LEFT_OUT_CLASS, Detector, Select
from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import Parameters

# NMS looks at one box a round. Only oriented boxes can reach this limit, since a round may then keep none.
MOST_ROUNDS = 16_384


def for_labels(request: Parameters, labels: Sequence[str]) -> Parameters:
    """A request's parameters as a model with these labels applies them.

    `classes` becomes `class_scores`, and `score_threshold` the lowest of those.
    """
    if not request.classes:
        return request._replace(chosen=())
    wanted = parse_classes(request.classes)
    scores = np.full(len(labels), np.inf, np.float32)
    for name, ids in class_ids(wanted, labels).items():
        scores[ids] = request.score_threshold if wanted[name] is None else wanted[name]
    return request._replace(
        score_threshold=float(scores.min()), classes=None, chosen=(), class_scores=scores.tobytes()
    )


def for_model(request: Parameters, model: Detector) -> Parameters:
    """As `for_labels`. Objects that are not asked for are still found, if others are looked for in them."""
    parameters = for_labels(request, model.served_labels)
    if not (parameters.class_scores and model.serves_parents):
        return parameters
    scores = np.frombuffer(parameters.class_scores, np.float32).copy()
    is_unwanted, stop = np.isinf(scores), len(scores)
    for stage in reversed([stage for stage in model.stages if not stage.model.classifies]):
        start = stop - len(stage.model.labels)
        if np.isfinite(scores[start:stop]).any():
            scores[[each for each in stage.class_ids if is_unwanted[each]]] = request.score_threshold
        stop = start
    hidden = tuple(np.flatnonzero(is_unwanted & np.isfinite(scores)).tolist())
    return parameters._replace(class_scores=scores.tobytes(), hidden_classes=hidden)


def for_classes(parameters: Parameters, start: int, count: int) -> Parameters:
    """For the detector of a chain that has `count` of its classes, from `start` on."""
    if not parameters.class_scores:
        return parameters
    scores = np.frombuffer(parameters.class_scores, np.float32)[start : start + count]
    return parameters._replace(score_threshold=min(1.0, float(scores.min())), class_scores=scores.tobytes())


def leaves_objects_out(detector: Detector) -> bool:
    """Whether its candidates may lack an object that its network saw.

    So it is with an NMS-free head, a DETR's queries, a Mask R-CNN, an engine that ends in its own NMS, and
    a head that gives each box a few labels.
    """
    has_own_nms = detector.own_iou_threshold is not None or detector.own_score_threshold is not None
    return not detector.classifies and (not detector.nms or has_own_nms or detector.has_left_out_row)


def ran_out_of_rows(candidates: NDArray[np.float32], request: Parameters) -> bool:
    """Whether every candidate passes the score threshold, or one that was left out would have."""
    threshold, (score, label) = np.float32(request.score_threshold), candidates[-1, 4:6]
    return bool(label == LEFT_OUT_CLASS and -score > threshold) or not (candidates[:, 4] <= threshold).any()


def for_step(step: Select, request: Parameters) -> Parameters:
    """For NMS inside a network. A step with a score threshold of its own ignores the request's filters."""
    iou_threshold = request.iou_threshold if step.iou_threshold is None else step.iou_threshold
    if step.score_threshold is None:
        return Parameters(request.score_threshold, iou_threshold, step.count, *request[3:])
    return Parameters(step.score_threshold, iou_threshold, step.count)
