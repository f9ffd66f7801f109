"""A start after something has gone wrong: a version that cannot load, a killed `serve`, or a full log."""

import dataclasses
import subprocess
import tempfile

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import publish
from boxwright_tools.repository.changes import remove_version, use_version
from boxwright_tools.repository.contents import earlier_versions
from boxwright_tools.server.run_folder import SHARED_MEMORY, run_folder
from boxwright_tools.server.supervisor import free_ports, running_server
from tests.server.serve_process import BOXWRIGHT, INERT_GUARD_COMPILER, http_status, serve
from tests.server.traffic import Load
from tests.support.graphs import blob_detector, parse_graph
from tests.support.programs import in_background, port_flags
from tests.support.server import with_serving
from tests.support.waiting import wait_until

FUSED = with_serving(blob_detector(), layout="fused")
NONSENSE = parse_graph("g (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
BROKEN = dataclasses.replace(FUSED, graphs={"model.onnx": NONSENSE})


def contents(repo):
    return {path: path.stat().st_mtime_ns for path in repo.rglob("*")}


def assert_serves(server, model, version):
    with Load(server.grpc_url, model) as load:
        load.wait_for_right_answers(version=str(version))
    assert set(load.verdicts) == {"right"}


@pytest.mark.parametrize("compiler", ["cc", pytest.param(INERT_GUARD_COMPILER, marks=pytest.mark.slow)])
def test_the_last_good_version_and_the_other_models_serve(tmp_path, compiler):
    for model in (blob_detector(), BROKEN):
        publish(tmp_path, "blobs", model)
    use_version(tmp_path, "blobs", 1)
    publish(tmp_path, "blobs", BROKEN)  # so Triton reads a config that lists the versions to fall back on
    publish(tmp_path, "other", FUSED)
    before = contents(tmp_path)
    with serve(tmp_path, CC=compiler) as server:
        (complaint,) = (line for line in server.lines if line.startswith("ERROR"))
        assert all(words in complaint for words in ("blobs", "version 1 serves on", "NoSuchOperator"))
        assert_serves(server, "blobs", 1)
        assert server.is_ready("_blobs_v1_video") and server.is_ready("other")
        assert server.readiness() == (True, True)
        assert contents(tmp_path) == before
        use_version(tmp_path, "blobs", 1)
        wait_until(lambda: server.said("blobs: serving version 1"))
        assert_serves(server, "blobs", 1)


@pytest.mark.slow
def test_every_kind_of_bad_version_is_passed_over_at_each_start(tmp_path, no_gpu):
    for model in (FUSED, BROKEN, FUSED, with_serving(FUSED, device="gpu")):
        publish(tmp_path, "blobs", model)
    (tmp_path / "blobs" / "3" / "manifest.json").write_text("{")
    publish(tmp_path, "hopeless", BROKEN)
    with serve(tmp_path) as server:
        assert server.said("--device cpu") and server.readiness()[0] is False
        assert_serves(server, "blobs", 1)
        server.lines.clear()
        server.triton().kill()
        wait_until(lambda: server.said("ready: "))
        assert_serves(server, "blobs", 1)


def test_a_version_that_was_rolled_back_or_removed_is_not_fallen_back_on(tmp_path):
    for _ in range(4):
        publish(tmp_path, "blobs", FUSED)
    assert earlier_versions(tmp_path, "blobs") == [3, 2, 1]
    use_version(tmp_path, "blobs", 2)
    for _ in range(2):
        publish(tmp_path, "blobs", FUSED)
    assert earlier_versions(tmp_path, "blobs") == [5, 2, 1]
    remove_version(tmp_path, "blobs", 2)
    assert earlier_versions(tmp_path, "blobs") == [5, 1]


def test_a_gpu_that_triton_cannot_use_is_given_with_tritons_cause_and_the_remedy(tmp_path, no_gpu):
    (tmp_path / "theirs" / "1").mkdir(parents=True)
    (tmp_path / "theirs" / "config.pbtxt").write_text('backend: "python" instance_group { kind: KIND_GPU }')
    with pytest.raises(BoxwrightError, match=r"theirs: .*(insufficient|no CUDA-capable).*driver 580.*Turing"):
        running_server(tmp_path).__enter__()


def test_a_log_that_takes_no_line_ends_nothing(tmp_path):
    publish(tmp_path, "blobs", FUSED)
    ports = free_ports(3)
    command = [*BOXWRIGHT, "serve", f"--repo={tmp_path}", "--verbose", *port_flags(*ports)]

    def is_ready():
        return http_status(f"127.0.0.1:{ports[0]}", "/v2/health/ready") == 200

    with open("/dev/full", "wb") as full, in_background(command, is_ready, stderr=full) as server:  # noqa: PTH123
        pass
    assert server.returncode == 0


def test_a_start_removes_what_a_killed_one_left_and_nothing_of_a_living_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = (
        "import os; from boxwright_tools.server.run_folder import *\n"
        "with run_folder() as folder:\n"
        "    (SHARED_MEMORY / folder.shm_prefix).touch()\n"
        "    print(folder.shm_prefix, flush=True)\n"
        "    os.kill(os.getpid(), 9)"
    )
    (tmp_path / "boxwright-serve-notes").mkdir()
    with run_folder() as living:
        command = ["env", f"TMPDIR={tmp_path}", BOXWRIGHT[0], "-c", script]
        region = SHARED_MEMORY / subprocess.run(command, capture_output=True, text=True).stdout.strip()
        assert region.is_file() and len(list(tmp_path.iterdir())) == 3
        with run_folder() as new:
            assert set(tmp_path.iterdir()) == {living.path, new.path, tmp_path / "boxwright-serve-notes"}
    assert not region.exists()
