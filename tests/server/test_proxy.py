"""No HTTP request ends our own Triton behind `serve`, and ordinary ones get through unchanged."""

import gzip
import json
import select
import struct
from contextlib import ExitStack

import cv2
import numpy as np
import psutil
import pytest
import tritonclient.http
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from boxwright_tools.repository import publish
from tests.server.raw_http import JSON_LENGTH, boxes_of, connect, head, picture_request, read_reply, send
from tests.server.serve_process import http_status, serve
from tests.support.graphs import blob_detector, blob_picture
from tests.support.programs import CHECKOUT, require, run
from tests.support.server import picture_input, with_serving
from tests.support.waiting import wait_until

MIB = 1 << 20
LIMIT = 16 * MIB
BOX = [16, 32, 64, 96]
PICTURE = blob_picture(128, 128, (BOX, (255, 0, 0)))
FILES = [cv2.imencode(kind, PICTURE[..., ::-1])[1].tobytes() for kind in (".png", ".jpg", ".webp", ".bmp")]
GOOD = picture_request(FILES[0])
INFER = "/v2/models/fused/infer"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    repo = tmp_path_factory.mktemp("repo")
    publish(repo, "fused", with_serving(blob_detector(masks=True), layout="fused"))
    publish(repo, "ensemble", blob_detector())
    return repo


@pytest.fixture(scope="module")
def running(repo):
    with serve(repo, f"--max-http-bytes={LIMIT}") as server:
        yield server


@pytest.fixture
def server(running):
    """After each test, the same Triton must answer rightly."""
    wait_until(lambda: running.is_ready("fused"))
    triton = running.triton()
    yield running
    assert boxes_of(send(running.http_url, INFER, GOOD)) == BOX
    assert running.triton() == triton
    assert not running.said("Traceback")


def frame_request(shape, rest):
    return b'{"inputs":[{"name":"frame","datatype":"UINT8","shape":%b,%b}]}' % (str(shape).encode(), rest)


def test_our_curl_example_sends_a_phone_photo(server, tmp_path):
    require("curl")
    noise = np.random.default_rng(0).integers(90, 140, (2048, 2048, 3), np.uint8)
    noise[512:1536, 256:1024] = (0, 0, 255)
    cv2.imwrite(str(tmp_path / "phone.jpg"), noise, [cv2.IMWRITE_JPEG_QUALITY, 100])
    assert (tmp_path / "phone.jpg").stat().st_size > 3_200_000
    reply = run("sh", CHECKOUT / "clients/examples/curl.sh", "fused", tmp_path / "phone.jpg", server.http_url)
    (boxes,) = (output["data"] for output in json.loads(reply)["outputs"] if output["name"] == "det_boxes")
    assert boxes == [256, 512, 1024, 1536]


@pytest.mark.parametrize(
    ("body", "options"),
    [
        pytest.param(GOOD + b" " * 9 * MIB, {"headers": FORM}, id="form"),
        pytest.param(GOOD + b" " * 600_000, {"chunk": 1}, id="chunks"),
        pytest.param(gzip.compress(GOOD), {"headers": {"Content-Encoding": "gzip"}}, id="gzip"),
        pytest.param(GOOD, {"headers": {"Accept-Encoding": "identity;q=1e999"}}, id="weight"),
        pytest.param(GOOD, {"headers": {"Expect": "100-continue"}}, id="expect"),
        pytest.param(
            frame_request([1, 10**6, 10**6, 3], b'"data":[0]')[:-1] + b"," + GOOD[1:], {}, id="repeated key"
        ),
    ],
)
def test_a_good_request_is_answered_however_it_is_sent(server, body, options):
    assert boxes_of(send(server.http_url, INFER, body, **options)) == BOX


