"""An answer has all its objects by default, and says so when a limit has cut it."""

import asyncio
import io

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from boxwright.manifest import Recipe, Serving
from boxwright_client import AsyncClient, Client, Tracker
from boxwright_client.counting import TrackCounter
from boxwright_client.wire import make_query
from boxwright_tools.repository.prepared_model import Prepared
from tests.clients.scenes import encoded
from tests.support.graphs import blob_detector, blob_picture, known_detector
from tests.support.server import infer, serving
from tests.video.clips import write_clip
from tests.web.gateways import running_gateway

RECIPE, FUSED = Recipe(height=64, width=64), Serving(layout="fused", max_batch=4)
GREY = blob_picture(64, 64)
# 134 score 0.9, and the other 1,022 score 0.2.
SPOTS = [
    [x, y, x + 1, y + 1, 0.9 if number < 134 else 0.2, number % 2]
    for number, (x, y) in enumerate(np.argwhere(np.ones((34, 34))) + 15)
]
TWO_COLOURS = [((4, 4, 20, 20), (255, 0, 0)), ((24, 24, 40, 40), (0, 200, 0))]
TWO, THREE = (blob_picture(64, 64, *TWO_COLOURS, *more) for more in ([], [((44, 44, 60, 60), (0, 0, 150))]))


def changed(prepared, **changes):
    detector = replace(prepared.manifest.detector, **changes)
    return Prepared(replace(prepared.manifest, model=detector), prepared.graphs)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "crowd": known_detector(SPOTS, RECIPE, serving=FUSED),
        "three_rows": changed(blob_detector(RECIPE, masks=True, serving=Serving(max_batch=4)), nms=False),
        "own_nms": changed(
            known_detector(SPOTS[-3:], RECIPE, serving=FUSED), own_iou_threshold=0.5, own_score_threshold=0.3
        ),
        "classes": changed(known_detector(SPOTS[:3], RECIPE, serving=FUSED), nms=False, classifies=True),
    }
    with serving(tmp_path_factory.mktemp("caps_repo"), models) as running:
        yield running


def count_and_cap(found):
    return len(found), found.capped


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (134, False)),
        ({"max_detections": 135}, (134, False)),
        ({"max_detections": 100}, (100, True)),
        ({"score_threshold": 0.1}, (1000, True)),
    ],
)
def test_an_answer_has_every_object_or_says_that_it_is_capped(client, options, expected):
    assert count_and_cap(client.detect("crowd", GREY, **options)) == expected
    assert list(map(count_and_cap, client.detect_many("crowd", [GREY] * 2, **options))) == [expected] * 2


def test_an_answer_to_a_score_below_the_models_own_threshold_is_capped(client):
    assert client.describe("own_nms").least_score == 0.3
    asked = [{}, {"score_threshold": 0.3}, {"score_threshold": 0.5}]
    assert [client.detect("own_nms", GREY, **each).capped for each in asked] == [True, False, False]


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "WEBP"])
def test_the_answer_for_a_file_with_more_pages_is_capped(client, image_format):
    def file(*others):
        pages = list(map(Image.fromarray, others))
        Image.fromarray(TWO).save(saved := io.BytesIO(), image_format, save_all=True, append_images=pages)
        return saved.getvalue()

    for model, options in [("three_rows", {}), ("crowd", {}), ("crowd", {"tile_size": 64}), ("classes", {})]:
        answers = client.detect_many(model, [file(GREY), file()], **options)
        assert [found.capped for found in answers] == [True, False], model


def test_plain_tritonclient_and_asyncio_get_every_object(server):
    async def detect():
        async with AsyncClient(server.grpc_url) as client:
            return await client.detect("crowd", GREY)

    assert count_and_cap(asyncio.run(detect())) == (134, False)
    assert infer(server, "crowd", [GREY])["det_boxes"].shape == (1, 134, 4)
    assert infer(server, "crowd", [GREY], score_threshold=0.1)["det_boxes"].shape == (1, 1000, 4)


def test_tiles_give_more_by_default_and_say_when_one_of_them_was_full(server):
    wide = blob_picture(64, 64 + 8 * 51)
    with Client(server.grpc_url) as client:
        found = client.detect("crowd", wide, tile_size=64)
        assert len(found) >= 9 * 134
        assert not found.capped
        assert count_and_cap(client.detect("crowd", GREY, tile_size=64, score_threshold=0.1)) == (1000, True)


@pytest.mark.parametrize("options", [{}, {"tile_size": 64}, {"masks": False}])
def test_a_model_that_has_used_all_its_rows_is_capped(client, options):
    answers = [client.detect("three_rows", picture, **options) for picture in (TWO, THREE)]
    assert list(map(count_and_cap, answers)) == [(2, False), (3, True)]
    assert count_and_cap(client.detect("three_rows", THREE, classes="red", **options)) == (1, True)


def test_only_the_picture_that_was_cut_short_is_marked_in_a_batch(server):
    outputs = infer(server, "three_rows", [TWO, THREE, TWO])
    assert outputs["num_dets"].ravel().tolist() == [2, 3, 2]
    assert outputs["det_classes"].tolist() == [[0, 1, 0, 0], [0, 1, 2, -1], [0, 1, 0, 0]]
    assert {outputs[name].shape[:2] for name in ("det_boxes", "det_scores", "det_masks")} == {(3, 4)}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("crowd", {}, [(134, False)] * 2),
        ("crowd", {"max_detections": 100, "track": True}, [(100, True)] * 2),
        ("three_rows", {}, [(2, False), (3, True)]),
    ],
)
def test_video_frames_are_as_pictures(client, tmp_path, model, options, expected):
    frames = client.detect_video(model, write_clip(tmp_path / "clip.mp4", [TWO, THREE]), **options)
    assert [count_and_cap(frame.detections) for frame in frames] == expected


def test_a_classifiers_best_classes_are_no_capped_answer(server):
    with Client(server.grpc_url) as client:
        assert count_and_cap(client.detect("classes", GREY, max_detections=1)) == (1, False)
    assert infer(server, "classes", [GREY])["det_classes"].tolist() == [[0, 1, 0]]


def test_the_gateway_gives_every_object_and_says_when_it_cannot(server):
    with running_gateway(server.grpc_url) as gateway:
        whole, cut, drawn = (
            gateway.post(f"detect/crowd?{query}", encoded(GREY))
            for query in ("", "score_threshold=0.1", "max_detections=3&format=png")
        )
    assert (len(whole.json()["detections"]), whole.json().get("capped")) == (134, None)
    assert (len(cut.json()["detections"]), cut.json()["capped"]) == (1000, True)
    assert [each.headers.get("Boxwright-Capped") for each in (whole, cut, drawn)] == [None, "true", "true"]


def test_the_mark_survives_filtering_and_tracking_and_is_counted(server):
    tracker, counter = Tracker(), TrackCounter()
    with Client(server.grpc_url) as client:
        for time, picture in enumerate((TWO, THREE, THREE, TWO)):
            found = client.detect("three_rows", picture).filter(labels="red")[:1]
            counter.update(tracker.update(found, time), time)
            assert ("capped_frames" in counter.summary()) == (time > 0)
    assert counter.capped_frames == counter.summary()["capped_frames"] == 2


def test_only_what_the_caller_chose_is_sent():
    assert make_query("m", {"iou_threshold": None}, True).parameters.to_wire() == {}
    chosen = {"score_threshold": 0, "iou_threshold": 0.7, "max_detections": 1000}
    assert make_query("m", chosen, True).parameters.to_wire() == chosen
