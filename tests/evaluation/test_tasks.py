"""Keypoints, oriented boxes, classifiers and tiles."""

import gzip
import json

import numpy as np
import pytest

from boxwright_client import BoxwrightError, Detections, oriented
from boxwright_tools import evaluation
from boxwright_tools.datasets.coco import AnnotatedObject, Annotations, Category, Image
from boxwright_tools.datasets.yolo.dataset import in_pixels, open_yolo
from tests.clients.scenes import BLUE, GREEN, RED, encoded
from tests.evaluation.datasets import SIDE, box_line, report_of, write_yolo
from tests.support import task_exports
from tests.support.graphs import blob_picture
from tests.support.server import serving, with_serving

BOX = (24, 48, 104, 68)
POINT_NAMES = ["beak", "left_wing", "right_wing", "foot", "tail"]
PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
COCO_POINT_NAMES = ["nose", *(f"{side}_{part}" for part in PAIRED_PARTS for side in ("left", "right"))]


@pytest.fixture(scope="module")
def task_server(tmp_path_factory):
    exports = {
        "pose": task_exports.pose_export(points=5),
        "turned": task_exports.oriented_export(),
        "colour": task_exports.classifier_export(),
    }
    exports["pose"].metadata_props.add(key="kpt_names", value=str({0: POINT_NAMES}))
    models = {
        name: with_serving(task_exports.prepared_from(each), layout="fused") for name, each in exports.items()
    }
    with serving(tmp_path_factory.mktemp("repo"), models) as running:
        yield running


@pytest.fixture
def evaluate(boxwright, task_server):
    return lambda *words: boxwright("eval", *words, "--url", task_server.grpc_url)


def detections(boxes, scores, size=(SIDE, SIDE), class_ids=None, **fields):
    class_ids = np.zeros(len(scores)) if class_ids is None else class_ids
    boxes = np.float32(boxes).reshape(-1, 4)
    return Detections(boxes, np.float32(scores), np.int32(class_ids), [""] * len(scores), size, **fields)


def pose_line(shift, points=5, order=slice(None)):
    xy = (task_exports.keypoints_of(np.array(BOX), points)[order, :2] + (shift, 0)) / SIDE
    return " ".join([box_line(0, BOX), *(f"{x} {y} 2" for x, y in xy)])


# OKS is exp(-shift² / (2 · (2 sigma)² · 0.53 · 1600)): 0.79 with 1/5, and 0.39 with 0.1.
@pytest.mark.parametrize(
    ("shift", "extra", "ap"), [(0, "", 1), (8, "", 0.6), (8, "kpt_oks_sigmas: [0.1, 0.1, 0.1, 0.1, 0.1]", 0)]
)
def test_keypoints_are_scored_with_the_sigmas_that_are_stated(evaluate, tmp_path, shift, extra, ap):
    write_yolo(tmp_path, [([(BOX, RED)], [pose_line(shift)])], extra=f"kpt_shape: [5, 3]\n{extra}")
    result = evaluate("pose", "--data", ".", "--json")
    report = report_of(result)
    assert (report["box"]["ap"], report["keypoints"]["ap"]) == pytest.approx((1, ap))
    assert ("each of these has 1/5" in result.stderr) == (not extra)


def test_another_number_of_keypoints_is_refused(evaluate, tmp_path):
    write_yolo(tmp_path, [([(BOX, RED)], [pose_line(0, 4)])], extra="kpt_shape: [4, 3]")
    assert "gives 5 keypoints an object, but the dataset has 4" in evaluate("pose", "--data", ".").stderr


def test_a_yolo_datasets_keypoints_are_matched_to_the_exports_by_name(evaluate, tmp_path):
    order = [2, 0, 4, 1, 3]
    extra = f"kpt_shape: [5, 3]\nkpt_names:\n  0: {[POINT_NAMES[at] for at in order]}"
    write_yolo(tmp_path, [([(BOX, RED)], [pose_line(0, order=order)])], extra=extra)
    assert report_of(evaluate("pose", "--data", ".", "--json"))["keypoints"]["ap"] == pytest.approx(1)


def named_points_ap(names, order, count, model_names=(), sigmas=None, slip=0):
    """`order` gives the model's point that each of the dataset's `names` lies on. Its first point slips."""
    points = task_exports.keypoints_of(np.array([0, 0, 100, 100]), count)
    instance = AnnotatedObject(0, 1, (0, 0, 100, 100), 10_000, keypoints=points[order].ravel().tolist())
    points[0, 0] += slip
    found = {0: detections([0, 0, 100, 100], [0.9], keypoints=points[None])}
    annotations = Annotations([Image(0, "")], [Category(1, "a", keypoints=names)], [instance], sigmas)
    return evaluation.score(annotations, found, ["a"], keypoint_names=[model_names]).keypoints.ap


