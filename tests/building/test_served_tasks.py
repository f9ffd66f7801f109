"""Each task from its export to a client, through Triton."""

import numpy as np
import onnx
import pytest

from boxwright_client import Client
from boxwright_client.contract import DET_KEYPOINTS, DET_ORIENTED, NUM_DETS
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.chains import StageOptions
from boxwright_tools.server.supervisor import running_server
from tests.support.graphs import blob_picture
from tests.support.server import infer
from tests.support.task_exports import ANGLES, classifier_export, keypoints_of, oriented_export, pose_export

BOX = np.array([96, 32, 176, 96])
PICTURE, EMPTY = blob_picture(128, 256, (BOX, (0, 0, 230))), blob_picture(128, 256)
ON_GPU = [pytest.param((layout, "gpu"), marks=pytest.mark.gpu) for layout in ("fused", "ensemble")]


@pytest.fixture(scope="module", params=[("fused", "cpu"), ("ensemble", "cpu"), *ON_GPU], ids="-".join)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    layout, device = request.param
    exports = {"colours": classifier_export(), "pose": pose_export(5), "oriented": oriented_export(True)}
    for name, export in exports.items():
        onnx.save(export, folder / f"{name}.onnx")
        stages = (StageOptions(str(folder / "colours.onnx")),) if name == "oriented" else ()
        options = BuildOptions(layout=layout, device=device, stages=stages, instances={"": 1})
        build_model(str(folder / f"{name}.onnx"), name, folder / "repo", options)
    with running_server(folder / "repo", drain=False) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


def test_keypoints(client):
    found, nothing = client.detect_many("pose", [PICTURE, EMPTY])

    np.testing.assert_allclose(found.keypoints, [keypoints_of(BOX, 5)], atol=0.2)
    assert nothing.keypoints.shape == (0, 5, 3)


def test_oriented_boxes_with_a_second_stage(client):
    found, nothing = client.detect_many("oriented", [PICTURE, EMPTY])

    np.testing.assert_allclose(found.oriented_boxes, [[136, 64, 80, 64, ANGLES[2]]], atol=0.01)
    assert found.second_labels == ["blue"]
    assert (nothing.oriented_boxes.shape, nothing.second_class_ids.shape) == ((0, 5), (0,))


def test_a_classifiers_top_classes(client):
    found = client.detect("colours", PICTURE, score_threshold=0, max_detections=2)

    assert (found.labels[0], len(found), found.from_classifier) == ("blue", 2, True)
    assert found.boxes.tolist() == [[0, 0, 256, 128]] * 2


def test_a_stock_client_gets_empty_fields_of_the_right_rank(server):
    answers = infer(server, "pose", [EMPTY]) | infer(server, "oriented", [EMPTY])

    assert answers[NUM_DETS].tolist() == [[0]]
    assert [answers[name].shape for name in (DET_KEYPOINTS, DET_ORIENTED, "det_second_classes")] == [
        (1, 0, 5, 3),
        (1, 0, 5),
        (1, 0),
    ]
