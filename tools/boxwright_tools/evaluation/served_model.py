"""A served model's AP on a COCO dataset: the work of `boxwright eval`."""

from pathlib import Path
from typing import Any

from boxwright_client import BoxwrightError, Client, Detections
from boxwright_client.contract import Thresholds
from boxwright_tools.console.progress import progress_bar
from boxwright_tools.datasets.coco import Annotations, read_annotations
from boxwright_tools.evaluation.average_precision import score
from boxwright_tools.evaluation.categories import match_and_report

_HEADINGS = ("AP", "AP50", "AP75", "small", "medium", "large")


def score_served(
    client: Client, model: str, folder: Path, annotations_file: Path, thresholds: Thresholds
) -> dict[str, Any]:
    annotations = read_annotations(annotations_file)
    paths = _image_paths(folder, annotations)
    labels = client.model_info(model).labels
    matching = match_and_report(labels, annotations)
    outcomes = client.detect_many(
        model,
        paths,
        score_threshold=thresholds.score_threshold,
        iou_threshold=thresholds.iou_threshold,
        masks=annotations.has_masks,
        return_errors=True,
    )
    found = {}
    with progress_bar() as progress:
        for image, outcome in zip(annotations.images, progress.track(outcomes, len(paths)), strict=True):
            if not isinstance(outcome, Detections):
                raise BoxwrightError(f"{folder / image.path}: {outcome}")
            found[image.id] = outcome
    versions = {detections.model_version for detections in found.values()}
    if len(versions) > 1:
        raise BoxwrightError(f"{model!r} changed version while it was being scored; run this again")
    scores = score(annotations, found, labels)
    return {
        "model": model,
        "version": versions.pop(),
        "images": len(found),
        "box": scores.box._asdict(),
        "mask": None if scores.mask is None else scores.mask._asdict(),
        "unmatched_labels": matching.unmatched_labels,
        "unmatched_categories": matching.unmatched_categories,
    }


def describe(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']} version {report['version']}, {report['images']} images",
        " " * 4 + "".join(f"{heading:>8}" for heading in _HEADINGS),
    ]
    for kind in ("box", "mask"):
        if report[kind] is not None:
            cells = ("-" if value is None else f"{value:.4f}" for value in report[kind].values())
            lines.append(f"{kind:<4}" + "".join(f"{cell:>8}" for cell in cells))
    return "\n".join(lines)


def _image_paths(folder: Path, annotations: Annotations) -> list[Path]:
    """All must be there: AP over some of them would pass for the whole dataset's."""
    paths = [folder / image.path for image in annotations.images]
    if missing := [path for path in paths if not path.is_file()]:
        raise BoxwrightError(
            f"{len(missing)} of the {len(paths)} annotated images are missing, "
            f"such as {missing[0]}; check --images"
        )
    return paths
