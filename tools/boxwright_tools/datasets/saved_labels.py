"""A model's answers as a dataset's labels, in the forms that Ultralytics, CVAT and Label Studio all read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import yaml
from numpy.typing import NDArray

from boxwright_client import Detections, ModelDescription, oriented
from boxwright_client.drawing import COCO_SKELETON
from boxwright_tools.datasets import keypoint_names
from boxwright_tools.datasets.mask_outlines import Polygon, joined, outlines

IMAGES = "images"
SPLITS = TRAIN, VAL = "train", "val"
# The files that list each split's pictures.
SPLIT_LISTS = {split: f"{split}.txt" for split in SPLITS}
Record = dict[str, Any]  # ready for JSON

_CONFIDENT = 0.5
_VISIBLE = 2


class SavedObject(NamedTuple):
    class_id: int
    score: float
    box: NDArray[np.float64]  # corners
    area: float
    polygons: list[Polygon] | None  # of its mask or its oriented box
    points: NDArray[np.float64] | None  # [P,3] of x, y and visibility, all 0 where the model is unsure
    attributes: dict[str, str]  # what a chain's stages say of it, by their names


def saved_objects(found: Detections) -> Iterator[SavedObject]:
    """A classifier gives one, which is the whole picture."""
    size = found.image_size[::-1]
    for row in range(min(len(found), 1) if found.from_classifier else len(found)):
        box = np.array([0, 0, *size] if found.from_classifier else found.boxes[row], float).clip(0, size * 2)
        area, polygons, points = (box[2:] - box[:2]).prod(), None, None
        if area <= 0:  # it lies in the padding
            continue
        if found.masks is not None:
            area, polygons = found.masks.crop(row)[0].sum(), outlines(found.masks, row)
        elif found.oriented_boxes is not None:
            turned = found.oriented_boxes[row, None]
            area, polygons = turned[0, 2:4].prod(), list(oriented.corners(turned).astype(float))
        if found.keypoints is not None:
            places, confidences = found.keypoints[row, :, :2], found.keypoints[row, :, 2]
            is_seen = (confidences >= _CONFIDENT) & ((places >= 0) & (places <= size)).all(axis=1)
            points = np.where(is_seen[:, None], np.c_[places, np.full(len(places), _VISIBLE)], 0.0)
        said = {name: [words for words, _ in answers.captions(row)] for name, answers in found.stages.items()}
        attributes = {name: ", ".join(words) for name, words in said.items() if words}
        class_id, score = int(found.class_ids[row]), float(found.scores[row])
        yield SavedObject(class_id, score, box, float(area), polygons, points, attributes)


def yolo_line(saved: SavedObject, image_size: tuple[int, int]) -> str:
    size = image_size[::-1]
    near, far = saved.box.reshape(2, 2) / size
    if saved.polygons:
        values = joined(saved.polygons) / size
        low, high = values.min(axis=0), values.max(axis=0)
        # A corner may lie outside, but Ultralytics drops a picture if a centre or a size does.
        if (high - low > 1).any() or (abs(low + high - 1) > 1).any():
            values = values.clip(0, 1)
    elif saved.polygons is not None:  # a file may not mix boxes and polygons
        values = np.array([near, (far[0], near[1]), far, (near[0], far[1])])
    else:
        values = np.array([(near + far) / 2, far - near])
    words = [f"{value:.6f}" for value in values.ravel().tolist()]
    for x, y, visibility in () if saved.points is None else saved.points.tolist():
        words.append(f"{x / size[0]:.6f} {y / size[1]:.6f} {visibility:.0f}")
    return f"{saved.class_id} {' '.join(words)}\n"


def listed_picture(file_name: str) -> str:
    """Ultralytics reads a line as relative to its list only if it starts with ./"""
    return f"./{IMAGES}/{file_name}\n"


def data_yaml(model: ModelDescription, points: int) -> str:
    """It has no other keys, because CVAT would take them for splits."""
    settings: Record = dict(SPLIT_LISTS)
    if points:
        settings["kpt_shape"] = [points, 3]
        if mirrored := keypoint_names.mirrored(_point_names(model, 0, points)):
            settings["flip_idx"] = mirrored
    return (
        f"# {_origin(model)}\n"
        + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None if points else False)
        + yaml.safe_dump({"names": dict(enumerate(model.labels))}, allow_unicode=True)
    )


def coco_annotation(saved: SavedObject) -> Record:
    """Without its ids. Categories count from 1, since CVAT takes 0 for none."""
    near, far = saved.box.reshape(2, 2)
    record = {
        "category_id": saved.class_id + 1,
        "bbox": np.r_[near, far - near].round(3).tolist(),
        "area": round(saved.area, 3),
        "iscrowd": 0,
        "segmentation": [polygon.round(3).ravel().tolist() for polygon in saved.polygons or ()],
        "score": round(saved.score, 4),
    }
    if saved.attributes:
        record["attributes"] = saved.attributes
    if saved.points is not None:
        points = [(x, y, int(visibility)) for x, y, visibility in saved.points.round(3).tolist()]
        record["keypoints"] = [number for point in points for number in point]
        record["num_keypoints"] = int(np.count_nonzero(saved.points[:, 2]))
    return record


def coco_heading(model: ModelDescription, points: int, images: Sequence[Record]) -> Record:
    """All but the annotations."""
    categories: list[Record] = [
        {"id": number, "name": label, "supercategory": ""} for number, label in enumerate(model.labels, 1)
    ]
    for class_id, category in enumerate(categories if points else ()):
        category["keypoints"] = names = _point_names(model, class_id, points)
        limbs = (
            COCO_SKELETON if keypoint_names.plain(names) == keypoint_names.plain(keypoint_names.COCO) else ()
        )
        category["skeleton"] = [[first + 1, second + 1] for first, second in limbs]
    return {
        "info": {"description": _origin(model)},
        "licenses": [],
        "categories": categories,
        "images": images,
    }


def _point_names(model: ModelDescription, class_id: int, points: int) -> Sequence[str]:
    if model.keypoint_names and (names := model.keypoint_names[class_id]):
        return names
    return keypoint_names.COCO if points == len(keypoint_names.COCO) else list(map(str, range(points)))


def _origin(model: ModelDescription) -> str:
    return f"Model-labelled, by {orjson.dumps(model.name).decode()}."
