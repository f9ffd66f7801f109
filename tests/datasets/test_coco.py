import json
import math

import numpy as np
import pytest

from boxwright.manifest import Limits
from boxwright_client import Detections, Masks, rle
from boxwright_client.errors import BoxwrightError
from boxwright_tools import evaluation
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.datasets.annotated_images import open_coco
from tests.clients.scenes import numbered_file

BOX = [10, 10, 40, 40]


@pytest.fixture
def dataset():
    """The object in image 7 is found, and the one in image 139 is missed."""
    return {
        "images": [{"id": n, "file_name": f"sub\\{n}.png", "width": 128, "height": 128} for n in (7, 139)],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": [{"id": 500 + n, "image_id": n, "category_id": 1, "bbox": BOX} for n in (7, 139)],
    }


@pytest.fixture
def scores(dataset, tmp_path):
    def run(masks=False):
        (tmp_path / "instances.json").write_text(json.dumps(dataset))
        annotations = evaluation.read_annotations(tmp_path / "instances.json")
        outline = Masks([rle.counts_to_string(np.array([128 * 128]))], (128, 128)) if masks else None
        box = np.float32([[10, 10, 50, 50]])
        found = Detections(box, np.float32([0.9]), np.int32([0]), ["red"], (128, 128), outline)
        first, second = (image.id for image in annotations.images)
        return evaluation.score(annotations, {first: found, second: found[:0]}, ["red"])

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {"annotations": {"image_id": "139"}},
        {"images": {"id": "139"}},
        {"images": {"id": "139"}, "annotations": {"image_id": "139"}},
        {"images": {"id": "frame-b"}, "annotations": {"image_id": "frame-b"}},
        {"annotations": {"image_id": 139.0, "category_id": "1", "bbox": list(map(str, BOX))}},
        {"annotations": {"area": 0, "iscrowd": None}},
    ],
    ids=str,
)
def test_other_spellings_give_the_same_scores(changes, dataset, scores, capsys):
    clean = scores()
    for kind, fields in changes.items():
        dataset[kind][1].update(fields)

    assert scores() == clean
    assert clean.box.ap == pytest.approx(51 / 101)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"category_id": 999}, "category_id 999, which is not among the categories"),
        ({"bbox": [10, math.nan, 40, 40]}, r"bbox \[10.0, nan, 40.0, 40.0\]"),
        ({"bbox": [50, 50, -40, -40]}, r"bbox \[50.0, 50.0, -40.0, -40.0\]"),
        ({"area": math.nan}, "area nan"),
        ({"attributes": {"rotation": "left"}}, "rotation 'left', which is not a number of degrees"),
        ({"segmentation": [[0, 0, 9, 0, 9, math.inf]]}, "NaN or infinity in its segmentation"),
    ],
)
def test_an_annotation_that_cannot_be_scored_is_named(fields, cause, dataset, scores):
    dataset["annotations"][1].update(fields)

    with pytest.raises(BoxwrightError, match=rf"annotation 639 \(annotations\[1\]\) has {cause}"):
        scores()


def test_boxes_in_fractions_are_refused(dataset, scores):
    for instance in dataset["annotations"]:
        instance["bbox"] = [0.1, 0.1, 0.3, 0.3]

    with pytest.raises(BoxwrightError, match="every bbox is within 0-1"):
        scores()


def test_an_id_that_two_images_share_is_named(dataset, scores):
    dataset["images"][0]["id"] = "139"

    with pytest.raises(BoxwrightError, match="several images have the id 139"):
        scores()


def test_boxes_that_are_all_two_corners_are_refused(dataset, scores):
    dataset["annotations"][1]["bbox"] = [80, 80, 120, 120]

    with pytest.raises(BoxwrightError, match="each bbox fits its image as two corners"):
        scores()


@pytest.mark.parametrize(
    ("changed", "fields", "warning"),
    [
        (1, {"image_id": "0139"}, "1 annotations are left out, because no image has their image_id: '0139'"),
        (1, {"bbox": [80, 80, 70, 120]}, "1 boxes reach far outside their image, first annotation 639"),
    ],
)
def test_a_likely_mistake_gets_a_warning(changed, fields, warning, dataset, scores, capsys):
    for instance in dataset["annotations"][changed:]:
        instance.update(fields)

    scores()

    assert warning in capsys.readouterr().err


