"""One damaged, stray or deleted folder keeps no other model down."""

import os
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tritonclient.grpc import InferenceServerClient, service_pb2

from boxwright_client import Client
from boxwright_tools.repository import list_models, publish
from boxwright_tools.repository.contents import list_servable, list_strays
from tests.clients.scenes import numbered_file
from tests.server.exposure import assert_command_line_opens_nothing
from tests.server.raw_http import picture_request, send
from tests.server.serve_process import INERT_GUARD_COMPILER, serve
from tests.server.traffic import Case, connection
from tests.support.graphs import blob_detector
from tests.support.processes import runners_of
from tests.support.server import picture_input, with_serving
from tests.support.stand_in import save_yolov8
from tests.support.waiting import wait_until

FUSED = with_serving(blob_detector(), layout="fused")
DAMAGED = {"cut_manifest": "1/manifest.json", "cut_config": "config.pbtxt"}


def add_strays(repo, original):
    (repo / "notes" / "2026").mkdir(parents=True)
    (repo / "notes" / "2026" / "plans.txt").touch()
    shutil.copytree(repo / original, repo / f"{original}.bak")


def answers(server, model):
    wait_until(lambda: server.is_ready(model))
    with Client(server.grpc_url) as client:
        return client.detect(model, numbered_file(1)).labels == ["red"]


def kill_triton(server):
    server.lines.clear()
    server.triton().kill()
    wait_until(lambda: server.said("ready: ") or server.process.poll() is not None, 200)
    assert server.process.poll() is None


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = tmp_path_factory.mktemp("repo")
    for name in ("sound", *DAMAGED):
        publish(repo, name, FUSED)
    add_strays(repo, "sound")
    return repo


@pytest.fixture(scope="module")
def server(repo):
    with serve(repo, CC=INERT_GUARD_COMPILER) as server:
        yield server


def test_a_stray_folder_gets_one_warning(tmp_path):
    publish(tmp_path, "sound", FUSED)
    add_strays(tmp_path, "sound")
    with serve(tmp_path) as server:  # its own, since `kill_triton` clears the shared one's lines
        assert answers(server, "sound")
    assert [line for line in server.lines if "left out" in line] == [
        "warning: notes is left out, since it has no config.pbtxt\n",
        "warning: sound.bak is left out, since its config.pbtxt is for a model named 'sound'\n",
    ]


def test_another_backends_model_and_a_damaged_one_are_no_strays(tmp_path):
    publish(tmp_path, "ours", FUSED)
    add_strays(tmp_path, "ours")
    (tmp_path / "ours" / "config.pbtxt").unlink()
    (tmp_path / "theirs" / "1").mkdir(parents=True)
    (tmp_path / "theirs" / "1" / "model.onnx").touch()
    assert (list_servable(tmp_path), list_models(tmp_path)) == (["ours", "theirs"], ["ours"])
    assert list(list_strays(tmp_path)) == ["notes", "ours.bak"]


def test_after_a_kill_the_log_names_the_signal_and_damaged_models_keep_no_other_down(repo, server):
    whole = {repo / name / file: (repo / name / file).read_bytes() for name, file in DAMAGED.items()}
    for path, content in whole.items():
        path.write_bytes(content[:10])
    kill_triton(server)
    assert server.said("Triton was killed by signal 9 (SIGKILL)")
    assert answers(server, "sound")
    for name, file in DAMAGED.items():
        assert not server.is_ready(name)
        wait_until(lambda file=file, name=name: server.said(f"{name}/{file}"))
    for path, content in whole.items():
        path.write_bytes(content)
    assert answers(server, "cut_config")


def test_without_the_guard_a_grpc_request_that_ends_an_old_tritons_worker_costs_only_a_restart(server):
    request = service_pb2.ModelInferRequest(model_name="sound", raw_input_contents=[b""])
    request.inputs.add(name="frame", datatype="UINT8", shape=[1, 2**32, 2**32, 3])
    with Client(server.grpc_url, timeout_s=200) as client, connection(server.grpc_url) as send_grpc:
        client.describe("sound")
        assert send_grpc(Case(request.SerializeToString(), None)).exception()
        assert client.detect("sound", numbered_file(1)).labels == ["red"]
    assert answers(server, "sound")