@pytest.mark.parametrize(
    "spelt",
    [
        str,
        lambda name: name.title().replace("_", ""),
        lambda name: name.replace("left_", "L-").replace("right_", "R-"),
        lambda name: " ".join(name.upper().split("_")[::-1]),
    ],
)
def test_cocos_keypoints_are_matched_in_any_order_and_spelling(spelt):
    order = np.random.default_rng(0).permutation(17).tolist()
    names = [spelt(COCO_POINT_NAMES[at]) for at in order]
    assert named_points_ap(names, order, 17) == pytest.approx(1)
    assert named_points_ap(names[:13], order[:13], 17) == pytest.approx(1)
    assert named_points_ap(["neck", *names], [16, *order], 17) == pytest.approx(1)
    assert named_points_ap(names, list(range(17)), 17) == 0


def test_a_model_that_names_its_points_keeps_its_own_order():
    names = COCO_POINT_NAMES[::-1]
    assert named_points_ap(names, list(range(17)), 17, model_names=names) == pytest.approx(1)


@pytest.mark.parametrize("names", [list("vwxyz"), list("12345"), ["beak", "w1", "w2", "foot", "tail"]])
def test_names_that_show_no_other_order_leave_the_points_as_they_come(names):
    assert named_points_ap(names, list(range(5)), 5, POINT_NAMES) == pytest.approx(1)


def test_another_order_that_the_names_do_not_settle_is_refused():
    with pytest.raises(BoxwrightError, match=r"another order .* none called left_wing, right_wing"):
        named_points_ap(["tail", "w1", "w2", "foot", "beak"], list(range(5)), 5, POINT_NAMES)


def test_sigmas_follow_their_points():
    def ap(sigmas):
        return named_points_ap(POINT_NAMES[::-1], [4, 3, 2, 1, 0], 5, POINT_NAMES, sigmas, slip=10)

    assert ap([0.01, 1, 1, 1, 1]) == pytest.approx(1)
    assert ap([1, 1, 1, 1, 0.01]) < 0.8


@pytest.mark.parametrize(("sign", "ap"), [(1, 0.995), (-1, 0)])
def test_cvats_rotation_gives_an_oriented_box(evaluate, tmp_path, sign, ap):
    (tmp_path / "a.png").write_bytes(encoded(blob_picture(SIDE, SIDE, (BOX, RED))))
    attributes = {"rotation": sign * np.degrees(task_exports.ANGLES[0]) % 360}
    box = {"image_id": 1, "category_id": 1, "bbox": [24, 48, 80, 20], "attributes": attributes}
    dataset = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "red"}]}
    (tmp_path / "cvat.json").write_text(json.dumps(dataset | {"annotations": [box]}))
    report = report_of(evaluate("turned", "--images", ".", "--annotations", "cvat.json", "--json"))
    assert (report["box"]["ap"], report["oriented"]["ap"]) == pytest.approx((1, ap))


def test_17_points_take_cocos_sigmas():
    """The same slip costs more at the nose, whose sigma is 0.026, than at a hip, whose sigma is 0.107."""

    def ap(point):
        truth = np.zeros((17, 3))
        truth[point] = 50, 50, 2
        instance = AnnotatedObject(0, 1, (0, 0, 100, 100), 10_000, keypoints=truth.ravel().tolist())
        found = detections([0, 0, 100, 100], [0.9], keypoints=np.full((1, 17, 3), (55, 50, 1), np.float32))
        annotations = Annotations([Image(0, "")], [Category(1, "person")], [instance])
        return evaluation.score(annotations, {0: found}, ["person"]).keypoints.ap

    assert (ap(0), ap(11)) == pytest.approx((0.3, 1))


@pytest.mark.parametrize(("angle", "ap"), [(task_exports.ANGLES[0], 0.995), (-task_exports.ANGLES[0], 0)])
def test_an_oriented_box_must_have_the_right_angle(evaluate, tmp_path, angle, ap):
    corners = oriented.corners(np.float32([[64, 58, 80, 20, angle]])).ravel() / SIDE
    write_yolo(tmp_path, [([(BOX, RED)], [" ".join(map(str, [0, *corners]))])])
    report = report_of(evaluate("turned", "--data", ".", "--json"))
    assert (report["box"]["ap"], report["oriented"]["ap"]) == pytest.approx((1, ap))
    assert report["best_f1"]["recall"] == round(ap)