@pytest.mark.parametrize(
    ("body", "options", "status", "cause"),
    [
        (bytes(LIMIT + 1), {}, 413, "--max-http-bytes"),
        (bytes(LIMIT + 1), {"chunk": MIB}, 413, "--max-http-bytes"),
        (gzip.compress(bytes(4 * LIMIT), 1), {"headers": {"Content-Encoding": "gzip"}}, 413, "over"),
        (b"not gzip", {"headers": {"Content-Encoding": "gzip"}}, 400, "not encoded"),
        (frame_request([1, 1, 1, 3], b'"data":' + b"[" * MIB + b"]" * MIB), {}, 400, "nested"),
        (frame_request([1, 500_000, 500_000, 3], b'"data":[0]'), {}, 400, "too few values"),
        (frame_request([1, 2**32, 2**32, 3], b'"parameters":{"binary_data_size":0}'), {}, 400, "impossible"),
        (frame_request([1, 0, 2**62, 3], b'"data":[]'), {}, 400, "impossible"),
        (picture_request(b"", parameters=dict.fromkeys(range(50_000), 1)), {}, 400, "parameters take"),
        (b'{"inputs":[' + b"{}," * MIB + b"{}]}", {}, 400, "braces"),
        (GOOD, {"headers": {JSON_LENGTH: 10**30}}, 400, JSON_LENGTH),
        (
            picture_request(FILES[0], outputs=[{"name": "det_masks", "parameters": {"classification": 1}}]),
            {},
            400,
            "numeric outputs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_harmful_request_is_refused_with_its_cause(server, body, options, status, cause):
    reply = send(server.http_url, INFER, body, **options)
    assert (reply.status, cause in json.loads(reply.body)["error"]) == (status, True), reply.body


@pytest.mark.parametrize("action", ["%69nfer", "infer/", "/infer", "infer?a", "infer;", "generate", "config"])
def test_no_other_spelling_of_a_route_escapes_the_checks(server, action):
    body = frame_request([1, 10**6, 10**6, 3], b'"data":[0]')
    assert send(server.http_url, f"/v2/models/fused/{action}", body).status in (400, 404, 405, 501)


@pytest.mark.parametrize(
    ("method", "path", "kind", "body"),
    [
        ("POST", "/detect/fused", "multipart/form-data; boundary=a", b"--a\r\n" + bytes(MIB)),
        ("POST", "/v2/models/fused", FORM["Content-Type"], FILES[1] + bytes(MIB)),
        ("POST", INFER, "multipart/form-data; boundary=a", b"--a\r\n" + FILES[1]),
        ("POST", INFER, FORM["Content-Type"], FILES[0]),
        ("PUT", INFER, "application/octet-stream", FILES[1]),
        ("GET", "/", "text/plain", b""),
    ],
    ids=range(6),
)
def test_an_upload_is_pointed_to_the_gateway(server, method, path, kind, body):
    reply = send(server.http_url, path, body, {"Content-Type": kind}, method=method)
    assert (reply.status // 100, "`boxwright web`" in json.loads(reply.body)["error"]) == (4, True)


def test_a_mistake_in_tritons_own_protocol_is_not_pointed_to_the_gateway(server):
    reply = send(server.http_url, INFER, GOOD[:-1])
    assert (reply.status, b"boxwright web" in reply.body) == (400, False)


def test_the_metrics_port_is_guarded_too(server):
    assert send(server.metrics_url, "/metrics", b"a" * 9 * MIB, FORM).status == 413
    assert b"nv_inference_count" in send(server.metrics_url, "/metrics", method="GET").body


def test_large_bodies_that_never_end_hold_little_and_keep_no_small_one_out(server):
    with ExitStack() as stack:
        connections = [
            stack.enter_context(connect(server.http_url)) for _ in range(6 * len(server.proxies()))
        ]
        for connection in connections:
            connection.sendall(head(INFER, {"Content-Length": LIMIT}) + bytes(LIMIT - 1))
        assert boxes_of(send(server.http_url, INFER, GOOD)) == BOX
        refused = select.select(connections, [], [], 60)[0]
        assert read_reply(refused[0]).status == 503


def test_stock_clients_keep_compression_and_classification(server):
    with tritonclient.http.InferenceServerClient(server.http_url) as client:
        inputs = [picture_input([PICTURE], tritonclient.http)]
        for kind in ("gzip", "deflate"):
            both = {"request_compression_algorithm": kind, "response_compression_algorithm": kind}
            assert client.infer("ensemble", inputs, **both).as_numpy("det_boxes").tolist() == [[BOX]]
        best = [tritonclient.http.InferRequestedOutput("det_scores", class_count=1)]
        assert client.infer("fused", inputs, outputs=best).as_numpy("det_scores").tolist() == [
            [b"1.000000:0"]
        ]


def test_an_ensembles_reply_repeats_no_key(server):
    def strict(pairs):
        assert len(dict(pairs)) == len(pairs), pairs
        return dict(pairs)

    reply = send(server.http_url, "/v2/models/ensemble/infer", GOOD)
    assert json.loads(reply.body, object_pairs_hook=strict)["model_name"] == "ensemble"


def test_a_connection_that_was_open_during_a_rebuild_closes(server, repo):
    with connect(server.http_url) as connection:
        connection.sendall(head("/v2", {}, "GET"))
        assert read_reply(connection).status == 200
        publish(repo, "late", with_serving(blob_detector(), layout="fused"))
        wait_until(lambda: server.is_ready("late"))
        connection.sendall(head("/v2", {"Connection": "close"}, "GET"))
        assert read_reply(connection).status == 200
        connection.settimeout(20)
        assert connection.recv(1) == b""


def test_a_proxy_that_dies_is_replaced(server):
    for proxy in server.proxies():
        proxy.kill()
    wait_until(lambda: server.said("the HTTP proxy was killed by signal 9"))
    wait_until(lambda: http_status(server.http_url, "/v2") == 200)


sides = st.sampled_from([0, 1, 2, 3, 128, -1, 2**20, 2**31, 2**32, 2**62, 2**64 - 1, 10**30])
scalars = st.none() | st.booleans() | sides | st.floats() | st.text(max_size=4)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=6)
keys = st.sampled_from(
    "binary_data_size binary_data binary_data_output classification shared_memory_region "  # noqa: SIM905
    "shared_memory_byte_size sequence_id sequence_start priority timeout score_threshold".split()
)
parameters = st.dictionaries(keys, sides | values, max_size=2)
shapes = st.tuples(sides, sides).map(lambda two: [1, *two, 3]) | st.lists(sides, max_size=5)
ports = st.sampled_from([("frame", "UINT8"), ("image", "BYTES"), ("pixels", "UINT8"), ("frame", "FP64")])
inputs = st.builds(
    lambda port, rest: {"name": port[0], "datatype": port[1], **rest},
    ports,
    st.fixed_dictionaries({"shape": shapes}, optional={"data": values, "parameters": parameters}),
)
outputs = st.fixed_dictionaries(
    {"name": st.sampled_from(["det_masks", "num_dets"]), "parameters": parameters}
)
extras = st.fixed_dictionaries(
    {}, optional={"id": scalars, "parameters": parameters | values, "outputs": st.lists(outputs, max_size=2)}
)


@st.composite
def damaged(draw, originals):
    content = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(0, 4))):
        start = draw(st.integers(0, 200) | st.integers(0, len(content)))
        content[start : start + draw(st.sampled_from([0, 1, 4, MIB]))] = draw(st.binary(max_size=4))
    return bytes(content)


def as_binary(file):
    size = {"binary_data_size": len(file) + 4}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1, 1], "parameters": size}
    text = json.dumps({"inputs": [tensor]}).encode()
    return text + struct.pack("<I", len(file)) + file, {JSON_LENGTH: len(text)}