def test_without_the_guard_tritons_command_line_still_opens_nothing(server):
    assert answers(server, "sound")
    assert_command_line_opens_nothing(server.triton().pid, server.http_url, server.grpc_url)


def test_without_the_guard_a_long_load_holds_up_no_http_request(repo, server):
    request = picture_request(numbered_file(1))

    def all_are_answered():
        with ThreadPoolExecutor(32) as pool:  # so the proxy has connections on each of Triton's threads
            replies = pool.map(lambda _: send(server.http_url, "/v2/models/sound/infer", request), range(64))
            return {reply.status for reply in replies} == {200}

    assert answers(server, "sound") and all_are_answered()
    publish(repo.with_name("aside"), "slow", FUSED)
    graph = repo.with_name("aside") / "slow" / "1" / "model.onnx"
    graph.unlink()
    os.mkfifo(graph)  # reading it never ends
    for folder in sorted(graph.parents[2].glob("*slow*")):
        folder.rename(repo / folder.name)
    wait_until(lambda: runners_of(server.triton().pid, "slow"))
    assert all_are_answered() and not server.said("ERROR: slow")
    for folder in repo.glob("*slow*"):
        shutil.rmtree(folder)
    for runner in runners_of(server.triton().pid, "slow"):
        runner.kill()
    wait_until(lambda: server.said("ERROR: slow"))


def test_a_deleted_model_is_unloaded_and_may_be_built_again(repo, server):
    publish(repo, "brief", blob_detector())
    assert answers(server, "brief")
    shutil.rmtree(repo / "brief")
    wait_until(lambda: server.said("brief: unloaded"))
    assert not server.is_ready("brief")
    assert not [worker for worker in server.triton().children() if "brief" in " ".join(worker.cmdline())]
    publish(repo, "brief", FUSED)
    assert answers(server, "brief")
    assert answers(server, "sound")


def test_remove_returns_once_the_model_has_finished_its_requests_and_is_unloaded(repo, server, boxwright):
    patient = with_serving(blob_detector(), queue_delay_us=3_000_000)  # longer than `serve` takes to notice
    publish(repo, "patient", patient)
    wait_until(lambda: server.is_ready("patient"))
    with InferenceServerClient(server.grpc_url) as client:
        replies = queue.Queue()
        client.async_infer("patient", [picture_input([numbered_file(1)])], lambda **reply: replies.put(reply))
        assert boxwright("remove", "patient", "--repo", repo).status == 0
        assert not [child for child in server.triton().children() if "patient" in " ".join(child.cmdline())]
        assert replies.get(timeout=30)["result"].as_numpy("num_dets").tolist() == [[1]]
    assert not server.is_ready("patient") and answers(server, "sound")


def test_build_does_not_tell_of_serve_where_one_follows_the_repository(repo, server, boxwright, tmp_path):
    save_yolov8(tmp_path / "yolo.onnx")
    followed, idle = (
        boxwright("build", "yolo.onnx", "--layout=fused", "--device=cpu", "--repo", each)
        for each in (repo, "idle")
    )
    assert followed.out.endswith("The running server is loading it.\n") and "Next" not in followed.out
    assert idle.out.endswith("Next:\nboxwright serve --repo idle\n")
    wait_until(lambda: server.is_ready("yolo"))


@pytest.mark.slow
def test_a_model_that_hangs_a_later_start_keeps_no_other_down(tmp_path):
    for name in ("sound", "stuck"):
        publish(tmp_path, name, FUSED)
    with serve(tmp_path, "--hang-timeout=2") as server:
        graph = tmp_path / "stuck" / "1" / "model.onnx"
        graph.unlink()
        os.mkfifo(graph)
        kill_triton(server)
        assert answers(server, "sound")
