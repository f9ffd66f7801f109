"""Writes the files of one picture of a dataset: the picture itself, its YOLO labels and its crops."""

import math
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from boxwright_client import BoxwrightError, Detections, InvalidInputError, ModelDescription
from boxwright_client.picture_files import JPEG_SIGNATURE
from boxwright_client.picture_inputs import read_picture
from boxwright_client.pixel_values import Pixels
from boxwright_tools.datasets.image_files import folder_names
from boxwright_tools.datasets.saved_labels import (
    IMAGES,
    TRAIN,
    Record,
    coco_annotation,
    saved_objects,
    yolo_line,
)
from boxwright_tools.detecting.annotated import as_seen, encoded
from boxwright_tools.detecting.blurring import blur
from boxwright_tools.detecting.records import PictureResult
from boxwright_tools.outputs import write_whole

Format = Literal["yolo", "coco", "crops"]

LABELS, CROPS = "labels", "crops"
FRAME_MARK = "#"  # in a key, between a video and a frame's number
_JPEG_QUALITY = 95


class DatasetPlan(NamedTuple):
    folder: Path
    formats: frozenset[Format]
    model: ModelDescription
    blurred: frozenset[int]


class Sample(NamedTuple):
    plan: DatasetPlan
    key: str  # tells it from the other inputs, in any run
    stem: str  # of its files
    result: PictureResult
    pixels: Pixels | None = None  # a video's frame, which is blurred already


class SavedSample(NamedTuple):
    key: str
    file_name: str
    height: int
    width: int
    points: int  # that an object has
    objects: int
    annotations: list[Record]
    time: float | None  # in its video
    kind: int  # each split should have every kind: -1 for no objects, a classifier's class, or else 0

    @property
    def source_key(self) -> str:
        return self.key if self.time is None else self.key.rpartition(FRAME_MARK)[0]


def save_sample(sample: Sample) -> SavedSample | BoxwrightError:
    """Returns its failure, so that the other samples of a worker's message are not lost with it."""
    try:
        return _save(sample)
    except BoxwrightError as error:
        return error


def _save(sample: Sample) -> SavedSample:
    plan, found, stem = sample.plan, sample.result.found, sample.stem
    content, suffix, pixels = _picture(sample)
    objects, folders = list(saved_objects(found)), folder_names(plan.model.labels)
    if plan.blurred:  # a plate's text would undo the hiding of the plate
        objects = [each._replace(attributes={}) for each in objects]
    files = {Path(IMAGES, stem + suffix): content}
    if found.from_classifier:
        parents = [TRAIN] * ("yolo" in plan.formats) + [CROPS] * ("crops" in plan.formats)
        files |= {
            Path(top, folders[each.class_id], stem + suffix): content for top in parents for each in objects
        }
    else:
        if "yolo" in plan.formats:
            files[Path(LABELS, f"{stem}.txt")] = "".join(
                yolo_line(each, found.image_size) for each in objects
            ).encode()
        if "crops" in plan.formats and objects:
            pixels = as_seen(content, found) if pixels is None else pixels
            for row, class_id in enumerate(found.class_ids.tolist()):
                if (crop := _crop(pixels, found, row)).size:
                    files[Path(CROPS, folders[class_id], f"{stem}_{row}.jpg")] = encoded(
                        crop, ".jpg", _JPEG_QUALITY
                    )
    for path, data in files.items():
        write_whole(plan.folder / path, data)
    points = 0 if found.keypoints is None else found.keypoints.shape[1]
    annotations = list(map(coco_annotation, objects)) if "coco" in plan.formats else []
    kind = -1 if not objects else objects[0].class_id if found.from_classifier else 0
    time = None if sample.result.frame is None else sample.result.time
    return SavedSample(
        sample.key, stem + suffix, *found.image_size, points, len(objects), annotations, time, kind
    )


def _picture(sample: Sample) -> tuple[bytes, str, Pixels | None]:
    """Its file and suffix, and its pixels if they were needed. Only a JPEG is saved as one."""
    pixels, found, suffix = sample.pixels, sample.result.found, ".jpg"
    if pixels is None:
        content = read_picture(sample.result.source.path, "rgb")
        assert isinstance(content, bytes)
        if not content:
            raise InvalidInputError("it cannot be read a second time, to be saved")
        is_jpeg, blurred = content.startswith(JPEG_SIGNATURE), sample.plan.blurred
        # With --blur, none is copied: a JPEG may hold a thumbnail, and where it was taken.
        if is_jpeg and not blurred:
            return content, suffix, None
        pixels, suffix = as_seen(content, found), ".jpg" if is_jpeg else ".png"
        blur(pixels, found, blurred)
    return encoded(pixels, suffix, _JPEG_QUALITY), suffix, pixels


def _crop(pixels: Pixels, found: Detections, row: int) -> Pixels:
    """An oriented box is turned upright."""
    if found.oriented_boxes is None:
        left, top, right, bottom = found.boxes[row].clip(0).tolist()
        return pixels[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    x, y, width, height, angle = found.oriented_boxes[row].tolist()
    size = max(1, round(width)), max(1, round(height))
    # OpenCV has a pixel's centre at a whole number.
    turn = np.asarray(cv2.getRotationMatrix2D((x - 0.5, y - 0.5), math.degrees(angle), 1), float)
    turn[:, 2] += np.divide(size, 2) - (x, y)
    return np.asarray(cv2.warpAffine(pixels, turn, size), np.uint8)
