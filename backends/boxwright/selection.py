"""What decides which of an image's candidates are kept."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from boxwright.manifest import Detector, Select
from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import Thresholds

# NMS weighs at most this many boxes for keeping. Only with oriented boxes is that more than it keeps.
MOST_ROUNDS = 16_384


class ByClass(NamedTuple):
    """`Thresholds` with a score threshold for each class. `score_threshold` is the lowest of them."""

    score_threshold: float
    iou_threshold: float
    max_detections: int
    class_scores: bytes  # FP32, by class id; infinite for a class that is left out


Selection = Thresholds | ByClass


def class_scores_for(classes: str, score_threshold: float, labels: Sequence[str]) -> bytes:
    wanted = parse_classes(classes)
    scores = np.full(len(labels), np.inf, np.float32)
    for name, ids in class_ids(wanted, labels).items():
        scores[ids] = score_threshold if wanted[name] is None else wanted[name]
    return scores.tobytes()


@lru_cache(maxsize=256)
def selection_of(thresholds: Thresholds, class_scores: bytes) -> Selection:
    if not class_scores:
        return thresholds
    return ByClass(min(memoryview(class_scores).cast("f")), *thresholds[1:], class_scores)


def gives_shortlist(detector: Detector) -> bool:
    """Whether its candidates are a fixed number of objects, rather than a guess at every place.

    So it is with an NMS-free head, a DETR's queries, a Mask R-CNN and an engine that ends in its own NMS.
    """
    return not detector.classifies and (not detector.nms or detector.own_iou_threshold is not None)


def for_step(step: Select, request: Selection) -> Selection:
    """A step that takes the request's score threshold takes its classes too."""
    thresholds = step.thresholds(Thresholds(*request[:3]))
    if isinstance(request, ByClass) and step.score_threshold is None:
        return ByClass(*thresholds, request.class_scores)
    return thresholds
