import json

import numpy as np
import pytest
from PIL import Image

from boxwright_client import Detections
from boxwright_tools import evaluation
from tests.clients.scenes import numbered_box, numbered_file


def dataset(count=4, names=("blue", "Red")):
    """Ids start from 0, and `area` and `iscrowd` are left out, as labelling tools do."""
    instances = []
    for number in range(count):
        x1, y1, x2, y2 = numbered_box(number)
        outline = [x1, y1, x2, y1, x2, y2, x1, y2]
        instances.append(
            {
                "id": number,
                "image_id": number,
                "category_id": 11,
                "bbox": [x1, y1, 20, 16],
                "segmentation": [outline],
            }
        )
    return {
        "images": [{"id": n, "file_name": f"图\\{n}.png", "width": 128, "height": 128} for n in range(count)],
        "categories": [{"id": 10 + index, "name": name} for index, name in enumerate(names)],
        "annotations": instances,
    }


@pytest.fixture
def evaluate(boxwright, tmp_path):
    (tmp_path / "图").mkdir()
    for number in range(4):
        (tmp_path / "图" / f"{number}.png").write_bytes(numbered_file(number))

    def run(model, content, *words):
        text = json.dumps(content, ensure_ascii=False, indent=1).replace("\n", "\r\n")
        (tmp_path / "instances.json").write_bytes(text.encode("utf-8-sig"))
        return boxwright("eval", model, "--images", ".", "--annotations", "instances.json", *words)

    return run


def read(tmp_path, content):
    (tmp_path / "instances.json").write_text(json.dumps(content))
    return evaluation.read_annotations(tmp_path / "instances.json")


def test_exact_boxes_and_masks_score_one(evaluate):
    result = evaluate("seg", dataset(), "--json")
    report = json.loads(result.stdout)
    assert (report["box"]["ap"], report["mask"]["ap"]) == pytest.approx((1, 1))
    assert (report["images"], report["box"]["ap_large"]) == (4, None)
    assert report["unmatched_labels"] == ["green"] and "green" in result.stderr


def test_a_picture_with_more_pages_stops_the_run(evaluate, tmp_path):
    first, second = (Image.open(tmp_path / "图" / f"{number}.png").convert("RGB") for number in range(2))
    first.save(tmp_path / "图" / "0.png", save_all=True, append_images=[second])
    result = evaluate("seg", dataset())
    assert result.returncode == 1 and "0.png has 2 pages or frames" in result.stderr


def test_boxes_and_masks_are_scored_apart(evaluate):
    content = dataset()
    for instance in content["annotations"]:
        instance["bbox"][2] = 27.5  # an IoU of 0.727 passes five of the ten thresholds
    rows = [line.split() for line in evaluate("seg", content).stdout.splitlines()]
    assert [row[:4] for row in rows[2:4]] == [
        ["box", "0.5000", "1.0000", "0.0000"],
        ["mask", *["1.0000"] * 3],
    ]


def test_a_category_that_the_model_lacks_is_named_and_scores_zero(evaluate):
    content = dataset(names=("zebra", "red"))
    content["annotations"].append({"image_id": 0, "category_id": 10, "bbox": [50, 50, 9, 9]})
    result = evaluate("blobs", content, "--json")
    report = json.loads(result.stdout)
    assert (report["box"]["ap"], report["mask"]) == (pytest.approx(0.5), None)
    assert "score 0: zebra" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dataset(names=("cat", "dog")), "no label of the model (red, green, blue)"),
        (dataset(count=6), "2 of the 6 annotated images are missing"),
        ([{"image_id": 1}], "not a COCO instances file"),
        ({**dataset(), "annotations": []}, "no annotated objects"),
        (
            {**dataset(), "images": [{"id": 0, "file_name": "图/0.png", "width": 9, "height": 8}]},
            "annotated as 9x8",
        ),
    ],
)
def test_a_dataset_that_cannot_be_scored_says_why(evaluate, content, cause):
    result = evaluate("blobs", content)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr.splitlines()[-1]


def test_usual_spellings_match_and_exact_names_win(tmp_path):
    names = ("motorcycle", "airplane", "couch", "potted plant", "dining table", "tv", "hair drier", "T", "t")
    labels = (
        "motorbike",
        "aeroplane",
        "sofa",
        "pottedplant",
        "Dining_Table",
        "tvmonitor",
        "hair-dryer",
        "T",
        "t",
    )
    matching = evaluation.match_categories((*labels, "N/A", "N/A"), read(tmp_path, dataset(names=names)))
    assert matching == ({index: 10 + index for index in range(9)}, ["N/A"], [])


def test_finding_nothing_scores_zero(tmp_path):
    nothing = Detections(np.zeros((0, 4), np.float32), np.float32([]), np.int32([]), [], (128, 128))
    assert evaluation.score(read(tmp_path, dataset()), dict.fromkeys(range(4), nothing), ["red"]).box.ap == 0


@pytest.mark.slow
def test_reference_detections_score_their_recorded_ap(data_dir):
    annotations = evaluation.read_annotations(data_dir / "coco" / "instances.json")
    rows = json.loads((data_dir / "coco" / "reference" / "yolov8n.json").read_text())
    labels = [category.name for category in annotations.categories]
    class_ids = {category.id: index for index, category in enumerate(annotations.categories)}
    found = {}
    for image in annotations.images:
        own = [row for row in rows if row["image_id"] == image.id]
        boxes = np.float32([row["bbox"] for row in own]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        classes = np.int32([class_ids[row["category_id"]] for row in own])
        scores = np.float32([row["score"] for row in own])
        found[image.id] = Detections(
            boxes, scores, classes, [labels[c] for c in classes], (image.height, image.width)
        )
    assert evaluation.score(annotations, found, labels).box[:2] == pytest.approx((0.3723, 0.5178), abs=1e-4)
