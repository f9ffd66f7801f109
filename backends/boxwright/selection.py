"""What decides which of an image's candidates are kept."""

from collections.abc import Sequence

import numpy as np

from boxwright.manifest import Detector, Select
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


def gives_shortlist(detector: Detector) -> bool:
    """Whether its candidates are a fixed number of objects, rather than a guess at every place.

    So it is with an NMS-free head, a DETR's queries, a Mask R-CNN and an engine that ends in its own NMS.
    """
    return not detector.classifies and (not detector.nms or detector.own_iou_threshold is not None)


def for_step(step: Select, request: Parameters) -> Parameters:
    """For NMS inside a network. A step with a score threshold of its own ignores the request's filters."""
    iou_threshold = request.iou_threshold if step.iou_threshold is None else step.iou_threshold
    if step.score_threshold is None:
        return Parameters(request.score_threshold, iou_threshold, step.count, *request[3:])
    return Parameters(step.score_threshold, iou_threshold, step.count)
