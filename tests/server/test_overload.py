"""More work than a real server can do: what it holds, what it drops and what it turns away."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import numpy as np
import pytest
from onnx import helper, numpy_helper
from tritonclient.grpc import service_pb2

from boxwright.manifest import Limits, Serving
from boxwright_client.errors import OVERLOADED
from tests.server.traffic import Case, connection, judge, make_case, send_all
from tests.support.graphs import blob_detector, blob_picture
from tests.support.processes import runners_of
from tests.support.server import infer, serving, statistics
from tests.support.waiting import wait_until
from tests.video.watching import metric

LAYOUTS = ("ensemble", "fused")
ROOM_BYTES = 100_000
LARGE_BYTES, LARGE_AT_ONCE = 300_000, 3
LARGE, TILE_SIZE = blob_picture(1000, 1000), 40  # 1,400 tiles


def slow_detector(**settings):
    """The blob detector, after some 15 ms of sums that it cannot skip."""
    prepared = blob_detector(serving=Serving(max_batch=8, **settings))
    graph = prepared.graphs["model.onnx"].graph
    graph.node[-1].output[0] = "unhurried"
    ones = numpy_helper.from_array(np.ones((700, 700), np.float32), "ones")
    graph.initializer.append(ones)
    graph.node.extend(
        [
            helper.make_node("ReduceMax", ["score"], ["seed"], keepdims=0),
            helper.make_node("Mul", ["ones", "seed"], ["square"]),
            helper.make_node("MatMul", ["square", "square"], ["product"]),
            helper.make_node("ReduceMax", ["product"], ["total"], keepdims=0),
            helper.make_node("Min", ["total", "zero"], ["naught"]),
            helper.make_node("Add", ["unhurried", "naught"], ["candidates"]),
        ]
    )
    return prepared


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {}
    for layout in LAYOUTS:
        models[layout] = slow_detector(layout=layout)
        instances = {"fused": 2, "preprocess": 2}
        limits = Limits(max_queue_bytes=ROOM_BYTES)
        models[f"small_{layout}"] = slow_detector(layout=layout, instances=instances, limits=limits)
        limits = Limits(max_queue_bytes=LARGE_AT_ONCE * LARGE_BYTES)
        models[f"flooded_{layout}"] = slow_detector(layout=layout, limits=limits)
    with serving(tmp_path_factory.mktemp("overload"), models) as running:
        yield running


def counted(server, name, model):
    return metric(server, f"{name}_total", model)


@pytest.mark.parametrize("model", LAYOUTS)
def test_a_patient_client_with_many_requests_in_flight_gets_every_answer(server, model):
    cases = [make_case(model, number) for number in range(16)]
    assert send_all(server.grpc_url, cases, count=300, in_flight=300) == {"right": 300}
    wait_until(
        lambda: (
            counted(server, "queue_microseconds", model)
            > counted(server, "queued_work_microseconds", model)
            > 0
        ),
        10,
    )
    wait_until(lambda: counted(server, "images", model) >= 300, 10)


@pytest.mark.parametrize("model", LAYOUTS)
def test_requests_that_nobody_waits_for_are_not_run(server, model):
    images_before = counted(server, "images", model)
    case, before = make_case(model, 0), counted(server, "abandoned_requests", model)
    with connection(server.grpc_url) as send:
        assert judge(case, send(case)) == "right"
        *given_up, last = (send(case) for _ in range(401))
        given_up[20].result()
        for call in given_up:
            call.cancel()
        assert judge(case, last) == "right"
    wait_until(lambda: counted(server, "abandoned_requests", model) - before > 200, 10)
    assert counted(server, "images", model) - images_before < 200  # under half of these


def padded_case(model, nbytes):
    case = make_case(model, 0)
    padded = service_pb2.ModelInferRequest.FromString(case.request)
    file = padded.raw_input_contents[0][4:].ljust(nbytes, b"\0")
    padded.raw_input_contents[0] = len(file).to_bytes(4, "little") + file
    return Case(padded.SerializeToString(), *case[1:])


def turned_away(server, case, count):
    """Sends them all at once, and then one more. Over half must be refused, and the rest answered."""
    with connection(server.grpc_url) as send:
        calls = [send(case) for _ in range(count)]
        verdicts = Counter(judge(case, call) for call in calls)
        assert set(verdicts) == {"right", "UNAVAILABLE"} and verdicts["UNAVAILABLE"] > count / 2
        messages = {call.details() for call in calls if call.exception()}
        assert all(OVERLOADED in message and "--max-queue-bytes" in message for message in messages)
        assert judge(case, send(case)) == "right"
    return verdicts


@pytest.mark.parametrize("model", [f"small_{layout}" for layout in LAYOUTS])
def test_past_the_limit_that_its_fronts_share_requests_are_turned_away_and_the_rest_answered(server, model):
    verdicts = turned_away(server, padded_case(model, ROOM_BYTES // 10), 300)
    assert verdicts["right"] >= 10
    wait_until(lambda: counted(server, "refusals", model) == verdicts["UNAVAILABLE"], 10)


@pytest.mark.parametrize(("layout", "step"), [("ensemble", "_v1_preprocess"), ("fused", "")])
def test_a_flood_of_large_requests_is_turned_away_before_it_reaches_a_front(server, layout, step):
    model = f"flooded_{layout}"
    case = padded_case(model, LARGE_BYTES)
    verdicts = turned_away(server, case, 200)
    assert send_all(server.grpc_url, [case], count=30, in_flight=LARGE_AT_ONCE) == {"right": 30}
    wait_until(lambda: counted(server, "refusals", model) == verdicts["UNAVAILABLE"], 10)
    reached = statistics(server, model + step).inference_stats
    refused_by_fronts = reached.success.count + reached.fail.count - verdicts["right"] - 31
    assert refused_by_fronts <= 4 * LARGE_AT_ONCE


def give_up_over_grpc(server, model, is_under_way):
    request = service_pb2.ModelInferRequest(model_name=model)
    request.inputs.add(name="frame", datatype="UINT8", shape=[1, *LARGE.shape])
    request.raw_input_contents.append(LARGE.tobytes())
    request.parameters["tile_size"].int64_param = TILE_SIZE
    with connection(server.grpc_url) as send:
        calls = [send(Case(request.SerializeToString(), None)) for _ in range(3)]
        wait_until(is_under_way)
        assert all(call.cancel() for call in calls)


def give_up_over_http(server, model, is_under_way):
    frame = {
        "name": "frame",
        "datatype": "UINT8",
        "shape": [1, *LARGE.shape],
        "parameters": {"binary_data_size": LARGE.nbytes},
    }
    header = json.dumps({"inputs": [frame], "parameters": {"tile_size": TILE_SIZE}}).encode()
    with ExitStack() as stack:
        for _ in range(3):
            link = stack.enter_context(closing(HTTPConnection(server.http_url)))
            link.request(
                "POST",
                f"/v2/models/{model}/infer",
                header + LARGE.tobytes(),
                {"Inference-Header-Content-Length": len(header)},
            )
        wait_until(is_under_way)


@pytest.mark.parametrize("give_up", [give_up_over_grpc, give_up_over_http])
@pytest.mark.parametrize("model", LAYOUTS)
def test_tiled_requests_that_are_given_up_stop_and_hold_up_no_other(server, model, give_up):
    """One is at work, one waits in the runner and one in the front. Finishing them would take a minute."""
    (runner,) = runners_of(server.pid, model)
    cpu_s, before = runner.cpu_times().user, counted(server, "abandoned_requests", model)
    give_up(server, model, lambda: runner.cpu_times().user > cpu_s + 0.5)
    assert infer(server, model, [blob_picture(64, 64)], tile_size=64)["num_dets"].tolist() == [[0]]
    wait_until(lambda: counted(server, "abandoned_requests", model) == before + 3, 10)
    assert runner.cpu_times().user < cpu_s + 5
