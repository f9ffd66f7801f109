"""The work of `boxwright eval`: reads the dataset that suits a served model, and judges the model on it."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright_client import BoxwrightError, Client, ModelDescription
from boxwright_client.class_filter import format_classes
from boxwright_client.contract import Parameters
from boxwright_tools.datasets.annotated_images import open_coco, split_folder
from boxwright_tools.datasets.yolo.dataset import open_yolo
from boxwright_tools.evaluation.classifier import ClassifierOutcome, judge_classifier
from boxwright_tools.evaluation.detector import DetectorOutcome, judge_detector

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class DatasetFiles(NamedTuple):
    """Either `data`, or `images` and for a detector `annotations`."""

    images: Path | None = None
    annotations: Path | None = None
    data: Path | None = None
    split: str | None = None


def check_comparable(models: Sequence[ModelDescription]) -> None:
    names = {model.task == "classify": model.name for model in models}
    if len(names) > 1:
        raise BoxwrightError(
            f"{names[True]!r} is a classifier and {names[False]!r} finds objects, so they share no measure"
        )


def judge(
    client: Client, name: str, files: DatasetFiles, parameters: Parameters, max_per_class: int | None = None
) -> DetectorOutcome | ClassifierOutcome:
    """Parameters that were not chosen take the values that published figures use for the model's task."""
    # Annotations and answers are many objects that last, and Python would search them for garbage too often.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    model = client.describe(name)
    if model.task in ("text", "embedding"):
        raise BoxwrightError(f"eval scores detectors and classifiers, but {name!r} gives {model.task}")
    if model.task == "classify":
        folder = split_folder(files.data, files.split) if files.data else files.images
        if folder is None or files.annotations:
            raise BoxwrightError(
                f"{name!r} is a classifier: give --images or --data alone, with a folder for each class"
            )
        if parameters.tile_size or "max_detections" in parameters.chosen or max_per_class:
            raise BoxwrightError(
                f"{name!r} is a classifier, so --tile, --max-detections and --max-per-class do not apply"
            )
        return judge_classifier(client, model, folder, parameters)
    if files.data:
        dataset = open_yolo(files.data, files.split, for_pose=model.task == "pose")
    elif files.images and files.annotations:
        dataset = open_coco(
            files.images, files.annotations, needs_outlines=model.task in ("segment", "oriented")
        )
    else:
        raise BoxwrightError(f"{name!r} finds objects, so --images needs --annotations; or give --data alone")
    if model.prompting:
        # The model's own IoU threshold suits one score threshold, and costs AP.
        names = format_classes([category.name for category in dataset.annotations.categories])
        parameters = parameters.with_defaults(classes=names, iou_threshold=Parameters().iou_threshold)
    return judge_detector(client, model.for_request(parameters), dataset, parameters, max_per_class)
