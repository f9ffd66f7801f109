"""Both layouts, called with nothing but `tritonclient`."""

import io
import json
import resource
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from PIL import Image
from tritonclient.utils import InferenceServerException

from boxwright_client import contract, rle
from tests.server.conftest import AWKWARD_LABELS
from tests.server.traffic import jpeg, make_case, send_all
from tests.support.graphs import blob_picture
from tests.support.server import arrays, infer, picture_input, statistics

RED_BOX, GREEN_BOX = (16, 32, 80, 96), (144, 8, 240, 48)
BUSY = blob_picture(128, 256, (RED_BOX, (255, 0, 0)), (GREEN_BOX, (0, 153, 0)))
GREY = blob_picture(50, 70)


@pytest.fixture(params=["ensemble", "fused"])
def layout(request):
    return request.param


@pytest.fixture(params=["grpc", "http"])
def stock(request, shared_server):
    protocol = pytest.importorskip(f"tritonclient.{request.param}", exc_type=RuntimeError)
    with protocol.InferenceServerClient(getattr(shared_server, f"{request.param}_url")) as client:
        yield protocol, client


def in_one_batch(server, model, stage, requests):
    """The outputs or error of each (picture, parameters), from a try in which they shared a stage's batch."""
    step = f"{model}_v1_{stage}" if model.endswith("ensemble") else model

    def attempt(request):
        try:
            return infer(server, model, [request[0]], **request[1])
        except InferenceServerException as error:
            return error

    def whole_batches(counted):
        by_size = {each.batch_size: each.compute_infer.count for each in counted.batch_stats}
        return by_size.get(len(requests), 0)

    with ThreadPoolExecutor(8) as pool:
        for _ in range(20):
            before = statistics(server, step)
            replies = list(pool.map(attempt, requests))
            after = statistics(server, step, at_least=before.inference_count + len(requests))
            if whole_batches(after) > whole_batches(before):
                return replies
    pytest.fail("the requests never shared a batch")


@pytest.mark.parametrize("encode", [jpeg, np.asarray])
def test_a_request_of_several_pictures_gets_padded_rows(stock, layout, encode):
    protocol, client = stock
    pictures = [encode(BUSY), encode(blob_picture(128, 256))]
    found = arrays(client.infer(f"blobs_{layout}", [picture_input(pictures, protocol)]))
    assert found["num_dets"].tolist() == [[2], [0]]
    assert found["image_size"].tolist() == [[128, 256]] * 2
    assert found["det_classes"].tolist() == [[0, 1], [0, 0]]
    np.testing.assert_allclose(found["det_boxes"], [[RED_BOX, GREEN_BOX], np.zeros((2, 4))], atol=2)
    np.testing.assert_allclose(found["det_scores"], [[1, 0.6], [0, 0]], atol=0.05)
    assert rle.decode(found["det_masks"][0, 0], 128, 256).sum() == pytest.approx(64 * 64, rel=0.05)


def test_only_the_outputs_asked_for_come_back(stock, layout):
    protocol, client = stock
    wanted = [protocol.InferRequestedOutput(name) for name in ("num_dets", "det_boxes")]
    inputs, parameters = [picture_input([BUSY], protocol)], {"score_threshold": 0.8}
    found = arrays(client.infer(f"blobs_{layout}", inputs, outputs=wanted, parameters=parameters))
    assert {name: value.tolist() for name, value in found.items()} == {
        "num_dets": [[1]],
        "det_boxes": [[list(RED_BOX)]],
    }


def test_a_bad_file_is_an_invalid_argument(stock, layout):
    protocol, client = stock
    with pytest.raises(InferenceServerException, match="empty") as refusal:
        client.infer(f"blobs_{layout}", [picture_input([b""], protocol)])
    assert refusal.value.status() in ("StatusCode.INVALID_ARGUMENT", "400")
    assert ".py" not in refusal.value.message()


def test_clients_see_the_same_model_in_both_layouts(shared_server):
    with tritonclient.grpc.InferenceServerClient(shared_server.grpc_url) as client:
        ensemble, fused = (client.get_model_metadata(f"blobs_{layout}") for layout in ("ensemble", "fused"))
    assert (ensemble.inputs, ensemble.outputs) == (fused.inputs, fused.outputs)


def test_labels_stay_text(shared_server, layout):
    with tritonclient.grpc.InferenceServerClient(shared_server.grpc_url) as client:
        config = client.get_model_config(f"known_{layout}").config
    assert tuple(json.loads(config.parameters["labels"].string_value)) == AWKWARD_LABELS


