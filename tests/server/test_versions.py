"""A running server follows the repository."""

import dataclasses
import os
import re
import stat
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue

import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from boxwright.manifest import Limits, Recipe
from boxwright_client.grpc_transport import GrpcTransport
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.sequence import PacketSequence
from boxwright_tools.repository import publish
from boxwright_tools.repository.changes import remove_model, use_version
from boxwright_tools.server.installation import find_triton
from tests.server.serve_process import serve
from tests.server.traffic import Load
from tests.support.graphs import blob_detector, blob_picture, parse_graph
from tests.support.processes import is_gone, runners_of
from tests.support.programs import require
from tests.support.server import infer, with_serving
from tests.support.waiting import wait_until
from tests.video.clips import packets_of, write_clip

# The same tensor shapes, so Triton would let these two versions' steps mix; but a picture placed for one and
# mapped back by the other gets wrong boxes.
CENTRED = blob_detector(Recipe(height=128, width=128))
STRETCHED = blob_detector(Recipe(height=128, width=128, resize="stretch"))
NONSENSE = parse_graph("g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
FUSED_WITH_MASKS = with_serving(blob_detector(masks=True), layout="fused")


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return tmp_path_factory.mktemp("repo")


@pytest.fixture(scope="module")
def server(repo):
    publish(repo, "blobs", CENTRED)
    with serve(repo, "--hang-timeout=4") as server:
        yield server


def worker_count(server):
    """A version has one for each step, and one for video."""
    return len(server.triton().children())


def images_counted(server):
    with closing(HTTPConnection(server.metrics_url)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return sum(map(float, re.findall(r'^boxwright_images_total{model="blobs"} (\S+)', page, re.MULTILINE)))


def test_switches_under_load_lose_and_mix_nothing(repo, server):
    with Load(server.grpc_url, "blobs") as load:
        load.wait_for_right_answers(version="1")
        load.wait_for_right_answers(version=str(publish(repo, "blobs", STRETCHED)))
        load.wait_for_right_answers(version=str(publish(repo, "blobs", FUSED_WITH_MASKS)))
        assert "det_masks" in infer(server, "blobs", [blob_picture(32, 32)])
        wait_until(lambda: worker_count(server) == 2)
        use_version(repo, "blobs", 1)
        load.wait_for_right_answers(version="1")
    print(f"\n{dict(load.verdicts)}")
    assert set(load.verdicts) == {"right"}
    assert {answer.version for answer in load.answers} == {"1", "2", "3"}
    wait_until(lambda: worker_count(server) == 4)
    # The workers that left shared their metrics with those that stay.
    infer(server, "blobs", [blob_picture(32, 32)])
    wait_until(lambda: images_counted(server) == len(load.answers) + 2, timeout_s=10)


def test_a_version_that_cannot_load_leaves_the_old_one_serving(repo, server):
    with Load(server.grpc_url, "blobs") as load:
        publish(repo, "blobs", dataclasses.replace(CENTRED, graphs={"model.onnx": NONSENSE}))
        wait_until(lambda: server.said("did not load, and version 1 serves on"))
        load.wait_for_right_answers(version="1")
        assert server.readiness() == (True, True)
        wait_until(lambda: worker_count(server) == 4)
        server.lines.clear()
        use_version(repo, "blobs", 1)
        wait_until(lambda: server.said("serving version 1"))
        load.wait_for_right_answers(version="1")
        wait_until(lambda: worker_count(server) == 4)
    assert set(load.verdicts) == {"right"}


@pytest.mark.slow
def test_a_version_whose_load_hangs_leaves_the_old_one_serving(repo, server):
    version = publish(repo, "blobs", FUSED_WITH_MASKS)
    use_version(repo, "blobs", 1)
    graph = repo / "blobs" / str(version) / "model.onnx"
    graph.unlink()
    os.mkfifo(graph)
    with Load(server.grpc_url, "blobs") as load:
        use_version(repo, "blobs", version)
        wait_until(lambda: server.said("version 1 serves on: loading did nothing"))
        load.wait_for_right_answers(version="1")
    assert set(load.verdicts) == {"right"}


def test_a_model_built_after_the_start_is_served_and_its_shared_memory_is_never_open(repo, server):
    (option,) = (word for word in server.triton().cmdline() if "shm-region-prefix-name=" in word)
    first_modes = {}
    publish(repo, "late", FUSED_WITH_MASKS)
    while not server.said("late: serving") and not server.said("ERROR: late"):
        for path in Path("/dev/shm").glob(option.rpartition("=")[2] + "*"):
            with suppress(FileNotFoundError):
                first_modes.setdefault(path, stat.S_IMODE(path.stat().st_mode))
        time.sleep(0.005)
    assert len(first_modes) >= worker_count(server) and set(first_modes.values()) == {0o600}
    picture = blob_picture(128, 128, ((8, 16, 40, 64), (255, 0, 0)))
    assert infer(server, "late", [picture])["det_boxes"].tolist() == [[[8, 16, 40, 64]]]


def test_streams_that_clients_cancel_or_leave_open_keep_nothing_of_a_removed_model(repo, server, tmp_path):
    publish(repo, "filmed", FUSED_WITH_MASKS)
    wait_until(lambda: server.said("filmed: serving version 1"))
    (runner,) = runners_of(server.triton().pid, "filmed")
    worker = server.worker("filmed_v1_video")
    packets = [RawPacket(*packet) for packet in packets_of(write_clip(tmp_path / "clip.ts", 8))]
    with closing(GrpcTransport(server.grpc_url, None)) as transport:
        for _ in range(40):
            sequence = PacketSequence(transport, "_filmed_v1_video", (), 60)
            for packet in packets:
                sequence.send([packet], {"codec": "h264"})
            sequence.send([], {"codec": "h264"}, is_last=True)
            sequence.receive()
            sequence._responses.cancel()  # as when its process is killed
            sequence.close()
        with closing(PacketSequence(transport, "_filmed_v1_video", (), 60)) as left_open:
            left_open.send(packets, {"codec": "h264"}, is_last=True)
            left_open.receive()
            remove_model(repo, "filmed")
            # Triton collects a worker only when it has unloaded the model itself.
            wait_until(lambda: is_gone(runner) and not worker.is_running(), 20)
    assert not server.said("did not finish in time")


@pytest.mark.slow
def test_a_streams_malformed_request_keeps_no_old_runner_alive(repo, server):
    publish(repo, "pinned", FUSED_WITH_MASKS)
    wait_until(lambda: server.said("pinned: serving version 1"))
    (runner,) = runners_of(server.triton().pid, "pinned")
    malformed = service_pb2.ModelInferRequest(model_name="_pinned_v1_video")
    malformed.parameters["sequence_start"].string_param = "yes"
    requests = SimpleQueue()
    requests.put(malformed)
    with closing(GrpcTransport(server.grpc_url, None)) as transport:
        responses = transport.open_stream(iter(requests.get, None))
        assert "sequence_start" in next(responses).error_message
        remove_model(repo, "pinned")
        wait_until(lambda: is_gone(runner), 20)
        requests.put(None)


def test_a_new_model_that_cannot_load_makes_the_server_unready_until_it_is_removed(repo, server):
    require("cc")
    publish(repo, "broken", dataclasses.replace(FUSED_WITH_MASKS, graphs={"model.onnx": NONSENSE}))
    wait_until(lambda: server.readiness() == (False, False))
    assert server.is_ready("blobs")
    remove_model(repo, "broken")
    wait_until(lambda: server.readiness() == (True, True))


def test_the_grpc_guard_learns_the_limits_of_a_model_built_after_the_start(repo, server):
    require("cc")
    if find_triton().is_mended:
        pytest.skip("only an old Triton gets the guard")
    publish(repo, "strict", with_serving(FUSED_WITH_MASKS, limits=Limits(max_image_bytes=1000)))
    wait_until(lambda: server.said("strict: serving"))
    with pytest.raises(InferenceServerException, match="--max-image-bytes allows"):
        infer(server, "strict", [bytes(40_000_000)])
