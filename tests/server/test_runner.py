"""Runners behind the real server: one or two of them, lost and replaced, and their steps called directly."""

import signal
import time

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from boxwright.cpu.letterbox import letterbox
from boxwright.manifest import Limits, Serving
from boxwright.serving.instance import RUNNERS_VARIABLE
from boxwright.serving.runners import new_token, token_tensor
from boxwright_client import Client
from boxwright_tools.repository import publish
from boxwright_tools.server.installation import install_backend
from tests.server.serve_process import serve
from tests.server.traffic import Load, jpeg, make_case, send_all
from tests.support.graphs import blob_detector, blob_picture
from tests.support.processes import is_gone, runners_of
from tests.support.server import arrays, infer, picture_input
from tests.support.waiting import wait_until

LAYOUTS = ("ensemble", "fused")
BOX = (16, 8, 48, 40)
PICTURE = blob_picture(64, 128, (BOX, (255, 0, 0)))


def model(layout, device="cpu"):
    instances = {"fused": 2, "preprocess": 2, "postprocess": 2}
    serving = Serving(
        layout=layout, device=device, max_batch=4, instances=instances, limits=Limits(lease_seconds=3)
    )
    return blob_detector(masks=True, serving=serving)


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request, tmp_path_factory):
    repo = tmp_path_factory.mktemp("repo")
    for layout in LAYOUTS:
        publish(repo, layout, model(layout, request.param))
    with serve(repo) as server:
        yield server


def step(server, stage, **inputs):
    sent = [
        tritonclient.grpc.InferInput(
            name, list(values.shape), np_to_triton_dtype(values.dtype)
        ).set_data_from_numpy(values)
        for name, values in inputs.items()
    ]
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        return arrays(client.infer(f"ensemble_v1_{stage}", sent, client_timeout=60))