texts = st.one_of(
    st.builds(
        lambda some, rest: json.dumps({"inputs": some, **rest}).encode(), st.lists(inputs, max_size=2), extras
    ),
    st.builds(lambda file, rest: picture_request(file, **rest), damaged(FILES), extras),
    damaged([GOOD]),
    st.builds(
        bytes.__mul__, st.sampled_from([b"[", b'{"a":', b"a=&"]), st.sampled_from([5000, 2 * MIB, 6 * MIB])
    ),
)
requests = st.tuples(texts, st.just({})) | damaged(FILES).map(as_binary)
odd_headers = st.sampled_from(
    [{}, {}, {}, FORM, {"Content-Encoding": "deflate"}, {JSON_LENGTH: 0}, {JSON_LENGTH: 7}, {"X": "\xff"}]
)
paths = st.sampled_from(
    [INFER, INFER, "/v2/models/ensemble/infer", "/v2/models/ensemble_v1_engine/infer", "/v2/repository/index"]
)


def test_malformed_and_oversized_requests_leave_the_server_up_and_small(server):
    whole = psutil.Process(server.process.pid)

    def memory():
        return sum(process.memory_info().rss for process in whole.children(recursive=True))

    before, statuses = memory(), set()

    @seed(0)
    @settings(
        max_examples=500,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(paths, requests, odd_headers, st.sampled_from([None, None, 1000, 65_536]))
    def survives(path, request, headers, chunk):
        body, own_headers = request
        status = send(server.http_url, path, body, own_headers | headers, chunk).status
        statuses.add(status)
        assert status != 503
        assert boxes_of(send(server.http_url, INFER, GOOD)) == BOX

    survives()
    assert {200, 400, 413} <= statuses
    assert memory() - before < 20 * LIMIT
