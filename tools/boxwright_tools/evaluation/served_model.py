"""The work of `boxwright eval`: reads the dataset that suits a served model, and judges the model on it."""

from pathlib import Path
from typing import Any, NamedTuple

from boxwright_client import BoxwrightError, Client
from boxwright_client.contract import Thresholds
from boxwright_tools.datasets.annotated_images import open_coco
from boxwright_tools.datasets.class_folders import split_folder
from boxwright_tools.datasets.yolo.dataset import open_yolo
from boxwright_tools.evaluation.classifier import ClassifierOutcome, judge_classifier
from boxwright_tools.evaluation.detector import DetectorOutcome, judge_detector
from boxwright_tools.evaluation.predictions import Options


class DatasetFiles(NamedTuple):
    """Either `data`, or `images` and for a detector `annotations`."""

    images: Path | None = None
    annotations: Path | None = None
    data: Path | None = None
    split: str | None = None


def judge(
    client: Client, name: str, files: DatasetFiles, options: Options
) -> DetectorOutcome | ClassifierOutcome:
    model = client.describe(name)
    if model.task == "classify":
        folder = split_folder(files.data, files.split) if files.data else files.images
        if folder is None or files.annotations:
            raise BoxwrightError(
                f"{name!r} is a classifier: give --images or --data alone, with a folder for each class"
            )
        return judge_classifier(client, model, folder, options)
    if files.data:
        dataset = open_yolo(files.data, files.split, for_pose=model.task == "pose")
    elif files.images and files.annotations:
        dataset = open_coco(files.images, files.annotations)
    else:
        raise BoxwrightError(f"{name!r} finds objects, so --images needs --annotations; or give --data alone")
    return judge_detector(client, model, dataset, options)


def score_served(
    client: Client, model: str, folder: Path, annotations_file: Path, thresholds: Thresholds
) -> dict[str, Any]:
    """The object that `eval --json` prints for a COCO dataset."""
    return judge(client, model, DatasetFiles(folder, annotations_file), Options(*thresholds)).report()
