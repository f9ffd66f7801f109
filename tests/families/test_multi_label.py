import numpy as np
import pytest

from boxwright.cuda import engines
from boxwright.manifest import BuilderOptions, read_manifest
from boxwright_client import rle
from boxwright_client.contract import DET_KEYPOINTS, DET_ORIENTED
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.multi_label import LABELS_A_BOX
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.repository import current_folder
from tests.families import exports, misleading
from tests.families.exports import CELLS, HEIGHT, LAYOUTS, OBJECTS, WIDTH, Network

PICTURE = np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
# The bird is also, less surely, a cat.
AS_A_CAT = np.array([*OBJECTS[2, :4], 0.3, 0], np.float32)
SEVERAL_BY_DEFAULT = ("paddle", "yolo-e2e", "rtdetr", "rfdetr", "rtmdet", "yolo-nas")
ONE_OF_EACH_HEAD = ("yolov5-seg", "yolov8-seg", "yolo-e2e", "detr", "rtdetr-hugging-face", "paddle-yolov3")


@pytest.fixture(autouse=True)
def second_label(monkeypatch):
    usual_scores = exports.scores

    def scores(count=CELLS, slots=exports.SLOTS):
        table = usual_scores(count, slots)
        table[slots[2], 0] = AS_A_CAT[4]
        return table

    monkeypatch.setattr(exports, "scores", scores)


@pytest.fixture
def prepare_layout(prepare):
    def run(layout, multi_label):
        make, family, _ = LAYOUTS[layout]
        return prepare(make(), family=family, multi_label=multi_label, skip_checks=True)

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_box_has_its_second_label_where_the_model_or_the_flag_says_so(layout, prepare_layout, detect):
    usual = LAYOUTS[layout][1] in SEVERAL_BY_DEFAULT and layout != "rtdetr-ultralytics-old"

    for flag, several in ((None, usual), (not usual, not usual)):
        prepared = prepare_layout(layout, flag)

        expected = np.vstack([OBJECTS, AS_A_CAT]) if several else OBJECTS
        for found in detect(prepared, [PICTURE] * 2, iou_threshold=1):
            rows = np.column_stack([found.boxes, found.scores, found.class_ids])
            np.testing.assert_allclose(rows, expected, atol=1e-3)
        assert prepared.manifest.steps[0].batched


@pytest.mark.parametrize("layout", ["yolov5-seg", "yolov8-seg", "rfdetr-masks"])
def test_both_labels_of_a_box_have_its_mask(layout, prepare_layout, detect):
    (found,) = detect(prepare_layout(layout, True), [PICTURE], masks=True)

    dog, *_, bird, cat = found.masks
    assert bird == cat != dog
    assert rle.decode(cat, HEIGHT, WIDTH)[20:60, 50:90].sum(axis=0).tolist() == [20] * 40


@pytest.mark.parametrize(
    ("metadata", "field"),
    [({"task": "pose", "kpt_shape": "[1, 3]"}, DET_KEYPOINTS), ({"task": "obb"}, DET_ORIENTED)],
)
def test_both_labels_of_a_box_have_its_fields(metadata, field, prepare, detect):
    net = Network()
    own_number = np.arange(CELLS)[:, None] / CELLS
    values = own_number if field == DET_ORIENTED else np.hstack([exports.corners()[:, :2], own_number])
    export = net.finish(exports.ULTRALYTICS | metadata, output0=exports.columns(net, None, values))

    (found,) = detect(prepare(export, multi_label=True, skip_checks=True), [PICTURE])

    assert found.class_ids.tolist() == [1, 2, 0]
    np.testing.assert_allclose(found.fields[field].reshape(3, -1)[:, -1] * CELLS, [14, 124, 124], atol=1e-3)


@pytest.mark.parametrize("layout", ONE_OF_EACH_HEAD)
def test_tensorrt_builds_either_choice_in_fp16(layout, prepare_layout):
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX works without a GPU")
    # The layouts' own tests build the default.
    prepared = prepare_layout(layout, LAYOUTS[layout][1] not in SEVERAL_BY_DEFAULT)
    half = reduce_precision(prepared, PrecisionOptions(precision="fp16"))

    assert engines.build_plan(half.graphs["model.onnx"].SerializeToString(), 4, BuilderOptions())


