import io
import itertools
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
from PIL import Image

from boxwright.manifest import Serving
from boxwright_client import (
    Client,
    InvalidInputError,
    ModelNotFoundError,
    RequestTimeoutError,
    ServerUnavailableError,
)
from boxwright_tools.repository import publish
from tests.clients.scenes import (
    BLUE,
    GREEN,
    RED,
    encoded,
    free_port,
    numbered_box,
    numbered_file,
    numbered_frame,
)
from tests.support.graphs import blob_picture, known_detector
from tests.support.waiting import wait_until

SCENE = blob_picture(96, 128, ((10, 20, 50, 60), RED), ((70, 8, 100, 40), BLUE), ((60, 70, 128, 96), GREEN))


@pytest.mark.parametrize("model", ["blobs", "seg"])
def test_a_path_bytes_and_arrays_give_the_same_objects(client, model, tmp_path):
    path = tmp_path / "街 1.PNG"
    path.write_bytes(encoded(SCENE))
    results = [client.detect(model, picture) for picture in (path, str(path), path.read_bytes(), SCENE)]
    results.append(client.detect(model, SCENE[..., ::-1], channel_order="bgr"))
    for found in results:
        assert found.boxes.tolist() == [[70, 8, 100, 40], [10, 20, 50, 60], [60, 70, 128, 96]]
        assert found.scores.tolist() == pytest.approx([1.0, 0.8, 0.6])
        assert (found.class_ids.tolist(), found.labels) == ([2, 0, 1], ["blue", "red", "green"])
        assert found.image_size == (96, 128)


def test_thresholds_reach_the_server(client):
    assert client.detect("blobs", SCENE, score_threshold=np.float32(0.7)).labels == ["blue", "red"]
    assert client.detect("blobs", SCENE, max_detections=1).labels == ["blue"]


def test_masks_come_back_only_when_wanted(client):
    model = client.describe("seg")
    assert (model.labels, model.max_batch, "det_masks" in model.outputs) == (
        ("red", "green", "blue"),
        8,
        True,
    )
    assert client.detect("seg", SCENE, masks=False).masks is None
    np.testing.assert_array_equal(client.detect("seg", SCENE).masks[1], (SCENE == RED).all(axis=2))
    assert client.detect("blobs", SCENE).masks is None


def test_nothing_found_keeps_types_and_ranks(client):
    found = client.detect("seg", blob_picture(30, 40))
    assert (found.boxes.shape, found.boxes.dtype, found.labels) == ((0, 4), np.float32, [])
    assert np.asarray(found.masks).shape == (0, 30, 40)


