"""Cuts earlier networks' boxes out of the user's images, to calibrate and check a stage on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from PIL import Image

from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import SCORED_DETECTIONS, Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import cpu_inference
from boxwright_tools.building.precision.accuracy_gate import FEWEST_DETECTIONS
from boxwright_tools.building.precision.cpu_inference import progress
from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.datasets import sample_pictures
from boxwright_tools.datasets.image_files import list_images
from boxwright_tools.repository.prepared_model import Prepared

_MOST_IMAGES = 200
# So that one crowd does not set the ranges.
_MOST_FROM_AN_IMAGE = 5


@contextmanager
def on_crops(
    options: PrecisionOptions, detector: Prepared, class_ids: tuple[int, ...]
) -> Iterator[PrecisionOptions]:
    """Yields `options` with each folder of images replaced by a temporary folder of crops."""
    sources = (options.calibration if options.quantises else None, options.images)
    with tempfile.TemporaryDirectory(prefix="boxwright-") as parent:
        cut = {
            images: _cut(images, detector, class_ids, Path(parent, str(number)))
            for number, images in enumerate(dict.fromkeys(sources))
            if images
        }
        calibration, check_images = (images and cut[images] for images in sources)
        # Annotations, and a budget in AP, are about the detector's classes.
        max_loss = None if options.annotations else options.max_loss
        yield replace(
            options, calibration=calibration, check_images=check_images, annotations=None, max_loss=max_loss
        )


def _cut(images: Path, detector: Prepared, class_ids: tuple[int, ...], target: Path) -> Path:
    target.mkdir()
    limits = detector.manifest.serving.limits
    paths = sample_pictures.readable(sample_pictures.spread(list_images(images), _MOST_IMAGES), limits)
    count = 0
    with cpu_inference.saved(detector) as folder, open_pipeline(folder, "cpu") as pipeline:
        for picture in sample_pictures.pictures(progress(paths, "cutting out the detector's boxes"), limits):
            (found,) = pipeline.detect([picture], Parameters(max_detections=SCORED_DETECTIONS))
            crops = [
                picture[top:bottom, left:right]
                for (left, top, right, bottom), class_id in zip(
                    found.boxes.round().astype(int), found.class_ids, strict=True
                )
                if right > left and bottom > top and class_id in class_ids
            ]
            for crop in sample_pictures.spread(crops, _MOST_FROM_AN_IMAGE):
                Image.fromarray(crop).save(target / f"{count:04}.png", compress_level=1)
                count += 1
    if count < FEWEST_DETECTIONS:
        raise BoxwrightError(
            f"the images in {images} give it only {count} boxes, so a check on them proves nothing: "
            f"give images with at least {FEWEST_DETECTIONS} of its objects"
        )
    return target
