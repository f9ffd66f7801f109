"""No gRPC request that we know of ends our own Triton behind `serve`, or leaves it much larger."""

import math
import re
import struct
import threading
from itertools import chain
from pathlib import Path

import grpc
import psutil
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2, service_pb2_grpc

from boxwright_client.video.protocol import KEY_FRAMES, PACKET_TIMES, PACKETS
from boxwright_tools.repository import publish
from boxwright_tools.repository.names import video_name
from boxwright_tools.server.guard import library
from boxwright_tools.server.installation import find_triton
from boxwright_tools.server.supervisor import free_ports
from tests.clients.scenes import numbered_box, numbered_file
from tests.server.serve_process import serve
from tests.support.graphs import blob_detector
from tests.support.programs import port_flags, require
from tests.support.server import infer
from tests.support.waiting import wait_until

MIB = 1 << 20
MODELS = ["blobs_fused", "blobs_ensemble"]
FRAME = ("frame", "UINT8", [1, 8, 8, 3], bytes(192))


@pytest.fixture
def stub(shared_server):
    """After each test, the same Triton must answer rightly."""
    require("cc")
    triton = shared_server.pid
    with grpc.insecure_channel(shared_server.grpc_url) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)
    for model in MODELS:
        assert infer(shared_server, model, [numbered_file(1)])["det_boxes"].tolist() == [[numbered_box(1)]]
    assert shared_server.pid == triton


def request(model, *inputs, classified=()):
    message = service_pb2.ModelInferRequest(model_name=model)
    for name, datatype, shape, content in inputs:
        message.inputs.add(name=name, datatype=datatype, shape=shape)
        message.raw_input_contents.append(content)
    for name in classified:
        message.outputs.add(name=name).parameters["classification"].int64_param = 1
    return message


def file_input(*files):
    return "image", "BYTES", [len(files), 1], b"".join(struct.pack("<I", len(file)) + file for file in files)


def refusal(stub, message):
    error = stub.ModelInfer.future(message, timeout=120).exception()
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
    return error.details()


@pytest.mark.parametrize("model", MODELS)
def test_masks_as_a_classification_are_refused_and_scores_are_not(stub, model):
    picture = file_input(numbered_file(1))
    for harmful in (request(model, each, classified=["det_masks"]) for each in (picture, FRAME)):
        assert "classifications" in refusal(stub, harmful)
        (streamed,) = stub.ModelStreamInfer(iter([harmful]), timeout=60)
        assert "classifications" in streamed.error_message
    both = request(model, picture, classified=["det_scores"])
    both.outputs.add(name="det_masks")
    assert any(
        re.fullmatch(rb"....[01]\.\d+:0", raw, re.S) for raw in stub.ModelInfer(both).raw_output_contents
    )


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ([1, 2**32, 2**32, 3], 0),
        ([1, 0, 2**62, 3], 0),
        ([1, -8, -8, 3], 192),
        ([-2, 0, 0, 3], 0),
        ([0, 8, 8, 3], 0),
        ([2**32 + 1, 8, 8, 3], 192),
        ([8, 2**31 - 1, 2**30, 3], 0),
    ],
    ids=str,
)
def test_an_impossible_shape_is_refused(stub, model, shape, size):
    assert "impossible shape" in refusal(stub, request(model, ("frame", "UINT8", shape, bytes(size))))


def private_and_shared_bytes(server):
    triton = psutil.Process(server.pid)
    memories = [process.memory_info() for process in (triton, *triton.children(recursive=True))]
    files = [Path(each.path) for each in triton.memory_maps() if each.path.startswith("/dev/shm/")]
    return sum(each.rss - each.shared for each in memories), sum(file.stat().st_size for file in files)


def test_a_refused_request_of_500_mb_is_kept_out_of_dev_shm_and_its_memory_is_given_back(stub, shared_server):
    if find_triton().is_mended:
        pytest.skip("only an old Triton gets the guard")
    private, shared = private_and_shared_bytes(shared_server)
    assert "--max-image-bytes" in refusal(stub, request("blobs_fused", file_input(bytes(500_000_000))))
    assert private_and_shared_bytes(shared_server)[1] == shared
    wait_until(lambda: private_and_shared_bytes(shared_server)[0] < private + 256 * MIB)


@pytest.mark.slow
def test_answers_that_wait_their_turn_on_a_cancelled_stream_are_freed(stub, shared_server):
    slow = request("blobs_fused", ("frame", "UINT8", [1, 1000, 1000, 3], bytes(3_000_000)))
    slow.parameters["tile_size"].int64_param = 40
    quick = request("blobs_fused", ("no_such_input", "UINT8", [1, 16 * MIB], bytes(16 * MIB)))
    private = private_and_shared_bytes(shared_server)[0]
    for _ in range(10):
        sent = threading.Event()
        answers = stub.ModelStreamInfer(chain([slow], [quick] * 4, iter(sent.set, None)))
        assert sent.wait(60)
        answers.cancel()
    wait_until(lambda: private_and_shared_bytes(shared_server)[0] < private + 300 * MIB, 20)


