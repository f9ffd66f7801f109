import json
import shlex

import numpy as np
import pytest
from PIL import ExifTags, Image

from boxwright_client import Client
from boxwright_client.contract import Parameters
from boxwright_tools.evaluation.operating_points import Ranking
from boxwright_tools.evaluation.served_model import DatasetFiles, judge
from tests.clients.scenes import RED, encoded
from tests.evaluation.datasets import box_line, report_of, write_yolo
from tests.support.graphs import blob_picture

LEFT, RIGHT = (8, 8, 40, 40), (64, 64, 120, 100)
# Red: right at 0.8 and 0.6, false at 0.4, and one miss. Green: false at 1, right at 0.6 and at 0.302.
SCENES = [
    ([(LEFT, (204, 0, 0)), (RIGHT, (0, 153, 0))], [box_line(0, LEFT), box_line(1, RIGHT)]),
    ([(LEFT, (153, 0, 0)), (RIGHT, (0, 77, 0))], [box_line(0, LEFT), box_line(1, RIGHT)]),
    ([(LEFT, (102, 0, 0)), (RIGHT, (0, 255, 0))], [box_line(0, RIGHT)]),
]


@pytest.fixture
def evaluate(boxwright, tmp_path):
    write_yolo(tmp_path, SCENES)

    def run(*words):
        return boxwright("eval", "blobs", *([] if "--data" in words else ["--data", "data.yaml"]), *words)

    return run


def test_each_class_has_its_ap_precision_recall_and_best_threshold(evaluate):
    report = report_of(evaluate("--json"))
    red, green = report["classes"]
    assert report["best_f1"] == pytest.approx(
        {"score": 0.15, "precision": 4 / 6, "recall": 4 / 5, "f1": 8 / 11}
        | {"classes": "red=0.5,green=0.15,blue=0.15"}
    )
    assert (red["name"], red["objects"], green["name"], green["objects"]) == ("red", 3, "green", 2)
    assert (red["box"]["ap"], green["box"]["ap"]) == pytest.approx((67 / 101, 2 / 3))
    assert (red["precision"], red["recall"], green["recall"]) == pytest.approx((2 / 3, 2 / 3, 1))
    assert red["best_f1"] == pytest.approx({"score": 0.5, "precision": 1, "recall": 2 / 3, "f1": 0.8})


def test_the_printed_classes_can_be_given_to_detect(evaluate, boxwright):
    flag = shlex.split(evaluate().stdout.splitlines()[-1].split(": ")[1])
    lines = boxwright("detect", "blobs", "images/val", "--json", *flag).stdout.splitlines()
    kept = [sorted(found["label"] for found in json.loads(line)["detections"]) for line in lines]
    assert kept == [["green", "red"], ["green", "red"], ["green"]]


def test_classes_and_score_narrow_what_is_scored(evaluate):
    report = report_of(evaluate("--json", "--classes", "red=0.7"))
    assert [entry["name"] for entry in report["classes"]] == ["red"]
    assert (report["box"]["ap"], report["best_f1"]["classes"]) == (pytest.approx(34 / 101), "red=0.75")
    assert "no threshold is best" in evaluate("--score", "0.9").stdout


def test_too_few_detections_for_the_objects_get_a_warning(evaluate):
    result = evaluate("--json", "--max-detections", "1")
    assert report_of(result)["classes"][1]["box"]["ap"] == 0
    assert "an image has 2 objects, but only 1 detections" in result.stderr


def test_eval_asks_for_cocos_100_detections_and_not_for_all(tmp_path, server):
    write_yolo(tmp_path, SCENES)
    with Client(server.grpc_url) as client:
        outcome = judge(client, "blobs", DatasetFiles(data=tmp_path), Parameters())
    assert outcome.parameters.to_wire() == {"score_threshold": 0.001, "max_detections": 100}


def test_a_dataset_with_more_objects_in_an_image_gets_more_detections(tmp_path, server):
    crowd = [box_line(0, (left, 100, left + 4, 104)) for left in range(101)]
    write_yolo(tmp_path, [(SCENES[0][0], crowd)])
    with Client(server.grpc_url) as client:
        outcome = judge(client, "blobs", DatasetFiles(data=tmp_path), Parameters())
    assert outcome.parameters.max_detections == 1000


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--classes", "blue"], 1, "no object of any label in --classes"),
        (["--classes", "rde"], 1, "the nearest are red"),
        (["--data", "instances.json"], 1, "a COCO file goes with --images"),
        (["--images", "."], 2, "give either --data"),
        (["--max-detections", "1001"], 2, "max_detections"),
        (["--plots", "data.yaml"], 1, "cannot make the folder"),
        (["--plots", "plots", "--font", "data.yaml"], 1, "cannot use data.yaml as a"),
    ],
)
def test_a_wrong_option_is_named(evaluate, words, status, cause):
    result = evaluate(*words)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr


def test_labels_are_of_the_upright_photo(boxwright, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = np.rot90(blob_picture(128, 64, (LEFT, RED)))
    write_yolo(
        tmp_path, [(encoded(stored, "JPEG", exif=exif, subsampling=0), [box_line(0, LEFT, (64, 128))])]
    )
    assert report_of(boxwright("eval", "blobs", "--data", ".", "--json"))["box"]["ap"] == pytest.approx(1)


def test_polygons_give_mask_ap(boxwright, tmp_path):
    corners = np.array([8, 8, 40, 8, 40, 40, 8, 40]) / 128
    write_yolo(tmp_path, [([(LEFT, RED)], [" ".join(map(str, [0, *corners]))])])
    assert report_of(boxwright("eval", "seg", "--data", ".", "--json"))["mask"]["ap"] == pytest.approx(1)


@pytest.mark.parametrize("seed", range(20))
def test_no_threshold_beats_the_best(seed):
    random = np.random.default_rng(seed)
    # Some scores are equal, and some are neighbours in FP32.
    scores = np.float32(random.choice([0.1, 0.3, 0.7], 30)) + np.float32(2**-24) * random.integers(0, 4, 30)
    scores, is_right = np.float32(scores), random.random(30) < scores
    ranking = Ranking(scores, is_right, 25)

    def f1(threshold):
        kept = scores > np.float32(threshold)
        return 2 * (kept & is_right).sum() / (kept.sum() + 25)

    best = ranking.best(0.001)
    assert best.f1 == f1(best.score) == max(map(f1, [0.001, *scores]))


def test_two_models_are_scored_side_by_side(boxwright, tmp_path):
    corners = np.array([8, 8, 40, 8, 40, 40, 8, 40]) / 128
    write_yolo(tmp_path, [([(LEFT, RED)], [" ".join(map(str, [0, *corners]))])])
    alone = [report_of(boxwright("eval", model, "--data", ".", "--json")) for model in ("blobs", "seg")]
    assert report_of(boxwright("eval", "blobs", "seg", "--data", ".", "--json")) == {"models": alone}
    rows = [line.split() for line in boxwright("eval", "blobs", "seg", "--data", ".").stdout.splitlines()]
    assert rows[-5:] == [
        ["box", "AP", "objects", "blobs", "seg", "change"],
        ["red", "1", "1.0000", "1.0000", "+0.0000"],
        [],
        ["mask", "AP", "objects", "blobs", "seg", "change"],
        ["red", "1", "-", "1.0000", "-"],
    ]
