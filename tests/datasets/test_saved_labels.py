import math
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from pycocotools import mask as coco_mask

from boxwright_client import Detections, Masks, ModelDescription, rle
from boxwright_client.stage_answers import Texts, Vectors
from boxwright_tools.datasets import saved_labels
from boxwright_tools.datasets.image_files import folder_names
from boxwright_tools.datasets.mask_outlines import joined, outlines
from boxwright_tools.evaluation.label_matching import match_folders


def saved(**fields):
    found = Detections(
        np.float32([[20, 10, 60, 50]]), np.float32([0.9]), np.int32([0]), ["a"], (100, 200), **fields
    )
    (only,) = saved_labels.saved_objects(found)
    return saved_labels.yolo_line(only, found.image_size).split(), saved_labels.coco_annotation(only)


@pytest.mark.parametrize("seed", range(5))
def test_polygons_cover_a_masks_pieces_and_not_its_holes(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).random((60, 80)), (0, 0), 1.5)
    mask = noise > 0.49
    pieces = outlines(Masks([rle.encode(mask)], mask.shape), 0)
    assert len(pieces) > 1
    for polygons in (pieces, [joined(pieces)]):
        drawn = coco_mask.merge(coco_mask.frPyObjects([each.ravel().tolist() for each in polygons], 60, 80))
        assert (rle.decode(drawn["counts"], 60, 80) != mask).mean() < 0.005


def test_unsure_keypoints_and_those_outside_are_unlabelled():
    words, coco = saved(keypoints=np.float32([[[40, 30, 0.9], [50, 30, 0.2], [-9, 30, 0.9]]]))
    assert list(map(float, words)) == [0, 0.2, 0.3, 0.2, 0.4, 0.2, 0.3, 2, *[0] * 6]
    assert (words[7], coco["keypoints"], coco["num_keypoints"]) == ("2", [40, 30, 2, *[0] * 6], 1)


def test_what_stages_say_is_an_attribute():
    stages = {"number": Texts(["AB12"], np.float32([0.9])), "look": Vectors(np.float32([[1, 0]]))}
    assert saved(stages=stages)[1]["attributes"] == {"number": "AB12"}
    assert "attributes" not in saved()[1]


def test_an_oriented_box_is_its_corners():
    words, coco = saved(oriented_boxes=np.float32([[40, 30, 40, 20, math.pi / 2]]))
    assert coco["segmentation"] == [[30, 50, 50, 50, 50, 10, 30, 10]]
    assert (np.float64(words[1:]) * ([200, 100] * 4)).round().tolist() == coco["segmentation"][0]


def test_data_yaml_keeps_labels_as_text_and_mirrors_cocos_points():
    labels = ("no", "007", "a: b\n#", "行人")
    model = ModelDescription("x\ny", ("1",), "pose", labels, (), 8, (), None)
    data = yaml.safe_load(saved_labels.data_yaml(model, 17))
    assert list(data) == ["train", "val", "kpt_shape", "flip_idx", "names"]
    assert tuple(data["names"].values()) == labels
    assert data["flip_idx"][:5] == [0, 2, 1, 4, 3]


def test_each_label_gets_its_own_folder_inside_and_eval_knows_it():
    labels = (
        "..",
        "../up",
        "/etc",
        "a\\b",
        "a/b",
        "",
        ".x",
        "Cat",
        "cat",
        "nul",
        "x\0\n",
        "猫" * 200,
        "hot dog",
    )
    names = folder_names(labels)
    assert all(Path(name).name == name and name[0] != "." and len(name.encode()) < 200 for name in names)
    assert len({name.lower() for name in names}) == len(labels) and names[-1] == "hot dog"
    assert list(match_folders(names, labels).values()) == list(range(len(labels)))
