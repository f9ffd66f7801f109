"""Exports whose shapes mislead: each is served with its known objects, or refused with the cause."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from boxwright.cuda import engines
from boxwright.manifest import BuilderOptions
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.reduction import reduce_precision
from tests.families import exports, misleading
from tests.families.exports import CELLS, HEIGHT, OBJECTS, ULTRALYTICS, WIDTH, Network

WHITE = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
AFTER_NMS = OBJECTS[[0, 2]]


def assert_finds(results, expected):
    (found,) = results
    np.testing.assert_allclose(found.boxes, expected[:, :4], atol=1e-3)
    np.testing.assert_allclose(found.scores, expected[:, 4], atol=1e-4)
    assert found.class_ids.tolist() == expected[:, 5].tolist()


def raw_head(boxes, table=None, metadata=ULTRALYTICS):
    net = Network()
    table = exports.scores() if table is None else table
    return net.finish(metadata, output0=net.emit(np.hstack([boxes, table]).T))


def ranked_rows(rows):
    net = Network()
    return net.finish(output=net.emit(rows))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"y_first": True},
        {"y_first": True, "fractions": True},
        {"y_first": True, "batch": 2},
        {"y_first": True, "gives": "y1x1y2x2"},
        {"y_first": True, "supplied_threshold": True},
        {"gives": "cxcywh"},
    ],
    ids=str,
)
def test_a_cut_graph_gives_the_originals_own_detections(options, prepare, detect, capsys):
    prepared = prepare(misleading.with_nms(**options), family="yolox")

    assert_finds(detect(prepared, [WHITE]), AFTER_NMS)
    assert "gives the graph's own detections, at its thresholds" in capsys.readouterr().err


def test_a_graph_that_finds_nothing_is_compared_at_a_lower_threshold(prepare, detect, capsys):
    prepared = prepare(misleading.with_nms(y_first=True, threshold=0.95), family="yolox")

    assert_finds(detect(prepared, [WHITE]), AFTER_NMS)
    assert "at a lowered score threshold" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ({"boxes": lambda net, boxes: net.op("Mul", boxes, 0.75)}, "changes them afterwards"),
        ({"scores": lambda net, scores: net.op("Sqrt", scores)}, "changes them afterwards"),
        ({"classes": lambda net, classes: net.op("Sub", 7.0, classes)}, "renumbers the classes"),
        ({"hidden_class": 1}, "as for a background class"),
    ],
)
def test_work_after_the_nms_that_would_be_lost_is_refused(after, cause, prepare):
    with pytest.raises(BoxwrightError, match=f"{cause}.*; --skip-checks"):
        prepare(misleading.with_nms(**after), family="yolox")


def test_a_plugin_cannot_be_compared_and_build_says_so(prepare, capsys):
    prepare(exports.end_to_end(), family="yolov6")

    assert "Not compared with the graph's own detections, because only TensorRT" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["cxcywh", "cycxhw", "x1y1x2y2", "fractions", "y-first fractions"])
def test_a_head_that_follows_the_picture_shows_its_own_form(form, prepare, detect):
    picture = np.zeros((misleading.HEIGHT, misleading.WIDTH, 3), np.uint8)
    picture[32:40, 96:104, 0] = 255

    (found,) = detect(prepare(misleading.red_spotter(form)), [picture])

    np.testing.assert_allclose(found.boxes, [[96, 32, 104, 40]], atol=0.1)


def test_offsets_within_a_cell_are_not_taken_for_fractions(prepare):
    with pytest.raises(BoxwrightError, match="the head is not decoded"):
        prepare(misleading.red_spotter("offsets"))


def test_boxes_as_fractions_are_scaled(prepare, detect, capsys):
    assert_finds(detect(prepare(raw_head(exports.fractions())), [WHITE]), AFTER_NMS)
    assert "Its boxes are fractions of the input" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [2, 3])
def test_a_transposed_raw_head_is_served(classes, prepare, detect):
    net = Network()
    table = np.hstack([exports.centred(exports.corners()), exports.scores()[:, -classes:]])
    metadata = ULTRALYTICS | {"names": repr(list("abc"[:classes]))}

    prepared = prepare(net.finish(metadata, output0=net.emit(table)), labels=None)

    assert_finds(detect(prepared, [WHITE]), AFTER_NMS - [0, 0, 0, 0, 0, 3 - classes])


def test_yolov5_with_a_column_for_each_candidate_is_served(prepare, detect):
    net = Network()
    model = net.finish(exports.V5_METADATA, output0=net.emit(exports.rows(3 * CELLS).T))

    assert_finds(detect(prepare(model), [WHITE]), AFTER_NMS)


def test_a_row_for_each_cell_gets_nms(prepare, detect):
    rows = np.zeros((CELLS, 6))
    rows[:3] = OBJECTS

    assert_finds(detect(prepare(ranked_rows(rows), family="yolo-e2e"), [WHITE]), AFTER_NMS)


def test_heaps_of_duplicates_from_a_ranked_head_get_nms(prepare, detect, capsys):
    prepared = prepare(ranked_rows(OBJECTS[[0, 1, 1, 1, 2]]), family="yolo-e2e")

    assert_finds(detect(prepared, [WHITE]), AFTER_NMS)
    assert "12 of 20 detections repeat another" in capsys.readouterr().err


def test_detr_with_a_sigmoid_for_each_class_keeps_its_last_class(prepare, detect):
    net = Network("pixel_values")
    logits, boxes = exports.logit(exports.scores(10, [1, 4, 7])), exports.fractions(10, [1, 4, 7])

    prepared = prepare(net.finish(logits=net.emit(logits), pred_boxes=net.emit(boxes)))

    assert_finds(detect(prepared, [WHITE]), OBJECTS)
    assert prepared.manifest.provenance.family == "detr"


@pytest.mark.parametrize("family", [None, "yolov5", "yolov8"])
def test_an_undecoded_head_is_called_that_and_no_family_is_suggested(family, prepare):
    net = Network()
    model = net.finish(output=net.op("Sigmoid", net.emit(np.zeros((3 * CELLS, 8)))))

    with pytest.raises(BoxwrightError, match="the head is not decoded") as refusal:
        prepare(model, family=family)
    assert "--family" not in str(refusal.value)


def test_maps_that_fit_no_family_are_called_undecoded(prepare):
    net = Network()
    maps = {f"map{s}": net.op("Sigmoid", net.emit(np.zeros((8, 64 // s, 96 // s)))) for s in (8, 16)}

    with pytest.raises(BoxwrightError, match=r"no family has these outputs.*the head is not decoded"):
        prepare(net.finish(**maps))


def test_a_family_that_fails_the_check_names_one_that_passes(prepare):
    with pytest.raises(BoxwrightError, match=r"as yolox.*decoded twice.*; --family yolov6 passes"):
        prepare(exports.yolov6(), family="yolox")


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        (5, 0.37, "a class id is 0.37, not a whole number"),
        (5, -2, "a class id is -2"),
        (5, 3, "gives class 3, but there are only 3 labels"),
        (4, -8, "scores run from -8 to -8.*logits"),
        (0, np.nan, "100% of the candidates hold NaN"),
        (2, -30, "100% of the boxes have x2 < x1"),
        (slice(0, 4), (900, 900, 950, 950), "100% of the boxes lie far outside the 64x96 input"),
    ],
)
def test_implausible_rows_are_refused_with_what_was_seen(column, value, cause, prepare):
    rows = OBJECTS.copy()
    rows[:, column] = value

    with pytest.raises(BoxwrightError, match=cause):
        prepare(ranked_rows(rows), family="yolo-e2e")


def test_boxes_that_huddle_in_a_corner_are_refused(prepare):
    boxes = np.random.default_rng(0).uniform(2, 10, (CELLS, 4))

    with pytest.raises(BoxwrightError, match=r"centres cover only \d+% of a side"):
        prepare(raw_head(boxes))


def test_a_head_that_finds_something_everywhere_gets_a_warning(prepare, capsys):
    prepare(raw_head(exports.centred(exports.corners()), np.full((CELLS, 3), 0.5)))

    assert "warning: most candidates score above 0.25" in capsys.readouterr().err


@pytest.mark.parametrize(("step", "refused"), [(2.5, True), (1 / 128, False)])
@pytest.mark.parametrize("as_integers", [False, True])
def test_an_output_quantised_too_coarsely_is_refused(step, refused, as_integers, prepare):
    net = Network(opset=21)
    net.model.ir_version = 10
    table = np.hstack(
        [exports.fractions() if step < 1 else exports.centred(exports.corners()), exports.scores()]
    )
    scale = (net.constant(step), net.constant(0, np.int8))
    quantised = net.op("QuantizeLinear", net.emit(table.T), *scale, output="output0" if as_integers else None)
    last = quantised if as_integers else net.op("DequantizeLinear", quantised, *scale, output="output0")
    model = net.finish(ULTRALYTICS, output0=last)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT8 if as_integers else TensorProto.FLOAT

    if refused:
        with pytest.raises(BoxwrightError, match=r"output0 is quantised in steps of 2\.5.*--skip-checks"):
            prepare(model)
    assert prepare(model, skip_checks=refused).manifest.detector.labels


def test_skip_checks_builds_what_the_check_refuses(boxwright, saved, labels_file):
    command = ("build", saved(exports.yolov6()), "--family=yolox", "--device=cpu", "--labels", labels_file)

    assert [boxwright(*command, *flag).status for flag in ([], ["--skip-checks"])] == [1, 0]


def test_a_model_of_other_objects_is_built_and_calibration_pictures_check_it(boxwright, saved, tmp_path):
    """It answers only to pure red, and then with a class id that is not whole."""
    net = Network()
    red = net.cast(net.op("Greater", net.brightness, 0.99))
    source = saved(
        net.finish(ULTRALYTICS, output0=net.op("Mul", red, np.float32([[8, 8, 40, 32, 0.9, 0.5]])))
    )
    (tmp_path / "own").mkdir()
    Image.new("RGB", (WIDTH, HEIGHT), "red").save(tmp_path / "own" / "red.png")

    plain, sharper = (boxwright("build", source, "--device=cpu", *f) for f in ([], ["--calibration=own"]))

    assert plain.status == 0 and "finds nothing in the 4 trial pictures" in plain.err
    assert sharper.status == 1 and "a class id is 0.5" in sharper.err


def test_calibration_pictures_are_welcome_in_an_fp32_build(boxwright, saved, tmp_path):
    Image.fromarray(WHITE).save(tmp_path / "white.png")

    status, _, err = boxwright("build", saved(exports.yolov8()), "--device=cpu", "--calibration=.")

    assert status == 0 and "Checked on 5 pictures" in err


def test_unsorted_nodes_are_served(prepare, detect):
    model = exports.yolov8()
    nodes = list(model.graph.node)[::-1]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)

    assert_finds(detect(prepare(model), [WHITE]), AFTER_NMS)


def test_nodes_in_a_circle_are_called_damage(prepare):
    model = exports.yolov8()
    model.graph.node.append(helper.make_node("Relu", ["loop"], ["loop"]))

    with pytest.raises(BoxwrightError, match="damaged: 'loop' is computed from itself"):
        prepare(model)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("grey", [False, True])
@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.UINT8])
def test_each_kind_of_input_is_given_the_values_that_it_expects(
    element, grey, channels_last, prepare, detect
):
    prepared = prepare(misleading.light_meter(element, grey, channels_last))

    (found,) = detect(prepared, [np.full((HEIGHT, WIDTH, 3), (200, 100, 50), np.uint8)])

    level = Image.new("RGB", (1, 1), (200, 100, 50)).convert("L").getpixel((0, 0)) if grey else 200
    assert found.scores.tolist() == pytest.approx([level / 255], abs=1e-3)
    # TensorRT has no uint8 inside a network.
    casts = [node for node in prepared.graphs["model.onnx"].graph.node if node.op_type == "Cast"]
    assert TensorProto.UINT8 not in {onnx.helper.get_node_attr_value(node, "to") for node in casts}


def test_an_int8_input_is_refused_with_the_cause(prepare):
    with pytest.raises(BoxwrightError, match="images is int8, and the file does not say how pixels map"):
        prepare(misleading.light_meter(TensorProto.INT8, False, False))


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (lambda: misleading.light_meter(TensorProto.UINT8, grey=True, channels_last=True), None),
        (lambda: misleading.with_nms(y_first=True, fractions=True), "yolox"),
    ],
)
def test_adapted_inputs_and_corrected_boxes_build_in_tensorrt(make, family, prepare):
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX works without a GPU")
    half = reduce_precision(prepare(make(), family=family), PrecisionOptions(precision="fp16"))

    assert engines.build_plan(half.graphs["model.onnx"].SerializeToString(), 4, BuilderOptions())