def test_the_limit_is_for_each_picture(stub):
    padded = numbered_file(1) + bytes(50_000_000)
    reply = stub.ModelInfer(request("blobs_fused", file_input(padded, padded)))
    assert struct.pack("<2i", 1, 1) in reply.raw_output_contents


def test_doctor_says_whether_there_is_a_guard(boxwright, monkeypatch, tmp_path):
    require("cc")
    if find_triton().is_mended:
        pytest.skip("only an old Triton gets the guard")
    assert "ok      gRPC guard: refuses" in boxwright("doctor").out
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(library, "_ZIG_COMPILER", "false")
    assert "error   gRPC guard: 'no-such-compiler' cannot compile" in boxwright("doctor").out
    publish(tmp_path / "repo", "blobs", blob_detector())
    refused = boxwright("serve", "--repo=repo", *port_flags(*free_ports(3)))
    assert refused.status == 1 and "pip install ziglang" in refused.err


@pytest.mark.slow
def test_a_machine_with_no_compiler_of_its_own_has_the_guard(tmp_path):
    publish(tmp_path, "blobs", blob_detector())
    harmful = request("blobs", ("frame", "UINT8", [1, 2**32, 2**32, 3], b""))
    with serve(tmp_path, CC="no-such-compiler") as server, grpc.insecure_channel(server.grpc_url) as channel:
        assert "impossible shape" in refusal(service_pb2_grpc.GRPCInferenceServiceStub(channel), harmful)


sides = st.sampled_from([0, 1, 1, 2, 3, 8, -1, -8, 2**20, 2**31 - 1, 2**31, 2**32, 2**62, -(2**63)])
shapes = st.tuples(sides, sides, sides).map(lambda three: [*three, 3]) | st.lists(sides, max_size=3)
ports = st.sampled_from(
    [("frame", "UINT8"), ("image", "BYTES"), ("image_base64", "BYTES"), ("pixels", "UINT8"), ("frame", "?")]
    + [("image_size", "INT32"), ("candidates", "FP32")] * 2
)
contents = st.sampled_from([b"", bytes(3), bytes(4), bytes(8), bytes(32), bytes(192), b"\xff" * 8])
inputs = st.sampled_from([FRAME, file_input(numbered_file(1))]) | st.builds(
    lambda port, shape, content: (*port, shape, content), ports, shapes, contents
)
values = st.one_of(
    st.builds(service_pb2.InferParameter),
    st.builds(service_pb2.InferParameter, int64_param=sides),
    st.builds(service_pb2.InferParameter, double_param=st.floats()),
    st.builds(service_pb2.InferParameter, bool_param=st.booleans()),
    st.builds(service_pb2.InferParameter, string_param=st.text(max_size=4)),
)
keys = st.sampled_from(
    "classification shared_memory_region shared_memory_byte_size sequence_id sequence_start priority "  # noqa: SIM905
    "timeout score_threshold classes triton_enable_empty_final_response".split()
)
parameters = st.dictionaries(keys | st.text(max_size=3), values, max_size=2)
outputs = st.sampled_from(["det_masks", "det_boxes", "num_dets", "image_size", "pixels"])
models = st.sampled_from([*MODELS, *(f"blobs_ensemble_v1_{step}" for step in ("engine", "postprocess"))])


@st.composite
def requests(draw):
    some = draw(st.lists(inputs, min_size=1, max_size=2))
    message = request(draw(models), *some, classified=draw(st.lists(outputs, max_size=1)))
    for holder in draw(st.lists(st.sampled_from([message, *message.inputs, *message.outputs]), max_size=1)):
        for key, value in draw(parameters).items():
            holder.parameters[key].CopyFrom(value)
    message.id = draw(st.text(max_size=2))
    return message


@st.composite
def video_requests(draw):
    """Each is a whole sequence, so that none is left open."""
    shape = draw(st.sampled_from([[1, 1], [1, 1], [1, 0], [2, 1], [0, 1]]) | st.lists(sides, max_size=2))
    count = math.prod(shape) if 0 <= math.prod(shape) <= 8 else 0
    ports = [(PACKETS, "BYTES", b"\1\0\0\0x"), (PACKET_TIMES, "INT64", bytes(8)), (KEY_FRAMES, "BOOL", b"\1")]
    message = request(
        video_name("blobs_fused", 1),
        *((name, datatype, shape, value * count) for name, datatype, value in ports),
        classified=draw(st.lists(outputs, max_size=1)),
    )
    message.parameters["codec"].string_param = "h264"
    message.parameters["sequence_id"].int64_param = draw(sides)
    message.parameters["sequence_start"].bool_param = draw(st.booleans())
    message.parameters["sequence_end"].bool_param = True
    return message


def test_malformed_requests_are_each_answered_or_refused(stub):
    codes = set()

    @seed(0)
    @settings(
        max_examples=400,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(requests() | video_requests())
    def survives(message):
        call = stub.ModelInfer.future(message, timeout=60)
        codes.add(call.code())
        assert call.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED), (
            call.details()
        )

    survives()
    assert {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT} <= codes