@pytest.mark.parametrize(("model", "kind"), [("pose", "keypoints"), ("turned", "oriented")])
def test_plain_boxes_give_box_ap_alone_and_say_so(evaluate, tmp_path, model, kind):
    write_yolo(tmp_path, [([(BOX, RED)], [box_line(0, BOX)])])
    result = evaluate(model, "--data", ".", "--json")
    assert report_of(result)[kind] is None and "so there is no" in result.stderr


@pytest.fixture
def class_folders(tmp_path):
    """One of the two pictures under Green is blue."""
    for name, colour in {
        "red/a": RED,
        "red/b/c": RED,
        "Green/a": GREEN,
        "Green/b": BLUE,
        "stray": RED,
    }.items():
        path = tmp_path / "valid" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(np.full((40, 40, 3), colour, np.uint8)))
    (tmp_path / "train").mkdir()


@pytest.mark.parametrize("words", [("--images", "valid"), ("--data", "."), ("--data", "valid")])
def test_a_classifier_has_top_1_and_top_5(evaluate, class_folders, words):
    result = evaluate("colour", *words, "--json")
    report = report_of(result)
    assert (report["images"], report["top1"], report["top5"]) == (4, 0.75, 1)
    assert [(each["name"], each["top1"]) for each in report["classes"]] == [("red", 1), ("green", 0.5)]
    assert "stray.png" in result.stderr


def test_a_classifiers_mistakes_are_plotted(evaluate, class_folders, tmp_path):
    assert "top-1  0.7500" in evaluate("colour", "--data", ".", "--plots", "plots").stdout
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == [
        "confusion-matrix.png",
        "worst-01.jpg",
    ]


def test_a_folder_that_is_no_label_stops_the_run_unless_classes_leave_it_out(
    evaluate, class_folders, tmp_path
):
    (tmp_path / "valid" / "red").rename(tmp_path / "valid" / "pink")
    result = evaluate("colour", "--images", "valid")
    assert result.returncode == 1 and "no label of the model: pink" in result.stderr
    report = report_of(evaluate("colour", "--images", "valid", "--json", "--classes", "green,blue"))
    assert (report["images"], report["top1"]) == (2, 0.5)


def test_ap_counts_as_many_detections_as_are_asked_for(boxwright, tmp_path):
    """144 squares, so far apart that no tile holds two."""
    boxes = [(x, y, x + 16, y + 16) for x in range(8, 1920, 160) for y in range(8, 1920, 160)]
    picture = encoded(blob_picture(1920, 1920, *((box, RED) for box in boxes)))
    write_yolo(tmp_path, [(picture, [box_line(0, box, (1920, 1920)) for box in boxes])])

    def recall(*words):
        return report_of(boxwright("eval", "blobs", "--data", ".", "--json", *words))["best_f1"]["recall"]

    assert recall() == 0
    assert recall("--tile", "128") == 1
    assert 0.5 < recall("--tile", "128", "--max-per-class", "100") <= 100 / 144


def test_reference_oriented_boxes_score_their_recorded_ap(data_dir):
    dataset = open_yolo(data_dir / "dota" / "data.yaml")
    rows = json.loads((data_dir / "dota" / "reference.json").read_text())
    found = {}
    for number, path in enumerate(dataset.paths):
        own = [(row["xywhr"], row["score"], row["class_id"]) for row in rows if row["file_name"] == path.name]
        turned, scores, class_ids = map(np.float32, zip(*own, strict=True))
        corners = oriented.corners(turned)
        boxes = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        found[number] = detections(boxes, scores, (1024, 1024), class_ids, oriented_boxes=turned)
    annotations = in_pixels(dataset.annotations, dict.fromkeys(found, (1024, 1024)))
    scores = evaluation.score(annotations, found, [category.name for category in annotations.categories])
    assert scores.oriented[:2] == pytest.approx((0.8456, 0.9879), abs=1e-4)


@pytest.mark.slow
def test_reference_keypoints_score_their_recorded_ap(data_dir):
    annotations = evaluation.read_annotations(data_dir / "coco" / "person_keypoints.json")
    rows = json.loads(
        gzip.decompress((data_dir / "coco" / "reference" / "yolo11n-pose.json.gz").read_bytes())
    )
    found = {}
    for image in annotations.images:
        own = [row for row in rows if row["image_id"] == image.id]
        boxes = [(x, y, x + width, y + height) for x, y, width, height in (row["bbox"] for row in own)]
        points = np.float32([row["keypoints"] for row in own]).reshape(-1, 17, 3)
        found[image.id] = detections(
            boxes, [row["score"] for row in own], (image.height, image.width), keypoints=points
        )
    assert evaluation.score(annotations, found, ["person"]).keypoints[:2] == pytest.approx(
        (0.4534, 0.7274), abs=1e-4
    )
