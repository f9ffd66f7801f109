"""The thresholds of a tracked video: the caller's, and the lower ones that the tracker needs."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright_client.class_filter import Classes, class_ids, format_classes, parse_classes
from boxwright_client.detections import Detections

# An object that is half hidden or blurred scores low, but seldom lower than this.
WEAK_SCORE = 0.1


class TrackingThresholds:
    """Ask the server for `score_threshold` and `classes`, and show the caller what is `wanted`.

    The weaker objects keep their tracks alive. So the caller sees the same objects as without tracking.
    """

    def __init__(self, score_threshold: float, classes: Classes | None, labels: Sequence[str]) -> None:
        own = {} if classes is None else parse_classes(format_classes(classes))
        self.score_threshold = min(score_threshold, WEAK_SCORE)
        lowered = {label: score and min(score, WEAK_SCORE) for label, score in own.items()}
        self.classes = format_classes(lowered) if own else None
        # The last entry stands for classes that a rebuilt model has added.
        self._by_class = np.full(len(labels) + 1, score_threshold, np.float32)
        for label, ids in class_ids(own, labels).items():
            if (score := own[label]) is not None:
                self._by_class[ids] = score

    def wanted(self, found: Detections) -> NDArray[np.bool_]:
        """Which objects pass the caller's own thresholds."""
        return found.scores > self._by_class.take(found.class_ids, mode="clip")
