"""The graphs around a ready engine. Here the engine's own ONNX graph runs in its place."""

import dataclasses
import struct

import numpy as np
import pytest
from msgspec.structs import replace

from boxwright.cpu.network import open_session
from boxwright.cuda import engines
from boxwright.manifest import Graph
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.tensors import engine_detector, prepare_engine_detector
from tests.support.graphs import parse_graph
from tests.tensors.models import BOXES, NAMES, end_to_end, ports_of


@pytest.fixture
def prepare(engine_file, monkeypatch):
    def prepare(model, batches=(1, 2), family="yolov6", **options):
        monkeypatch.setattr(engine_detector, "read_ports", lambda _: ports_of(model, batches))
        return prepare_engine_detector(engine_file, SourceOptions(family=family, **options))

    return prepare


def detect(prepared, model, folder, pictures):
    front, plan, back = prepared.manifest.steps
    detector = replace(prepared.manifest.model, network=(front, Graph(file="g", batched=plan.batched), back))
    manifest = replace(prepared.manifest, model=detector)
    dataclasses.replace(prepared, manifest=manifest, graphs={**prepared.graphs, "g": model}).save(folder)
    with open_pipeline(folder, "cpu") as pipeline:
        return pipeline.detect(pictures)


@pytest.mark.parametrize(("batch", "element"), [("batch", "float"), (1, "float16")])
def test_pictures_become_boxes_in_source_pixels(prepare, tmp_path, batch, element):
    model = end_to_end(batch, element)
    prepared = prepare(model)
    pictures = [
        np.full((64, 128, 3), (102, 204, 255), np.uint8),
        np.full((96, 192, 3), (255, 0, 0), np.uint8),
    ]
    first, second = detect(prepared, model, tmp_path, pictures)
    assert prepared.manifest.detector.labels == NAMES
    assert (first.class_ids.tolist(), second.class_ids.tolist()) == ([1, 0], [0])
    np.testing.assert_allclose(first.scores, [0.8, 0.4], atol=1e-3)
    np.testing.assert_allclose(first.boxes, BOXES[[1, 0]] * 2)
    np.testing.assert_allclose(second.boxes, BOXES[:1] * 3)


def test_recipe_flags_reach_the_front(prepare, tmp_path):
    prepared = prepare(end_to_end(), recipe={"channel_order": "bgr"})
    (found,) = detect(prepared, end_to_end(), tmp_path, [np.full((32, 64, 3), (0, 0, 255), np.uint8)])
    assert found.class_ids.tolist() == [0]


def test_rows_past_the_count_may_hold_anything(prepare):
    back = open_session(prepare(end_to_end()).graphs["back.onnx"].SerializeToString())
    feed = {
        "num_dets": np.zeros((1, 1), np.int32),
        "det_boxes": np.full((1, 3, 4), np.nan, np.float32),
        "det_scores": np.full((1, 3), np.inf, np.float32),
        "det_classes": np.full((1, 3), -1, np.int32),
    }
    assert not back.run(None, feed)[0].any()


def test_tensorrt_takes_both_graphs(prepare):
    graphs = prepare(end_to_end(element="float16")).graphs.values()
    assert [engines.unsupported(graph.SerializeToString()) for graph in graphs] == [[], []]


def test_the_batch_limit_is_the_engines(prepare):
    assert prepare(end_to_end(), batches=(1, 6)).manifest.serving.max_batch == 6


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (end_to_end(), {"family": None}, "give --tensors .* give --family"),
        (end_to_end(), {"size": (64, 64)}, "outside what the engine was built for, 32x64"),
        (end_to_end(), {"labels": "coco"}, "80 labels, but the model has 3"),
        (end_to_end(), {"batches": (2, 8)}, "needs a batch of 2 or more"),
        (end_to_end(batch=4), {}, "needs a batch of 4 or more"),
        (parse_graph("g (float[1,3,8,8] x) => (float[1,3,8,8] y) { y = Relu(x) }"), {}, "gives y float32"),
    ],
)
def test_an_engine_that_cannot_be_a_detector_is_refused_with_the_cause(prepare, model, options, cause):
    with pytest.raises(BoxwrightError, match=cause):
        prepare(model, **options)


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.65), ({"family": "yolov7"}, 0.45), ({"engine_iou": 0.8}, 0.8)]
)
def test_the_engines_own_nms_limits_iou_threshold(options, limit, prepare):
    assert prepare(end_to_end(), **options).manifest.detector.own_iou_threshold == limit


@pytest.mark.parametrize(
    ("options", "least"), [({}, 0.5), ({"family": "yolov7"}, 0.25), ({"engine_score": 0.01}, 0.01)]
)
def test_the_engines_own_score_threshold_is_recorded(options, least, prepare):
    assert prepare(end_to_end(), **options).manifest.detector.own_score_threshold == least


def saved_plugin(iou, score, classes, class_agnostic=b"\0\0\0\0"):
    """EfficientNMSParameters for three boxes, as TensorRT's source lays it out."""
    options = struct.pack("@2f2i?i2?i", iou, score, 3, -1, False, -1, False, False, 0)
    sizes = struct.pack("@2i?5i3?i", 4096, -1, False, -1, classes, 400, 100 * classes, 100, 1, 1, 0, 0)
    return b"EfficientNMS_TRT\0" + options + class_agnostic + sizes


@pytest.mark.parametrize("class_agnostic", [b"", bytes(4)], ids=["before 8.6", "since"])
def test_a_plugins_thresholds_are_read_from_the_engine(class_agnostic, prepare, engine_file, capsys):
    engine_file.write_bytes(engine_file.read_bytes() + saved_plugin(0.3, 0.4, 3, class_agnostic))

    detector = prepare(end_to_end()).manifest.detector

    assert (detector.own_iou_threshold, detector.own_score_threshold) == (0.3, 0.4)
    assert "--engine-iou" not in capsys.readouterr().err


def test_a_plugins_classes_are_counted(prepare, plan, engine_file):
    engine_file.write_bytes(plan + saved_plugin(0.3, 0.4, 3))

    with pytest.raises(BoxwrightError, match="80 labels, but the model has 3"):
        prepare(end_to_end(), labels="coco")


def test_thresholds_that_the_engine_does_not_show_are_named(prepare, capsys):
    prepare(end_to_end())

    assert "--engine-iou 0.65 and --engine-score 0.5" in capsys.readouterr().err
