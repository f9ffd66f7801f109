"""What `eval` asks of a served model, and its answer for every picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright_client import BoxwrightError, Client, Detections
from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import Parameters
from boxwright_tools.console import progress_bar


class Options(NamedTuple):
    """None takes what published figures use for the model's task."""

    score_threshold: float | None = None
    iou_threshold: float | None = None
    max_detections: int | None = None
    classes: str | None = None
    tile_size: int = 0
    max_per_class: int | None = None  # how many detections of a class count in an image

    def parameters(self, usual_score: float, usual_count: int) -> Parameters:
        score = usual_score if self.score_threshold is None else self.score_threshold
        count = self.max_detections or usual_count
        return Parameters(score, self.iou_threshold, count, self.classes, self.tile_size)

    def chosen_classes(self, labels: Sequence[str]) -> set[int]:
        if self.classes is None:
            return set(range(len(labels)))
        return {id_ for ids in class_ids(parse_classes(self.classes), labels).values() for id_ in ids}


def answers(
    client: Client, model: str, paths: Sequence[Path], parameters: Parameters, masks: bool = False
) -> Iterator[Detections]:
    """All or nothing: a score over some of the pictures would pass for the whole dataset's."""
    outcomes = client.detect_many(model, paths, **parameters._asdict(), masks=masks, return_errors=True)
    versions = set()
    with progress_bar() as progress:
        for path, outcome in zip(paths, progress.track(outcomes, len(paths)), strict=True):
            if not isinstance(outcome, Detections):
                raise BoxwrightError(f"{path}: {outcome}")
            versions.add(outcome.model_version)
            if len(versions) > 1:
                raise BoxwrightError(f"{model!r} changed version while it was being scored; run this again")
            yield outcome