def test_requests_in_one_batch_keep_their_own_thresholds(shared_server, layout):
    choices = [
        {"score_threshold": 0.1, "iou_threshold": 0.5},
        {"score_threshold": 0.8, "iou_threshold": 0.7},
        {"score_threshold": 0, "max_detections": 1},
    ]
    replies = in_one_batch(
        shared_server, f"known_{layout}", "postprocess", [(GREY, each) for each in choices]
    )
    scores = [[round(score, 2) for score in reply["det_scores"][0].tolist()] for reply in replies]
    assert scores == [[0.9, 0.3], [0.9, 0.85], [0.9]]


@pytest.mark.parametrize("outputs", [None, contract.BOX_OUTPUTS], ids=["masks", "boxes"])
def test_finding_nothing_is_a_success_alone_or_among_frames_of_other_sizes(shared_server, layout, outputs):
    model = f"blobs_{layout}"
    requests = [(picture, {"outputs": outputs}) for picture in (BUSY, GREY, BUSY[:, :128].copy())]
    alone = infer(shared_server, model, [GREY], outputs)
    replies = in_one_batch(shared_server, model, "preprocess", requests)
    assert [reply["num_dets"].item() for reply in (alone, *replies)] == [0, 2, 0, 1]
    for empty in (alone, replies[1]):
        assert (empty["det_boxes"].shape, empty["det_boxes"].dtype) == ((1, 0, 4), np.float32)
        assert ("det_masks" in empty) == (outputs is None)


def test_each_file_of_a_batch_succeeds_or_fails_alone(shared_server, layout):
    good, animation = jpeg(BUSY), io.BytesIO()
    Image.fromarray(BUSY).save(animation, "GIF", save_all=True, append_images=[Image.fromarray(BUSY[::-1])])
    files = [b"", good[: len(good) // 2], good, b"plain text", animation.getvalue()]
    model = f"blobs_{layout}"
    empty, half, found, text, moving = in_one_batch(
        shared_server, model, "preprocess", [(f, {}) for f in files]
    )
    assert found["num_dets"].item() == 2
    assert {error.status() for error in (empty, half, text, moving)} == {"StatusCode.INVALID_ARGUMENT"}
    assert infer(shared_server, model, [good])["num_dets"].item() == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("score_threshold", float("nan")), ("iou_threshold", 1.5), ("max_detections", -1)],
)
def test_a_bad_threshold_fails_alone(shared_server, layout, name, value):
    requests = [(BUSY, {name: value}), (BUSY, {})]
    refusal, found = in_one_batch(shared_server, f"blobs_{layout}", "preprocess", requests)
    assert refusal.status() == "StatusCode.INVALID_ARGUMENT"
    assert name in refusal.message()
    assert found["num_dets"].item() == 2


def black_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes(side * (1 + side // 8))))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")


@pytest.fixture(scope="module")
def huge_png():
    assert Image.open(io.BytesIO(black_png(64))).getextrema() == (0, 0)
    return black_png(30_000)


def test_a_huge_png_is_refused_at_once_under_a_memory_cap(shared_server, layout, huge_png):
    assert len(huge_png) < 120_000
    group = f"blobs_{layout}_v1_{'fused' if layout == 'fused' else 'preprocess'}_0"
    worker = next(child for child in psutil.Process(shared_server.pid).children() if group in child.cmdline())
    old = worker.rlimit(resource.RLIMIT_AS)
    worker.rlimit(resource.RLIMIT_AS, (worker.memory_info().vms + 100_000_000, old[1]))
    seconds = []
    try:
        # The best of several, since a busy machine can delay any one.
        while len(seconds) < 20 and min(seconds, default=1) >= 0.1:
            start = time.monotonic()
            with pytest.raises(InferenceServerException, match="30000") as refusal:
                infer(shared_server, f"blobs_{layout}", [huge_png])
            seconds.append(time.monotonic() - start)
    finally:
        worker.rlimit(resource.RLIMIT_AS, old)
    print(f"refused in {min(seconds) * 1000:.0f} ms")
    assert refusal.value.status() == "StatusCode.INVALID_ARGUMENT"
    assert min(seconds) < 0.1


@pytest.fixture(scope="module")
def large_photo():
    return jpeg(blob_picture(6000, 8000, ((1000, 2000, 5000, 4000), (0, 0, 255))))


def test_a_48_megapixel_photo_works(shared_server, layout, large_photo):
    found = infer(shared_server, f"blobs_{layout}", [large_photo], contract.BOX_OUTPUTS)
    assert found["image_size"].tolist() == [[6000, 8000]]
    np.testing.assert_allclose(found["det_boxes"], [[[1000, 2000, 5000, 4000]]], atol=8000 / 128)


def test_a_full_queue_gives_unavailable_and_then_recovers(shared_server):
    cases = [make_case("short_queue", number) for number in range(8)]
    assert set(send_all(shared_server.grpc_url, cases, count=200, in_flight=200)) == {"right", "UNAVAILABLE"}
    assert send_all(shared_server.grpc_url, cases, count=1, in_flight=1) == {"right": 1}