def test_annotations_with_no_outline_are_counted_out_of_mask_ap(dataset, scores, capsys):
    dataset["annotations"][0]["segmentation"] = [[10, 10, 50, 10, 50, 50]]

    assert scores(masks=True).mask is not None
    assert "1 of 2 annotations have no segmentation" in capsys.readouterr().err


@pytest.fixture
def opened(dataset, tmp_path):
    def run(*files):
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        (tmp_path / "instances.json").write_text(json.dumps(dataset))
        return open_coco(tmp_path, tmp_path / "instances.json")

    return run


@pytest.mark.parametrize(
    ("fields", "upright"),
    [
        ({"attributes": {"rotation": 90}}, [40, 20, 20, 60]),
        ({"attributes": {"rotation": "270.0"}}, [40, 20, 20, 60]),
        ({"attributes": {"rotation": 180, "occluded": False}}, [20, 40, 60, 20]),
        ({"attributes": {"rotation": 45}}, [21.72, 21.72, 56.57, 56.57]),
        ({"attributes": {"rotation": 90}, "bbox": [20, 0, 60, 20]}, [40, 0, 20, 40]),
        ({"attributes": {"rotation": 90}, "segmentation": [[20, 40, 80, 40, 50, 60]]}, [20, 40, 60, 20]),
        ({"attributes": ["other", "tools"]}, [20, 40, 60, 20]),
    ],
    ids=str,
)
def test_a_box_that_cvat_turned_is_read_where_it_lies(fields, upright, dataset, opened):
    dataset["annotations"][0].update({"bbox": [20, 40, 60, 20], "segmentation": []} | fields)

    instance, _ = opened("sub/7.png", "sub/139.png").annotations.annotations

    assert instance.bbox == pytest.approx(upright, abs=0.01)


def test_roboflows_heading_does_not_take_a_label_from_its_class(dataset, scores):
    clean = scores()
    dataset["categories"] = [
        {"id": 0, "name": "red", "supercategory": "none"},
        {"id": 1, "name": "Red", "supercategory": "red"},
    ]

    assert scores() == clean


@pytest.mark.parametrize(
    ("written", "file"),
    [
        ("..\\..\\media\\upload\\1\\a b.png", "images/a b.png"),
        ("/data/upload/1/0cb618f6-a.png", "images/0cb618f6-a.png"),
        ("/data/upload/1/0cb618f6-a.png", "a.png"),
        ("/data/local-files/?d=day%201%5Ca%20b.png", "a b.png"),
        ("s3://bucket/day1/a.png?signature=x/y", "a.png"),
        ("/elsewhere/monday/139.png", "copy/monday/139.png"),
    ],
)
def test_a_tools_storage_path_is_found_by_the_files_name(written, file, dataset, opened, tmp_path, capsys):
    dataset["images"][0]["file_name"] = written

    assert opened(file, "sub/139.png").paths == [tmp_path / file, tmp_path / "sub/139.png"]
    assert "found 1 images by name alone" in capsys.readouterr().err


def test_a_name_that_two_files_have_is_refused(opened):
    with pytest.raises(BoxwrightError, match=r"7.png could be any of .*a/7.png, .*b/7.png"):
        opened("a/7.png", "b/7.png", "sub/139.png")


@pytest.mark.parametrize(("file", "missing"), [("monday/a.png", 1), ("a.png", 2)])
def test_one_file_does_not_stand_for_two_images(file, missing, dataset, opened):
    for image, day in zip(dataset["images"], ("monday", "tuesday"), strict=True):
        image["file_name"] = f"{day}/a.png"

    with pytest.raises(BoxwrightError, match=f"{missing} of the 2 annotated images are missing"):
        opened(file)


def test_a_builds_check_counts_the_images_that_it_cannot_pair(dataset, tmp_path, capsys):
    (tmp_path / "instances.json").write_text(json.dumps(dataset))
    folder = tmp_path / "images"
    (folder / "sub").mkdir(parents=True)
    for name in ("sub/7.png", "8.png"):
        (folder / name).write_bytes(numbered_file(0))

    checkset = open_checkset(folder, tmp_path / "instances.json", Limits())

    assert checkset.images == [folder / "sub" / "7.png"]
    report = capsys.readouterr().err
    assert "left out 1 of 2 annotated images" in report and "left out 1 of 2 images in" in report
