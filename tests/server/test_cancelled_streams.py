"""Triton keeps nothing of a cancelled stream, even if it had refused its requests."""

import queue
import time
from contextlib import contextmanager

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from boxwright_tools.repository import publish
from tests.server.serve_process import serve
from tests.support.graphs import blob_detector
from tests.support.server import with_serving
from tests.support.waiting import wait_until

FRAME = {"name": "frame", "datatype": "UINT8", "shape": [1, 8, 8, 3]}
IN_NO_REGION = {
    "shared_memory_region": {"string_param": "absent"},
    "shared_memory_byte_size": {"int64_param": 192},
}


def request(**changes):
    fields = {"model_name": "blobs", "inputs": [FRAME], "raw_input_contents": [bytes(192)]}
    return service_pb2.ModelInferRequest(**fields | changes)


# Each has words of its error. Between them, they fail at every stage from the first check to the core.
REFUSED = {
    "should be an integral value": request(model_version="newest"),
    "unknown model: 'absent'": request(model_name="absent"),
    "version 7 is not": request(model_version="7"),
    "'priority'": request(parameters={"priority": {"string_param": "high"}}),
    "already exists": request(inputs=[FRAME, FRAME]),
    "shared memory region": request(inputs=[FRAME | {"parameters": IN_NO_REGION}]),
    "'classification'": request(outputs=[{"name": "det_scores", "parameters": {"classification": {}}}]),
    "unexpected inference input": request(inputs=[FRAME | {"name": "absent"}]),
    "unexpected inference output": request(outputs=[{"name": "absent"}]),
    "data-type": request(inputs=[FRAME | {"datatype": "INT8"}]),
}
SLOW = request(
    inputs=[FRAME | {"shape": [1, 1000, 1000, 3]}],
    raw_input_contents=[bytes(3_000_000)],
    parameters={"tile_size": {"int64_param": 40}},
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its log has a line for each state that Triton makes or frees, which is more exact than its memory."""
    repo = tmp_path_factory.mktemp("repo")
    publish(repo, "blobs", with_serving(blob_detector(), layout="fused"))
    with serve(repo, "--verbose", "--triton-arg=--log-verbose=2") as server:
        yield server


@contextmanager
def cancelled_stream(server, *requests, headers=()):
    """Gives its answers, and a function that counts words in the log since it began."""
    start = len(server.lines)

    def count(words):
        return sum(words in line for line in server.lines[start:])

    unsent = queue.SimpleQueue()
    for each in requests:
        unsent.put(each)
    with grpc.insecure_channel(server.grpc_url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        answers = stub.ModelStreamInfer(iter(unsent.get, None), metadata=headers)
        try:
            yield answers, count
        finally:
            answers.cancel()
            unsent.put(None)
    states = len(requests) + 1  # the last waits for a further request
    wait_until(lambda: count("StateNew") == count("StateRelease") == states, 20)


@pytest.mark.parametrize("words", REFUSED)
def test_a_first_request_is_freed_after_its_error_was_read(server, words):
    with cancelled_stream(server, REFUSED[words]) as (answers, count):
        assert words in next(answers).error_message
        wait_until(lambda: count("step WRITTEN"))


@pytest.mark.parametrize("words", REFUSED)
def test_errors_that_wait_their_turn_are_freed(server, words):
    with cancelled_stream(server, SLOW, *[REFUSED[words]] * 3) as (_, count):
        wait_until(lambda: count("Infer failed") == 3)


def test_a_stream_outlasts_a_models_error_even_if_it_asks_to_end_there(server):
    bad = request(parameters={"score_threshold": {"double_param": 2}})
    with cancelled_stream(server, bad, request(), headers=[("triton_grpc_error", "true")]) as (answers, _):
        assert "score_threshold" in next(answers).error_message
        assert next(answers).infer_response.outputs


@pytest.mark.slow
def test_triton_survives_streams_that_are_cancelled_just_as_they_are_answered(server):
    """An unguarded Triton frees a state twice, once in about a thousand of these."""
    triton = server.triton()
    with grpc.insecure_channel(server.grpc_url) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        for turn in range(1000):
            streams = [stub.ModelStreamInfer(iter([request()])) for _ in range(8)]
            time.sleep(turn % 20 / 5000)
            for stream in streams:
                stream.cancel()
            assert stub.ModelInfer(request(), timeout=60).outputs
    assert server.triton() == triton
