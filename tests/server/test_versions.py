"""A running server follows the repository."""

import dataclasses
import os
import re
from contextlib import closing
from http.client import HTTPConnection

import pytest
from tritonclient.utils import InferenceServerException

from boxwright.manifest import Limits, Recipe
from boxwright_tools.repository import publish
from boxwright_tools.repository.writing import use_version
from boxwright_tools.server.installation import find_triton
from tests.server.serve_process import serve
from tests.server.traffic import Load
from tests.support.graphs import blob_detector, blob_picture, parse_graph
from tests.support.programs import require
from tests.support.server import infer, with_serving
from tests.support.waiting import wait_until

# The same tensor shapes, so Triton would let these two versions' steps mix; but a picture placed for one and
# mapped back by the other gets wrong boxes.
CENTRED = blob_detector(Recipe(height=128, width=128))
STRETCHED = blob_detector(Recipe(height=128, width=128, resize="stretch"))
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
    nonsense = parse_graph("g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
    with Load(server.grpc_url, "blobs") as load:
        publish(repo, "blobs", dataclasses.replace(CENTRED, graphs={"model.onnx": nonsense}))
        wait_until(lambda: server.said("did not load, and version 1 serves on"))
        load.wait_for_right_answers(version="1")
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


def test_a_model_built_after_the_start_is_served(repo, server):
    publish(repo, "late", FUSED_WITH_MASKS)
    wait_until(lambda: server.is_ready("late"))
    picture = blob_picture(128, 128, ((8, 16, 40, 64), (255, 0, 0)))
    assert infer(server, "late", [picture])["det_boxes"].tolist() == [[[8, 16, 40, 64]]]


def test_the_grpc_guard_learns_the_limits_of_a_model_built_after_the_start(repo, server):
    require("cc")
    if find_triton().is_mended:
        pytest.skip("only an old Triton gets the guard")
    publish(repo, "strict", with_serving(FUSED_WITH_MASKS, limits=Limits(max_image_bytes=1000)))
    wait_until(lambda: server.said("strict: serving"))
    with pytest.raises(InferenceServerException, match="--max-image-bytes allows"):
        infer(server, "strict", [bytes(40_000_000)])
