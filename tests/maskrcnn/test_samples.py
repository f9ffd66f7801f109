"""OpenPPL's Triton sample client, as it calls the server, and our own sample that replaces it."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import tritonclient.grpc
from torchvision.ops import batched_nms

from benchmarks.train_shapes import as_tensor
from boxwright_client import Client, InvalidInputError
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.server.supervisor import running_server
from tests.maskrcnn import exports
from tests.maskrcnn.models import PICTURE
from tests.support.server import statistics

SAMPLE = Path(__file__).parents[2] / "clients" / "examples" / "sample_maskrcnn.py"


@pytest.fixture(scope="module")
def server(model, options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    export = exports.export_mmdeploy(model, as_tensor(PICTURE), folder / "end2end.onnx", full_size=True)
    as_tensors = BuildOptions(source=SourceOptions(tensors=True), device="cpu")
    build_model(str(export), "maskrcnn", folder / "repo", as_tensors)
    build_model(
        str(export), "own_nms", folder / "repo", BuildOptions(source=options, device="cpu", layout="fused")
    )
    torch.save(model.state_dict(), folder / "model.pth")
    as_segmenter = BuildOptions(source=options, device="cpu", layout="fused")
    build_model(str(folder / "model.pth"), "shapes", folder / "repo", as_segmenter)
    with running_server(folder / "repo", drain=False) as running:
        yield running


@pytest.mark.slow
def test_a_client_written_for_openppls_sample_is_served_unchanged(server, model):
    normalised = model.transform.normalize(as_tensor(cv2.resize(PICTURE, (1200, 800))))[None]
    tensor = tritonclient.grpc.InferInput("input", [1, 3, 800, 1200], "FP32")
    tensor.set_data_from_numpy(normalised.numpy())
    wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in ("labels", "dets", "masks")]
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        result = client.infer("maskrcnn", [tensor], outputs=wanted, headers={"test": "1"})
    counted = statistics(server, "maskrcnn", at_least=1)

    assert (counted.name, counted.inference_count) == ("maskrcnn", 1)
    assert {
        output.name: (output.datatype, list(output.shape)) for output in result.get_response().outputs
    } == {
        "dets": ("FP32", [1, 80, 5]),
        "labels": ("INT64", [1, 80]),
        "masks": ("BOOL", [1, 80, 800, 1200]),
    }
    with torch.no_grad():
        best = {name: values[:3] for name, values in exports.find(model, normalised).items()}
    dets, labels, masks = (result.as_numpy(name)[0, :3] for name in ("dets", "labels", "masks"))
    np.testing.assert_allclose(dets, torch.cat([best["boxes"], best["scores"][:, None]], dim=1), atol=0.02)
    np.testing.assert_array_equal(labels, best["labels"] - 1)
    pasted = exports.paste_as_mmdetection(best["masks"], best["boxes"], 800, 1200).numpy()
    assert (masks != pasted).sum() < 0.01 * pasted.sum()


@pytest.fixture
def run_sample(server, tmp_path):
    cv2.imwrite(str(tmp_path / "test.jpg"), PICTURE[..., ::-1])

    def run(*words):
        command = [sys.executable, SAMPLE, "-u", server.grpc_url, "-m", "shapes", "-i", "test.jpg", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_our_sample_draws_the_masks(run_sample, server, tmp_path):
    with Client(server.grpc_url) as client:
        found = client.detect("shapes", tmp_path / "test.jpg", score_threshold=0.7, iou_threshold=0.5)
    finished = run_sample("-o", "out.png")
    assert finished.returncode == 0, finished.stderr
    assert [line.split()[0] for line in finished.stdout.splitlines()] == list(found.labels) != []
    changed = (cv2.imread(str(tmp_path / "out.png")) != cv2.imread(str(tmp_path / "test.jpg"))).any(axis=2)
    assert changed[np.any(list(found.masks), axis=0)].mean() > 0.99


def test_our_sample_keeps_the_picture_as_it_is_when_nothing_is_found(run_sample, tmp_path):
    finished = run_sample("-o", "out.png", "--score", "1")
    assert (finished.returncode, finished.stdout) == (0, "")
    np.testing.assert_array_equal(
        cv2.imread(str(tmp_path / "out.png")), cv2.imread(str(tmp_path / "test.jpg"))
    )


@pytest.mark.parametrize(
    ("words", "cause"), [(("-i", "absent.jpg"), "absent.jpg"), (("-m", "maskrcnn"), "takes tensors")]
)
def test_our_sample_names_the_cause_of_a_failure(run_sample, words, cause, tmp_path):
    finished = run_sample(*words)
    (message,) = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert cause in message
    assert not (tmp_path / "test_out.jpg").exists()


def test_iou_threshold_tightens_an_exports_own_nms_and_is_refused_where_it_cannot(server):
    with Client(server.grpc_url) as client:
        usual, same, tight = (
            client.detect("own_nms", PICTURE, score_threshold=0.05, iou_threshold=iou)
            for iou in (None, 0.5, 0.1)
        )
        with pytest.raises(InvalidInputError, match=r"iou_threshold can be at most 0\.5 .* not 0\.7"):
            client.detect("own_nms", PICTURE, iou_threshold=0.7)

    kept = batched_nms(*map(torch.tensor, (usual.boxes, usual.scores, usual.class_ids)), 0.1).numpy()
    assert len(usual) == len(same) == exports.ROWS > len(tight)
    np.testing.assert_array_equal(tight.boxes, usual.boxes[kept])
    np.testing.assert_array_equal(tight.masks[-1], usual.masks[kept[-1]])
