import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from benchmarks.train_shapes import as_tensor
from boxwright.manifest import MANIFEST_FILE, read_manifest
from boxwright.serving.requests import parameters_reader
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import all_nodes
from boxwright_tools.building.maskrcnn import prepare_onnx, recognises
from boxwright_tools.building.source_options import provenance_of
from boxwright_tools.repository import open_model
from tests.maskrcnn import exports
from tests.maskrcnn.models import PICTURE, assert_same, detect, small_v1, torchvision_answer


@pytest.fixture(scope="module")
def prepare(options):
    def prepared(path, edit=lambda graph: None, **changes):
        graph = onnx.load(path)
        edit(graph)
        assert recognises(graph)
        return prepare_onnx(graph, replace(options, **changes), provenance_of(path, "maskrcnn"))

    return prepared


@pytest.fixture(scope="module")
def mmdeploy_file(model, tmp_path_factory):
    return exports.export_mmdeploy(
        model, as_tensor(PICTURE), tmp_path_factory.mktemp("mmdeploy") / "end2end.onnx"
    )


@pytest.fixture(scope="module")
def small_masks(model):
    with torch.no_grad():
        return exports.find(model, model.transform.normalize(as_tensor(PICTURE))[None])


@pytest.fixture(scope="module")
def mmdeploy_answer(small_masks):
    found = {name: values[: exports.ROWS] for name, values in small_masks.items()}
    masks = exports.paste_as_mmdetection(found["masks"], found["boxes"], *PICTURE.shape[:2])
    return {**found, "labels": found["labels"] - 1, "masks": masks}


def nodes_of(graph, op_type):
    return [node for node in all_nodes(graph.graph) if node.op_type == op_type]


def in_mmdeploys_domain(graph, op_type, new_type):
    graph.opset_import.append(onnx.helper.make_opsetid("mmdeploy", 1))
    for node in nodes_of(graph, op_type):
        node.domain, node.op_type = "mmdeploy", new_type


def test_torchvisions_export_loses_its_pasting_and_keeps_its_answers(model, prepare, tmp_path):
    prepared = prepare(exports.export_torchvision(model, as_tensor(PICTURE), tmp_path / "export.onnx"))
    assert prepared.manifest.detector.outputs[1].shape == (100, 28, 28)
    assert_same(*detect(prepared, tmp_path), torchvision_answer(model))


def test_mmdeploys_small_masks_are_pasted_as_mmdetection_does(
    mmdeploy_file, mmdeploy_answer, prepare, tmp_path
):
    prepared = prepare(mmdeploy_file)
    assert prepared.manifest.detector.labels == ("ellipse", "rectangle", "triangle")
    assert_same(*detect(prepared, tmp_path), mmdeploy_answer)


def test_a_flag_has_mmdeploys_masks_pasted_as_torchvision_does(
    boxwright, mmdeploy_file, model, labels_file, tmp_path
):
    flags = ["--size", "160x224", "--labels", labels_file, "--device", "cpu", "--mask-rule", "torchvision"]
    assert boxwright("build", mmdeploy_file, "--name", "shapes", *flags).status == 0
    (found,) = detect(open_model(tmp_path / "model_repository", "shapes"), tmp_path / "built")
    expected = {name: values[: exports.ROWS] for name, values in torchvision_answer(model).items()}
    assert_same(found, {**expected, "labels": expected["labels"] - 1})


def test_mmdeploys_full_size_masks_need_no_plugin(model, mmdeploy_answer, prepare, tmp_path):
    path = exports.export_mmdeploy(
        model, as_tensor(PICTURE), tmp_path / "full.onnx", full_size=True, dynamic=False
    )
    prepared = prepare(
        path, lambda graph: in_mmdeploys_domain(graph, "GridSample", "grid_sampler"), size=None
    )
    detector = prepared.manifest.detector
    assert (detector.recipe.resize, detector.outputs[1].shape) == ("stretch", (100, 28, 28))
    assert_same(*detect(prepared, tmp_path), mmdeploy_answer)
    with pytest.raises(BoxwrightError, match="only takes 160x224"):
        prepare(path, size=(320, 448))

    def hide_the_pasting(graph):
        """A second sampler, which nothing reads, leaves it unclear which one pastes."""
        graph.graph.node.append(nodes_of(graph, "GridSample")[0])
        graph.graph.node[-1].name = graph.graph.node[-1].output[0] = "second"

    prepared = prepare(path, hide_the_pasting)
    assert prepared.manifest.detector.masks == "canvas"
    assert_same(*detect(prepared, tmp_path), mmdeploy_answer)


