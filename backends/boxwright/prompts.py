"""The parameters of a request to a model that reads text, and the network's input that they lead to."""

import time
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import Detector, Prompting
from boxwright.selection import for_labels, for_model
from boxwright_client.class_filter import prompts_in
from boxwright_client.contract import Parameters

# The prompts whose vectors a runner keeps: 32 MB of OWL-ViT's.
CACHED_PROMPTS = 16_384
# A runner would need to encode hundreds of prompts a second to drop one within twice this time.
_GENERATION_S = 30


def for_detector(request: Parameters, detector: Detector) -> Parameters:
    """As `for_model`. For a model that reads text, the first labels are the request's own `prompts`."""
    prompting = detector.prompting
    if prompting is None:
        return for_model(request, detector)
    request = request.with_defaults(**prompting.thresholds)
    prompts = prompts_in(request.classes, detector.labels, prompting.most_prompts)
    applied = for_labels(request, prompts)
    # All of `classes` are prompts, so it cannot leave out the classes of a detecting stage.
    later = np.full(len(detector.served_labels) - len(detector.labels), request.score_threshold, np.float32)
    scores = applied.class_scores and applied.class_scores + later.tobytes()
    return applied._replace(class_scores=scores, prompts=prompts)


def vector_rows(prompting: Prompting, vectors: bytes) -> NDArray[np.float32]:
    """[N,D], from `Parameters.prompt_vectors`."""
    return np.frombuffer(vectors, np.float32).reshape(-1, prompting.vector_size)


def prompts_tensor(prompting: Prompting, vectors: bytes) -> NDArray[np.float32]:
    """PROMPTS for a batch of one."""
    rows = vector_rows(prompting, vectors)
    return np.pad(rows, ((0, prompting.most_prompts - len(rows)), (0, 0)))[None]


class RecentPrompts:
    """The prompts that a front has had answered lately, which its runner therefore need not encode.

    Threads may share it. A wrong answer only costs time.
    """

    def __init__(self) -> None:
        self._newer: set[str] = set()
        self._older: set[str] = set()
        self._began_at = time.monotonic()

    def has_all(self, prompts: Iterable[str]) -> bool:
        self._age()
        return all(prompt in self._newer or prompt in self._older for prompt in prompts)

    def add(self, prompts: Iterable[str]) -> None:
        self._age()
        self._newer.update(prompts)

    def _age(self) -> None:
        now = time.monotonic()
        age_s = now - self._began_at
        if age_s > _GENERATION_S or len(self._newer) > CACHED_PROMPTS // 4:
            self._older = self._newer if age_s < 2 * _GENERATION_S else set()
            self._newer, self._began_at = set(), now