@pytest.mark.parametrize(
    ("picture", "options", "cause"),
    [
        (b"", {}, "empty"),
        (b"some text", {}, "not a JPEG"),
        ("missing.jpg", {}, "cannot read missing.jpg"),
        (SCENE.astype(np.float32), {}, "not float32"),
        (SCENE[..., :2], {}, r"\[96, 128, 2\]"),
        (None, {}, "not NoneType"),
        (SCENE, {"score_threshold": float("nan")}, "score_threshold"),
        (SCENE, {"channel_order": "rbg"}, "channel_order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(client, picture, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        client.detect("blobs", picture, **options)


def test_a_file_too_large_for_a_request_is_refused_unread(client, tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(3_000_000_000)
    with pytest.raises(InvalidInputError, match="3,000,000,000 bytes"):
        client.detect("blobs", tmp_path / "huge.jpg")


def test_an_unknown_model_lists_the_served_ones(url):
    with (
        Client(url, retries=1) as client,
        pytest.raises(ModelNotFoundError, match=r"serves blobs, known, seg\)"),
    ):
        client.detect("blob", SCENE)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_an_unreachable_server_is_not_called_a_timeout(scheme):
    client = Client(f"{scheme}127.0.0.1:{free_port()}", timeout_s=1, retries=1000)
    with client, pytest.raises(ServerUnavailableError, match="boxwright serve"):
        client.detect("blobs", SCENE)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_silent_server_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"{scheme}127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.3)
        with client, pytest.raises(RequestTimeoutError, match=r"0\.3 s"):
            client.detect("blobs", SCENE)


@pytest.mark.parametrize("address", ["", "localhost:port", "ftp://localhost:1", "localhost:99999", "[::1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InvalidInputError, match="HOST:PORT"):
        Client(address)


def test_the_address_comes_from_the_environment_unless_it_is_given(server, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_URL", server.grpc_url)
    with Client() as client:
        assert len(client.detect("blobs", SCENE)) == 3
    monkeypatch.setenv("BOXWRIGHT_URL", "ftp://localhost:1")
    with Client(server.grpc_url) as client:
        assert len(client.detect("blobs", SCENE)) == 3


def test_labels_follow_the_version(server, clients_repo):
    def model(label):
        return known_detector([[8, 24, 56, 56, 0.9, 0]], labels=(label,), serving=Serving(layout="fused"))

    with Client(server.grpc_url) as by_grpc, Client(f"http://{server.http_url}") as by_http:
        seen = set()

        def both_serve(version):
            answers = [client.detect("known", SCENE) for client in (by_grpc, by_http)]
            seen.update((found.model_version, *found.labels) for found in answers)
            return all(found.model_version == str(version) for found in answers)

        assert both_serve(1)
        version = publish(clients_repo, "known", model("汽车"))
        wait_until(lambda: both_serve(version))
    assert seen == {("1", "行人"), ("2", "汽车")}


def test_threads_may_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda number: client.detect("blobs", numbered_frame(number)), range(40))
        assert [found.boxes[0].tolist() for found in results] == [numbered_box(n) for n in range(40)]


@pytest.mark.parametrize("model", ["blobs", "seg"])
def test_many_keep_their_order_and_bad_ones_fail_alone(client, model):
    bad = {5: b"", 130: b"text", 131: "missing.jpg", 170: numbered_file(0)[:90], 199: b""}
    pictures = [numbered_frame(n) if n // 20 % 3 == 1 else numbered_file(n) for n in range(200)]
    pictures = [bad.get(number, picture) for number, picture in enumerate(pictures)]
    outcomes = list(client.detect_many(model, pictures, return_errors=True))
    assert len(outcomes) == 200
    for number, outcome in enumerate(outcomes):
        if number in bad:
            assert isinstance(outcome, InvalidInputError)
            continue
        assert outcome.boxes.tolist() == [numbered_box(number)]
        if model == "seg":
            assert outcome.masks.crop(0)[1:] == tuple(numbered_box(number)[:2])


def test_a_bad_picture_raises_in_its_turn(client):
    results = client.detect_many("blobs", [numbered_file(1), b"", numbered_file(2)])
    assert next(results).boxes.tolist() == [numbered_box(1)]
    with pytest.raises(InvalidInputError, match="empty"):
        next(results)


def test_a_source_that_fails_loses_no_earlier_answer_and_may_reuse_its_buffer(client):
    def frames():
        buffer = numbered_frame(0)
        for number in range(60):
            buffer[:] = numbered_frame(number)
            yield buffer
        raise OSError("unplugged")

    boxes = []
    with pytest.raises(OSError, match="unplugged"):
        for found in client.detect_many("blobs", frames()):
            boxes.append(found.boxes[0].tolist())
    assert boxes == [numbered_box(number) for number in range(60)]


def test_an_endless_source_is_read_only_a_little_ahead_and_leaves_no_thread(client):
    before, counter, file = set(threading.enumerate()), itertools.count(), numbered_file(0)
    results = client.detect_many("blobs", (file for _ in counter), max_in_flight=8)
    assert len(list(itertools.islice(results, 50))) == 50
    results.close()
    assert next(counter) <= 50 + 8
    wait_until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize(
    "picture",
    ["street.jpg", SCENE, Image.fromarray(SCENE), io.BytesIO(b"a\nb")],
    ids=["path", "array", "image", "file"],
)
def test_one_picture_is_not_taken_for_its_letters_or_rows(client, picture):
    with pytest.raises(InvalidInputError, match="use detect for one"):
        list(client.detect_many("blobs", picture))


def test_shared_memory_carries_frames_survives_a_forgetful_server_and_leaves_nothing(url, server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as triton:
        with Client(url, shared_memory=True) as client:
            assert client.detect("seg", SCENE).labels == ["blue", "red", "green"]
            assert len(triton.get_system_shared_memory_status().regions) == 1
            triton.unregister_system_shared_memory()
            assert client.detect("seg", SCENE).labels == ["blue", "red", "green"]
            results = client.detect_many("blobs", map(numbered_frame, range(100)))
            assert [found.boxes[0].tolist() for found in results] == [numbered_box(n) for n in range(100)]
            names = list(triton.get_system_shared_memory_status().regions)
            assert names and not any(Path("/dev/shm", name).exists() for name in names)
        assert not triton.get_system_shared_memory_status().regions


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("import boxwright_client.contract", "numpy grpc cv2 PIL urllib3"),
        (
            "import boxwright_tools.cli.commands.detect, boxwright_tools.cli.commands.eval",
            "numpy grpc cv2 PIL",
        ),
        ("import boxwright_tools.detecting.run", "torch onnx onnxruntime tensorrt msgspec pycocotools"),
    ],
)
def test_imports_are_light(program, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{program}; import sys; print(*sys.modules)"], text=True
    )
    assert not set(loaded.split()) & set(unwanted.split())