def test_the_model_zoos_layout_gets_bgr_and_is_sorted(model, small_masks, prepare, tmp_path):
    prepared = prepare(exports.export_zoo(model, as_tensor(PICTURE), tmp_path / "zoo.onnx"))
    masks = torch.zeros(len(small_masks["boxes"]), *np.add(PICTURE.shape[:2], 1), dtype=torch.bool)
    for mask, plane, (x1, y1, x2, y2) in zip(
        masks, small_masks["masks"], small_masks["boxes"].int(), strict=True
    ):
        resized = torch.nn.functional.interpolate(plane[None], (y2 - y1 + 1, x2 - x1 + 1), mode="bilinear")
        mask[y1 : y2 + 1, x1 : x2 + 1] = resized[0, 0] > 0.5
    assert_same(*detect(prepared, tmp_path), {**small_masks, "masks": masks[:, :-1, :-1]})


def test_an_export_that_gives_no_rows_finds_nothing(prepare, tmp_path):
    model, grey = small_v1(), np.full_like(PICTURE, 60)
    model.roi_heads.score_thresh = torchvision_answer(model, grey)["scores"][0].item() + 0.01
    path = exports.export_torchvision(model, as_tensor(PICTURE), tmp_path / "export.onnx")
    pictures = [PICTURE, grey, PICTURE]
    counts = [len(found.masks) for found in detect(prepare(path), tmp_path, pictures)]
    assert counts == [len(torchvision_answer(model, picture)["scores"]) for picture in pictures]
    assert counts[0] > counts[1] == 0


def iou_for(detector, **parameters):
    return parameters_reader(detector)(json.dumps(parameters)).iou_threshold


def test_the_limits_of_the_thresholds_are_the_graphs_own(prepare, tmp_path):
    model = small_v1()
    model.roi_heads.nms_thresh, model.roi_heads.score_thresh = 0.85, 0.3
    path = exports.export_torchvision(model, as_tensor(PICTURE), tmp_path / "export.onnx")
    detector = prepare(path).manifest.detector

    assert [iou_for(detector, **each) for each in ({}, {"iou_threshold": 0.85}, {"iou_threshold": 0.7})] == [
        0.85,
        0.85,
        0.7,
    ]
    assert detector.own_score_threshold == 0.3
    with pytest.raises(BoxwrightError, match=r"at most 0\.85"):
        iou_for(detector, iou_threshold=0.86)


def test_a_stored_model_that_does_not_state_its_nms_takes_its_exporters(mmdeploy_file, prepare, tmp_path):
    prepare(mmdeploy_file).save(tmp_path)
    stored = json.loads((tmp_path / MANIFEST_FILE).read_text())
    del stored["model"]["own_iou_threshold"]
    stored["model"]["nms"] = False
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(stored))
    detector = read_manifest(tmp_path).detector

    assert detector.nms
    assert iou_for(detector, iou_threshold=0.3) == 0.3
    assert iou_for(detector, score_threshold=0.25, iou_threshold=0.7, max_detections=100) == 0.7
    with pytest.raises(BoxwrightError, match=r"at most 0\.5"):
        iou_for(detector, score_threshold=0.25, iou_threshold=0.6, max_detections=100)


def test_mmdeploys_plugins_are_refused_with_the_export_setting(mmdeploy_file, prepare):
    with pytest.raises(BoxwrightError, match=r"TRTBatchedNMS.*instance-seg_onnxruntime_dynamic\.py"):
        prepare(mmdeploy_file, lambda graph: in_mmdeploys_domain(graph, "NonMaxSuppression", "TRTBatchedNMS"))


def test_a_one_stage_model_with_mmdeploys_outputs_is_refused(mmdeploy_file, prepare):
    def score_by_sigmoid(graph):
        (softmax,) = nodes_of(graph, "Softmax")
        softmax.op_type = "Sigmoid"
        del softmax.attribute[:]

    with pytest.raises(BoxwrightError, match="--tensors"):
        prepare(mmdeploy_file, score_by_sigmoid)


def test_a_graph_without_masks_is_not_taken_for_mask_rcnn(mmdeploy_file, options):
    graph = onnx.load(mmdeploy_file)
    del graph.graph.output[2]
    assert not recognises(graph)
    with pytest.raises(BoxwrightError, match=r"this graph gives dets, labels$"):
        prepare_onnx(graph, options, provenance_of(mmdeploy_file, "maskrcnn"))
