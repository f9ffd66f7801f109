"""What `eval` asks of a served model, and its answer for every picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from boxwright_client import BoxwrightError, Client, Detections
from boxwright_client.class_filter import class_ids, parse_classes
from boxwright_client.contract import Parameters
from boxwright_client.picture_files import count_pages
from boxwright_tools.console import progress_bar


def chosen_classes(parameters: Parameters, labels: Sequence[str]) -> set[int]:
    if parameters.classes is None:
        return set(range(len(labels)))
    return {id_ for ids in class_ids(parse_classes(parameters.classes), labels).values() for id_ in ids}


def answers(
    client: Client, model: str, paths: Sequence[Path], parameters: Parameters, masks: bool = False
) -> Iterator[Detections]:
    """All or nothing: a score over some of the pictures would pass for the whole dataset's."""
    outcomes = client.detect_many(model, paths, **parameters.to_wire(), masks=masks, return_errors=True)
    versions = set()
    with progress_bar() as progress:
        for path, outcome in zip(paths, progress.track(outcomes, len(paths)), strict=True):
            if not isinstance(outcome, Detections):
                raise BoxwrightError(f"{path}: {outcome}")
            if outcome.capped and (pages := count_pages(path)) > 1:
                raise BoxwrightError(
                    f"{path} has {pages} pages or frames, and only the first would be scored; "
                    "save the annotated one as a file of its own"
                )
            versions.add(outcome.model_version)
            if len(versions) > 1:
                raise BoxwrightError(f"{model!r} changed version while it was being scored; run this again")
            yield outcome
