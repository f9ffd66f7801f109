"""What `serve` does when processes die, hang or are told to stop."""

import os
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from tritonclient.grpc import InferenceServerClient, InferenceServerException, InferInput

from boxwright.manifest import Graph, Limits, Serving, Tensors, TensorSpec
from boxwright_client import Client
from boxwright_tools.repository import publish
from boxwright_tools.repository.prepared_model import Prepared
from tests.server.serve_process import serve
from tests.server.test_soak import model_for
from tests.server.traffic import Load, connection, judge, make_case
from tests.support.graphs import blob_detector, parse_graph
from tests.support.processes import is_gone
from tests.support.server import with_serving
from tests.support.waiting import wait_until
from tests.video.clips import write_clip

RECOVERY_LIMIT_S = 30


def publish_both(repo):
    publish(repo, "ensemble", blob_detector())
    publish(repo, "fused", with_serving(blob_detector(), layout="fused", instances={"fused": 2}))
    return repo


def shared_memory_files(triton):
    (option,) = (word for word in triton.cmdline() if "shm-region-prefix-name=" in word)
    return lambda: list(Path("/dev/shm").glob(option.rpartition("=")[2] + "*"))


def assert_recovers(server, model, harm):
    with Load(server.grpc_url, model) as load:
        load.wait_for_right_answers()
        start = time.monotonic()
        harm()
        wait_until(lambda: not server.is_ready(model), RECOVERY_LIMIT_S)
        wait_until(lambda: server.is_ready(model), RECOVERY_LIMIT_S)
        load.wait_for_right_answers()
        seconds = time.monotonic() - start
    print(f"\n{model} was back after {seconds:.1f} s: {dict(load.verdicts)}")
    assert seconds < RECOVERY_LIMIT_S
    assert not {"wrong", "DEADLINE_EXCEEDED"} & set(load.verdicts)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(publish_both(tmp_path_factory.mktemp("repo"))) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "stage", "number"),
    [
        ("fused", "fused", signal.SIGKILL),
        ("ensemble", "engine", signal.SIGKILL),
        pytest.param("ensemble", "preprocess", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("ensemble", "postprocess", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("fused", "fused", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_service_comes_back_after_a_worker_is_lost(server, model, stage, number):
    workers, files = server.triton().children(recursive=True), shared_memory_files(server.triton())
    assert_recovers(server, model, lambda: server.worker(f"{model}_v1_{stage}").send_signal(number))
    assert all(map(is_gone, workers))
    assert not files()


def test_a_stopped_triton_and_a_stopped_proxy_are_replaced(server):
    stopped = [server.triton(), *server.proxies()]
    server.lines.clear()
    for process in stopped:
        process.suspend()
    wait_until(lambda: server.said("ready: "), 2 * RECOVERY_LIMIT_S)
    wait_until(lambda: all(map(is_gone, stopped)) and server.is_ready("ensemble"), RECOVERY_LIMIT_S)
    assert server.said("Triton has been stopped") and server.said("the HTTP proxy has been stopped")


@pytest.mark.slow
def test_triton_is_started_again_when_it_dies(server):
    workers, files = server.triton().children(recursive=True), shared_memory_files(server.triton())
    assert_recovers(server, "ensemble", server.triton().kill)
    assert all(map(is_gone, workers))
    assert not files()


@pytest.mark.slow
def test_a_worker_stuck_in_a_batch_is_replaced(tmp_path):
    endless = parse_graph(
        """count (int64[1] turns) => (float[1] total) {
            total = Loop(turns, always, start) <
            body = step (int64 i, bool go, float[1] x) => (bool on, float[1] y) {
                on = Identity(go)
                y = Neg(x)
            }>
        }""",
        always=np.array(True),
        start=np.ones(1, np.float32),
    )
    ports = {
        "inputs": (TensorSpec("turns", "int64", (1,)),),
        "outputs": (TensorSpec("total", "float32", (1,)),),
    }
    manifest = replace(
        blob_detector().manifest,
        model=Tensors(network=Graph(file="model.onnx", batched=False), **ports),
        serving=Serving(limits=Limits(max_batch_seconds=1)),
    )
    publish(tmp_path, "loop", Prepared(manifest, {"model.onnx": endless}))

    def run(turns):
        tensor = InferInput("turns", [1], "INT64").set_data_from_numpy(np.array([turns]))
        with InferenceServerClient(server.grpc_url) as client:
            return client.infer("loop", [tensor], client_timeout=RECOVERY_LIMIT_S).as_numpy("total").item()

    with serve(tmp_path) as server:
        with pytest.raises(InferenceServerException, match=r"INTERNAL|UNAVAILABLE"):
            run(10**15)
        wait_until(lambda: server.said("starting Triton again"), RECOVERY_LIMIT_S)
        wait_until(lambda: sum(line.startswith("ready") for line in server.lines) == 2, RECOVERY_LIMIT_S)
        assert run(3) == -1


@pytest.mark.slow
def test_after_a_fault_a_model_that_no_longer_loads_keeps_no_other_down(tmp_path):
    for name in ("sound", "spoilt"):
        publish(tmp_path, name, with_serving(blob_detector(), layout="fused"))
    graph = tmp_path / "spoilt" / "1" / "model.onnx"
    with serve(tmp_path) as server:
        aside = graph.rename(tmp_path / "aside")
        assert_recovers(server, "sound", server.triton().kill)
        assert not server.is_ready("spoilt")
        aside.rename(graph)
        wait_until(lambda: server.is_ready("spoilt"))


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "stage"), [("fused", "fused"), ("ensemble", "engine")])
def test_a_gpu_model_recovers_from_a_killed_worker(tmp_path, layout, stage):
    publish(tmp_path, "blobs", model_for(layout, "gpu"))
    with serve(tmp_path) as server:
        assert_recovers(server, "blobs", server.worker(f"blobs_v1_{stage}").kill)


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_stopping_answers_every_accepted_request_and_leaves_nothing(tmp_path, number):
    # The delay keeps requests waiting at each step, so that some are sure to have steps left at the signal.
    publish(tmp_path, "ensemble", with_serving(blob_detector(), queue_delay_us=700_000))
    publish(tmp_path, "fused", with_serving(blob_detector(), layout="fused"))
    with serve(tmp_path) as server, connection(server.grpc_url) as send:
        triton = server.triton()
        family, files = [triton, *triton.children(recursive=True)], shared_memory_files(triton)
        assert files()
        with Load(server.grpc_url, "fused") as load:
            load.wait_for_right_answers()
            cases = [make_case("ensemble", index) for index in range(5)]
            calls = [send(case) for case in cases]
            with InferenceServerClient(server.grpc_url) as client:
                first_step = partial(client.get_inference_statistics, "ensemble_v1_preprocess")
                wait_until(lambda: first_step().model_stats[0].inference_count == len(cases))
            os.killpg(server.process.pid, number)  # as a terminal does
            assert not calls[-1].done()
            assert {judge(case, call) for case, call in zip(cases, calls, strict=True)} == {"right"}
        assert set(load.verdicts) <= {"right", "NOT_FOUND"}
        assert server.wait() == 0
    assert all(map(is_gone, family))
    assert not files()


@pytest.mark.slow
def test_videos_that_are_closed_early_do_not_hold_up_the_exit(tmp_path):
    publish(tmp_path / "repo", "fused", with_serving(blob_detector(), layout="fused"))
    clip = write_clip(tmp_path / "clip.mp4", 60)
    with serve(tmp_path / "repo") as server:
        family = server.triton().children(recursive=True)
        for _ in range(80):
            with Client(server.grpc_url) as client, client.detect_video("fused", clip) as frames:
                next(frames)
    assert server.process.returncode == 0 and not server.said("still busy")
    assert all(map(is_gone, family))


@pytest.mark.slow
def test_killing_serve_itself_ends_triton(tmp_path):
    publish(tmp_path, "fused", with_serving(blob_detector(), layout="fused"))
    with serve(tmp_path) as server:
        family = [server.triton(), *server.triton().children(recursive=True)]
        files = shared_memory_files(family[0])
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)))
    assert not files()


def test_a_model_that_cannot_load_is_named_with_its_cause(tmp_path):
    publish(tmp_path, "broken", with_serving(blob_detector(), layout="fused"))
    (tmp_path / "broken" / "1" / "model.onnx").write_bytes(b"not a graph")
    with serve(tmp_path, wait=False) as server:
        assert server.wait() == 1
    assert server.lines[-1].startswith("error: Triton did not start")
    assert "broken" in server.lines[-1]
    assert "model.onnx" in server.lines[-1]


def test_a_start_that_hangs_is_given_up(tmp_path):
    publish(tmp_path, "stuck", with_serving(blob_detector(), layout="fused"))
    graph = tmp_path / "stuck" / "1" / "model.onnx"
    graph.unlink()
    os.mkfifo(graph)  # reading it never ends, as on a dead network mount
    with serve(tmp_path, "--hang-timeout=2", wait=False) as server:
        assert server.wait() == 1
    assert server.said("trying once more")
    assert "did nothing for 2 s" in server.lines[-1]
