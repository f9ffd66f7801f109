"""The images, and perhaps annotations, on which a model is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxwright.manifest import Detector, Device, Limits
from boxwright.pipeline.detection import open_pipeline
from boxwright.pipeline.source_pixels import Found
from boxwright_client.contract import FIELDS, SCORED_DETECTIONS, Parameters
from boxwright_client.detections import Detections
from boxwright_client.errors import BoxwrightError
from boxwright_client.masks import Masks
from boxwright_tools import evaluation
from boxwright_tools.building.precision import agreement, cpu_inference
from boxwright_tools.building.precision.cpu_inference import progress
from boxwright_tools.console import log
from boxwright_tools.datasets import sample_pictures
from boxwright_tools.datasets.annotated_images import find_images
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.repository.prepared_model import Prepared

# Agreement has settled long before this many.
_MOST_UNLABELLED = 200


@dataclass(frozen=True)
class CheckSet:
    images: list[Path]
    annotations: evaluation.Annotations | None = None
    ids: dict[Path, int | str] = field(default_factory=dict)

    def detect(self, prepared: Prepared, doing: str | None = None, device: Device = "cpu") -> list[Found]:
        """One result for each image. `doing` labels a progress bar."""
        classifies = prepared.manifest.detector.classifies
        if self.annotations and classifies:
            raise BoxwrightError("a classifier is compared with FP32, not scored: leave out --annotations")
        thresholds = (
            Parameters(evaluation.SCORE_THRESHOLD, max_detections=SCORED_DETECTIONS)
            if self.annotations
            else agreement.thresholds(classifies)
        )
        paths = progress(self.images, doing) if doing else self.images
        with cpu_inference.saved(prepared) as folder, open_pipeline(folder, device) as pipeline:
            return [pipeline.detect([path.read_bytes()], thresholds, masks=True)[0] for path in paths]

    def score(self, results: Sequence[Found], detector: Detector) -> evaluation.Scores:
        assert self.annotations is not None
        pairs, labels = zip(self.images, results, strict=True), detector.labels
        detections = {self.ids[path]: as_detections(found, labels) for path, found in pairs}
        return evaluation.score(self.annotations, detections, labels, keypoint_names=detector.keypoint_names)


def open_checkset(
    folder: Path, annotations_file: Path | None, limits: Limits, paths: Sequence[Path] = ()
) -> CheckSet:
    """`paths` are the folder's images, if they have been listed already."""
    paths = paths or list_images(folder)
    if annotations_file is None:
        checkset = CheckSet(sample_pictures.readable(sample_pictures.spread(paths, _MOST_UNLABELLED), limits))
    else:
        annotations = evaluation.read_annotations(annotations_file)
        ids = {
            path: image.id
            for path, image in zip(find_images(folder, annotations.images), annotations.images, strict=True)
        }
        annotated = [path for path in paths if path in ids]
        if not annotated:
            raise BoxwrightError(f"{annotations_file} annotates none of the images in {folder}")
        if missing := len(annotations.images) - len(annotated):
            log.print(f"left out {missing} of {len(annotations.images)} annotated images: not in {folder}")
        if extra := len(paths) - len(annotated):
            log.print(f"left out {extra} of {len(paths)} images in {folder}: not in {annotations_file}")
        checkset = CheckSet(sample_pictures.readable(annotated, limits), annotations, ids)
    if not checkset.images:
        raise BoxwrightError(f"none of the images in {folder} can be read")
    return checkset


def as_detections(found: Found, labels: Sequence[str]) -> Detections:
    masks = None if found.masks is None else Masks(found.masks, found.image_size)
    names = [labels[class_id] for class_id in found.class_ids]
    fields: dict[str, Any] = {
        FIELDS[name].attribute: values for name, values in found.fields.items() if name in FIELDS
    }
    return Detections(found.boxes, found.scores, found.class_ids, names, found.image_size, masks, **fields)