def preprocess(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as client:
        return arrays(client.infer("ensemble_v1_preprocess", [picture_input([PICTURE])]))


def finish(server, pixels, image_size):
    """The later steps, one by one."""
    outputs = step(server, "engine", pixels=pixels, image_size=image_size)
    boxes = step(server, "postprocess", candidates=outputs.pop("candidates"), image_size=image_size)
    return boxes | step(server, "masks", kept=boxes["kept"], image_size=image_size, **outputs)


def test_a_step_takes_a_token_or_a_real_tensor(server):
    whole, given = infer(server, "ensemble", [PICTURE]), preprocess(server)
    assert given["pixels"].shape == (1, 32)
    real = letterbox(PICTURE, blob_detector().manifest.detector.recipe).reshape(1, -1)
    for pixels in (given["pixels"], real):
        found = finish(server, pixels, given["image_size"])
        assert found["det_boxes"].tolist() == [[list(BOX)]]
        assert found["det_masks"].tolist() == whole["det_masks"].tolist()


def test_only_real_tensors_need_the_pictures_size(server):
    outputs = step(server, "engine", pixels=preprocess(server)["pixels"])
    boxes = step(server, "postprocess", candidates=outputs.pop("candidates"))
    assert boxes["det_boxes"].tolist() == [[list(BOX)]]
    assert step(server, "masks", kept=boxes["kept"], **outputs)["det_masks"].size == 1
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*needs image_size"):
        step(server, "engine", pixels=np.zeros((1, 128 * 128 * 3), np.uint8))


def test_a_token_works_once_and_not_after_its_lease(server):
    used, waiting = preprocess(server), preprocess(server)
    finish(server, **used)
    made_up = [token_tensor([new_token(device)]) for device in (0, 7)]
    time.sleep(4)
    for pixels in (used["pixels"], waiting["pixels"], *made_up):
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            finish(server, pixels, used["image_size"])


@pytest.mark.parametrize(
    ("stage", "changed", "message"),
    [
        ("engine", {"pixels": np.zeros((1, 5), np.uint8)}, "5 values"),
        ("engine", {"image_size": np.array([[0, 9]], np.int32)}, "out of range"),
        ("masks", {"kept": np.array([[[0, 0, 9, 9, 1, 0, 3]]], np.float32)}, "does not exist"),
        ("masks", {"kept": np.array([[[0, 0, np.inf, 9, 1, 0, 0]]], np.float32)}, "finite"),
    ],
)
def test_a_step_refuses_tensors_that_the_kernels_could_not_trust(server, stage, changed, message):
    sound = {
        "engine": {"pixels": np.zeros((1, 128 * 128 * 3), np.uint8)},
        "masks": {
            "kept": np.zeros((1, 0, 7), np.float32),
            "coefficients": np.zeros((1, 9), np.float32),
            "prototypes": np.zeros((1, 3 * 128 * 128), np.float32),
        },
    }[stage] | {"image_size": np.array([[64, 128]], np.int32)}
    assert step(server, stage, **sound)
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        step(server, stage, **sound | changed)


def test_fronts_load_no_network_and_no_cuda(server):
    for front in server.triton().children():
        libraries = " ".join(region.path for region in front.memory_maps())
        assert [name for name in ("onnxruntime", "cv2", "tensorrt", "nvjpeg") if name in libraries] == []


@pytest.mark.parametrize(
    ("harmed", "number"), [("ensemble", signal.SIGKILL), ("fused", signal.SIGSTOP)], ids=["killed", "stopped"]
)
def test_a_lost_runner_fails_only_its_own_model_and_only_for_a_while(server, harmed, number):
    (other,) = set(LAYOUTS) - {harmed}
    triton = server.triton()
    (runner,) = runners_of(triton.pid, harmed)
    with (
        Client(server.grpc_url) as client,
        Load(server.grpc_url, harmed) as load,
        Load(server.grpc_url, other, clients=1) as bystander,
    ):
        client.detect(harmed, jpeg(PICTURE))
        load.wait_for_right_answers()
        start = time.monotonic()
        runner.send_signal(number)
        assert client.detect(harmed, PICTURE).boxes.tolist() == [list(BOX)]
        load.wait_for_right_answers()
        print(f"\n{harmed} was back after {time.monotonic() - start:.1f} s: {dict(load.verdicts)}")
    assert set(load.verdicts) == {"right", "UNAVAILABLE"}
    assert set(bystander.verdicts) == {"right"}
    assert is_gone(runner)
    assert server.triton() == triton


@pytest.mark.slow
def test_two_runners_stand_in_for_two_gpus_and_leave_with_their_version(tmp_path, monkeypatch):
    monkeypatch.setenv(RUNNERS_VARIABLE, "2")
    publish(tmp_path, "blobs", model("ensemble"))
    cases = [make_case("blobs", number, bad_share=0.1, mask_share=0.3) for number in range(128)]
    with serve(tmp_path) as server:
        for version, layout in enumerate(("fused", None), 2):
            runners = runners_of(server.triton().pid, "blobs")
            idle_seconds = [sum(runner.cpu_times()[:2]) for runner in runners]
            for in_flight in (1, 64):
                assert send_all(server.grpc_url, cases, 384, in_flight) == {"right": 384}
            # The ensemble has one `masks` instance, so that collected from both.
            worked = [
                sum(runner.cpu_times()[:2]) - idle for runner, idle in zip(runners, idle_seconds, strict=True)
            ]
            assert len(worked) == 2
            assert min(worked) > max(worked) / 10
            if layout:
                with Load(server.grpc_url, "blobs") as load:
                    assert publish(tmp_path, "blobs", model(layout)) == version
                    load.wait_for_right_answers(version=str(version))
                    wait_until(lambda runners=runners: all(map(is_gone, runners)))
                assert set(load.verdicts) == {"right"}
    assert all(map(is_gone, runners))


def test_a_front_goes_on_watching_its_runner_after_an_error_in_publishing(tmp_path):
    """The backend's model.py is this test's own, and makes every publication fail."""
    publish(tmp_path / "repo", "blobs", blob_detector(serving=Serving(layout="fused")))
    backend = install_backend(tmp_path / "backends") / "model.py"
    fault = "import boxwright.serving.metrics as metrics\nmetrics.Metrics.publish = lambda *_: 1 / 0\n"
    backend.write_text(backend.read_text() + fault)
    with (
        serve(tmp_path / "repo", f"--triton-arg=--backend-directory={tmp_path / 'backends'}") as server,
        Client(server.grpc_url) as client,
    ):
        wait_until(lambda: server.said("ZeroDivisionError"))
        client.detect("blobs", PICTURE)
        runners_of(server.triton().pid, "blobs")[0].kill()
        assert client.detect("blobs", PICTURE).boxes.tolist() == [list(BOX)]
        assert sum("housekeeping failed" in line for line in server.lines) == 2  # once by each front
