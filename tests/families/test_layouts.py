from typing import get_args

import numpy as np
import onnx
import pytest

from boxwright.cuda import engines
from boxwright.cuda.engines import tensorrt_api
from boxwright.manifest import BuilderOptions
from boxwright_client import rle
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.identification import FAMILIES
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.cli.source_flags import FamilyName
from tests.families import exports
from tests.families.exports import HEIGHT, LAYOUTS, NAMES, OBJECTS, WIDTH, Network

TWICE_THE_SIZE = np.full((2 * HEIGHT, 2 * WIDTH, 3), 90, np.uint8)
NO_NMS = ("yolo-e2e", "detr", "rtdetr", "rfdetr")


@pytest.fixture
def prepare_layout(prepare):
    def run(layout):
        make, family, recognised = LAYOUTS[layout]
        return prepare(make(), family=None if recognised else family)

    return run


def test_every_family_is_covered_and_is_a_choice_of_the_flag():
    assert {family for _, family, _ in LAYOUTS.values()} == set(FAMILIES)
    assert set(get_args(FamilyName)) == {*FAMILIES, "maskrcnn", "classifier", "text", "embedding"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_known_objects_in_a_batch(layout, prepare_layout, detect):
    family = LAYOUTS[layout][1]
    prepared = prepare_layout(layout)

    expected = OBJECTS if family in NO_NMS else OBJECTS[[0, 2]]
    for found in detect(prepared, [TWICE_THE_SIZE] * 3):
        np.testing.assert_allclose(found.boxes, 2 * expected[:, :4], atol=1e-3)
        np.testing.assert_allclose(found.scores, expected[:, 4], atol=1e-4)
        assert found.class_ids.tolist() == expected[:, 5].tolist()
    assert prepared.manifest.provenance.family == family
    assert prepared.manifest.detector.labels == NAMES
    assert prepared.manifest.steps[0].batched
    onnx.checker.check_model(prepared.graphs["model.onnx"], full_check=True)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_builds_in_tensorrt(layout, precision, prepare_layout):
    try:
        tensorrt_api.load_tensorrt()
    except BoxwrightError as error:
        pytest.skip(str(error))
    prepared = prepare_layout(layout)
    if precision == "fp16":
        prepared = reduce_precision(prepared, PrecisionOptions(precision="fp16"))

    assert engines.build_plan(prepared.graphs["model.onnx"].SerializeToString(), 4, BuilderOptions())


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name.endswith("-seg")])
def test_each_mask_is_its_prototype_inside_its_box(layout, prepare_layout, detect):
    (found,) = detect(prepare_layout(layout), [TWICE_THE_SIZE], masks=True)

    first, last = np.zeros((2, 2 * HEIGHT, 2 * WIDTH), bool)
    first[16:64, 16:48] = last[40:80, 100:180] = True
    np.testing.assert_array_equal(rle.decode(found.masks[0], *first.shape), first)
    np.testing.assert_array_equal(rle.decode(found.masks[-1], *last.shape), last)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_refuses_the_wrong_number_of_labels(layout, prepare):
    make, family, _ = LAYOUTS[layout]
    classes = len(NAMES) + (layout == "rfdetr-background")

    with pytest.raises(BoxwrightError, match=f"COCO has 80 labels, but the model has {classes} classes"):
        prepare(make(), family=family, labels="coco")


@pytest.mark.parametrize(
    ("model", "candidates"),
    [
        (exports.yolox(decoded=True), "yolov6 or yolox"),
        # YOLOX and RT-DETR share these shapes, but would fail the check.
        (exports.yolov6(), "yolov6"),
        (exports.yolo_e2e(None), "yolo-e2e"),
        (exports.yolov5(None), "yolov5 or yolov7"),
    ],
)
def test_an_ambiguous_layout_names_its_candidates_and_stops(model, candidates, prepare):
    with pytest.raises(BoxwrightError, match=f"fit {candidates}; choose with --family"):
        prepare(model)


def test_the_wrong_family_is_refused_and_the_right_one_named(prepare):
    with pytest.raises(BoxwrightError, match="are not those of yolov5; they fit yolov8"):
        prepare(exports.yolov8(), family="yolov5")


@pytest.mark.parametrize("task", ["pose", "obb", "classify"])
def test_other_tasks_are_not_mistaken_for_boxes(task, prepare):
    metadata = exports.ULTRALYTICS | {"task": task, "kpt_shape": "[17, 3]"}

    with pytest.raises(BoxwrightError, match=f"task.* {task}.*--tensors"):
        prepare(exports.yolov8(metadata), family="yolov8")


def test_yolov7_without_its_grid_is_told_how_to_export(prepare):
    net = Network()
    maps = {f"map{s}": net.emit(np.zeros((3, HEIGHT // s, WIDTH // s, 8))) for s in exports.STRIDES}

    with pytest.raises(BoxwrightError, match="--grid"):
        prepare(net.finish(**maps))


@pytest.mark.parametrize(("family", "score"), [("yolov5", 0.4), ("yolov7", 0.8)])
def test_with_one_class_only_yolov7_scores_by_objectness_alone(family, score, prepare, detect):
    net = Network()
    table = np.zeros((3 * exports.CELLS, 6))
    table[7] = [20, 20, 10, 10, 0.8, 0.5]
    prepared = prepare(net.finish({"names": "['only']"}, output=net.emit(table)), family=family, labels=None)

    (found,) = detect(prepared, [TWICE_THE_SIZE])

    assert found.scores.tolist() == pytest.approx([score])


def test_of_tied_classes_the_first_wins(prepare, detect):
    net = Network()
    table = np.zeros((7, exports.CELLS))
    table[:, 0] = [20, 20, 10, 10, 0.3, 0.5, 0.5]

    (found,) = detect(prepare(net.finish(output0=net.emit(table))), [TWICE_THE_SIZE])

    assert found.class_ids.tolist() == [1]


def test_yolov8_with_two_classes_is_not_taken_for_an_end_to_end_head(prepare, detect):
    net = Network()
    table = np.hstack([exports.centred(exports.corners()), exports.scores()[:, 1:]])
    metadata = exports.ULTRALYTICS | {"names": "{0: 'dog', 1: 'bird'}"}

    (found,) = detect(prepare(net.finish(metadata, output0=net.emit(table.T)), labels=None), [TWICE_THE_SIZE])

    assert found.class_ids.tolist() == [0, 1]


def test_detr_with_a_pixel_mask_sees_the_padding_and_measures_boxes_on_the_picture(prepare, detect):
    left_half = np.zeros((4 * HEIGHT, 2 * WIDTH, 3), np.uint8)

    (found,) = detect(prepare(exports.detr(masked=True)), [left_half])

    np.testing.assert_allclose(found.boxes, OBJECTS[:, :4] * [2, 4, 2, 4], atol=1e-3)
    np.testing.assert_allclose(found.scores, OBJECTS[:, 4], atol=1e-4)
