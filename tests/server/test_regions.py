"""Tiles, a second stage and class filters, through real Triton."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from boxwright.manifest import Recipe, Serving
from boxwright_client import Client
from tests.support.field_graphs import CORNER_POINTS, SHADES, with_fields, with_shade_classifier
from tests.support.graphs import blob_detector, blob_picture
from tests.support.server import infer, picture_input, serving

LAYOUTS = ("ensemble", "fused")
SPECK, PATCH = ((400, 8, 403, 11), (204, 0, 0)), ((20, 20, 84, 100), (0, 102, 0))
PICTURE = blob_picture(128, 512, SPECK, PATCH)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {}
    for layout in LAYOUTS:
        blobs = blob_detector(
            Recipe(height=32, width=32), masks=True, serving=Serving(layout=layout, lane_batch=2)
        )
        models[layout] = with_shade_classifier(with_fields(blobs, CORNER_POINTS))
    with serving(tmp_path_factory.mktemp("regions"), models) as running:
        yield running


@pytest.fixture(params=["grpc", "http"])
def client(server, request):
    with Client(server.grpc_url if request.param == "grpc" else f"http://{server.http_url}") as connected:
        yield connected


@pytest.mark.parametrize("model", LAYOUTS)
@pytest.mark.parametrize("form", ["frame", "png"])
def test_one_request_tiles_classifies_and_keeps_every_field(client, model, form):
    picture = PICTURE if form == "frame" else cv2.imencode(".png", PICTURE[..., ::-1])[1].tobytes()
    assert client.detect(model, picture).labels == ["green"]
    found = client.detect(model, picture, tile_size=32)
    assert (found.labels, found.second_labels) == (["red", "green"], [SHADES[1], SHADES[0]])
    assert found.boxes[0].tolist() == found.keypoints[0, :, :2].ravel().tolist() == list(SPECK[0])
    assert np.array_equal(found.masks[0], (SPECK[1] == PICTURE).all(axis=2))
    assert found.to_dicts()[0]["second"] == {"class_id": 1, "label": SHADES[1], "score": pytest.approx(0.8)}
    boxes_only = client.detect(model, picture, tile_size=32, classes={"red": 0.7, "green": 0.5}, masks=False)
    assert (boxes_only.masks, boxes_only.second_labels) == (None, [SHADES[1]])


@pytest.mark.parametrize("model", LAYOUTS)
def test_a_request_of_several_pictures_pads_its_fields(server, model):
    outputs = infer(server, model, [blob_picture(128, 512), PICTURE], tile_size=32, max_detections=10_000)
    assert outputs["num_dets"].tolist() == [[0], [2]]
    assert outputs["det_keypoints"].shape == (2, 2, 2, 3)
    assert outputs["det_second_classes"][1].tolist() == [1, 0]
    assert infer(server, model, [blob_picture(9, 9)])["det_keypoints"].shape == (1, 0, 2, 3)


@pytest.mark.parametrize("model", LAYOUTS)
def test_requests_that_finish_at_different_times_each_get_their_own_answer(server, model):
    boxes = [[0, 0, 4 + 4 * (number % 7), 8 + 4 * (number % 5)] for number in range(140)]

    def ask(number):
        own = boxes[number : number + 1 + number % 3]
        outputs = infer(server, model, [blob_picture(32, 32, (box, PATCH[1])) for box in own])
        return outputs["det_boxes"][:, 0].tolist() == own and outputs["det_masks"].shape == (len(own), 1)

    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(ask, range(len(boxes))))


@pytest.mark.parametrize("model", LAYOUTS)
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"classes": "red,gren"}, "no label 'gren'; the nearest are green"),
        ({"classes": 3}, "classes must be a string"),
        ({"tile_size": 32}, "2000x1000 picture into 4,249 tiles"),
        ({"tile_size": 8}, "tile_size must be 0, or"),
        ({"max_detections": 1001}, "to 10000 with tile_size"),
    ],
)
def test_a_bad_parameter_is_refused_with_its_cause(server, model, parameters, message):
    png = cv2.imencode(".png", blob_picture(1000, 2000))[1].tobytes()
    with pytest.raises(InferenceServerException, match=message):
        infer(server, model, [png], **parameters)


@pytest.mark.parametrize("model", LAYOUTS)
@pytest.mark.parametrize("slowness", ["tiles", "png"])
def test_small_requests_are_answered_while_a_slow_one_is_under_way(server, model, slowness):
    """Even though each stage has a single front."""
    order = []
    picture, parameters = blob_picture(512, 768), {"tile_size": 32}
    if slowness == "png":
        picture, parameters = cv2.imencode(".png", blob_picture(8000, 8000))[1].tobytes(), {}
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as stock, ThreadPoolExecutor(1) as thread:
        slow = thread.submit(stock.infer, model, [picture_input([picture])], parameters=parameters)
        slow.add_done_callback(lambda _: order.append("slow"))
        while not slow.done():
            order.append(stock.infer(model, [picture_input([PICTURE])]).as_numpy("num_dets").item())
        slow.result()
    assert order.index("slow") > 8
    assert set(order) == {1, "slow"}