def test_the_check_compares_every_label_that_is_served(prepare, capsys):
    def halving_weak_ones(net, scores):
        return net.op("Where", net.op("Less", scores, 0.5), net.op("Mul", scores, 0.5), scores)

    prepare(misleading.with_nms(), family="yolov6", multi_label=True)
    assert "at its thresholds: 12 compared" in capsys.readouterr().err

    prepare(misleading.with_nms(scores=halving_weak_ones), family="yolov6", multi_label=False)
    with pytest.raises(BoxwrightError, match="1 of the graph's own best 3 detections in a picture are lost"):
        prepare(misleading.with_nms(scores=halving_weak_ones), family="yolov6", multi_label=True)


def eighty_classes(table):
    net = Network("image")
    return net.finish(boxes=exports.paddle_boxes(net), scores=net.emit(table.T))


def test_a_box_that_passes_for_every_class_adds_a_fixed_number_of_candidates(prepare, detect):
    table = np.zeros((CELLS, 80))
    table[exports.SLOTS[2]] = np.linspace(0.5, 0.9, 80)
    prepared = prepare(eighty_classes(table), labels="coco")

    (found,) = detect(prepared, [PICTURE], score_threshold=0, iou_threshold=1, max_detections=1000)

    assert prepared.manifest.detector.outputs[0].shape == (LABELS_A_BOX * CELLS + 1, 6)
    assert found.class_ids.tolist() == list(range(79, 79 - LABELS_A_BOX, -1))


@pytest.mark.parametrize(
    ("fifth", "threshold", "is_cut_short"), [(0.4, 0.25, True), (0.4, 0.45, False), (0.2, 0.1, False)]
)
def test_an_answer_that_lacks_a_boxs_fifth_label_says_so(prepare, detect, fifth, threshold, is_cut_short):
    table = np.zeros((CELLS, 80))
    table[exports.SLOTS[2], :5] = 0.9, 0.8, 0.7, 0.6, fifth

    (found,) = detect(prepare(eighty_classes(table), labels="coco"), [PICTURE], score_threshold=threshold)

    assert (found.class_ids.tolist(), found.cut_short) == ([0, 1, 2, 3], is_cut_short)


def test_a_sigmoid_detr_gives_its_best_300_pairs(prepare, detect):
    logits = np.random.default_rng(0).permutation(np.linspace(-9, 1, CELLS * 80)).reshape(CELLS, 80)
    net = Network("pixel_values")
    outputs = {"logits": net.emit(logits), "pred_boxes": net.emit(exports.fractions())}
    prepared = prepare(net.finish({"boxwright.family": "rtdetr"}, **outputs), labels="coco", skip_checks=True)

    (found,) = detect(prepared, [PICTURE], score_threshold=0, max_detections=1000)

    boxes, classes = np.divmod(np.argsort(-logits, axis=None)[:300], 80)
    np.testing.assert_array_equal(found.class_ids, classes)
    np.testing.assert_allclose(found.boxes, exports.corners()[boxes], atol=1e-3)


def test_of_a_ranked_boxs_tied_labels_one_is_kept(prepare, detect):
    net = Network()
    rows = [[8, 8, 40, 32, 0.5, 2], [8, 8, 40, 32, 0.5, 1], [8, 8, 40, 33, 0.4, 0]]
    prepared = prepare(net.finish(output0=net.emit(rows)), family="yolo-e2e", multi_label=False)

    assert detect(prepared, [PICTURE])[0].class_ids.tolist() == [1, 0]


def test_an_export_that_has_dropped_the_weaker_labels_cannot_be_given_them(prepare):
    net = Network()
    table = exports.scores()
    rows = np.column_stack([exports.corners(), table.max(axis=1), table.argmax(axis=1)])

    with pytest.raises(BoxwrightError, match="--multi-label needs every class's score"):
        prepare(net.finish(output=net.emit(rows)), family="yolo-e2e", multi_label=True)


def test_the_flags_reach_the_build(boxwright, saved, labels_file, tmp_path):
    build = [
        "build",
        saved(exports.paddle_without_nms()),
        "--labels",
        labels_file,
        "--device=cpu",
        "--repo=r",
    ]

    def candidates(*flags):
        assert not boxwright(*build, *flags).status
        return read_manifest(current_folder(tmp_path / "r", "export")).detector.outputs[0].shape[0]

    assert [candidates(), candidates("--one-label"), candidates("--multi-label")] == [
        3 * CELLS,
        CELLS,
        3 * CELLS,
    ]
    refused = boxwright(*build[:2], "--tensors", "--one-label")
    assert refused.status
    assert "--one-label cannot change" in refused.err
