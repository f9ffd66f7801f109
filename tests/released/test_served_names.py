"""The tensors, parameters, metrics, keywords and results that users' programs know by name."""

import asyncio
import re
from contextlib import closing
from http.client import HTTPConnection

import pytest
import tritonclient.grpc

from boxwright.manifest import Recipe, Serving
from boxwright_client import AsyncClient, Client
from boxwright_client.counting import Line, TrackCounter
from tests.released.interface import SNAPSHOT, name_breaks
from tests.support.field_graphs import CORNER_POINTS, ORIENTED, with_fields, with_shade_classifier
from tests.support.graphs import blob_detector, blob_picture
from tests.support.server import infer, serving
from tests.support.waiting import wait_until
from tests.video.clips import packets_of, write_clip
from tests.video.test_protocol import sequence

PICTURE = blob_picture(64, 64, ((16, 8, 48, 40), (255, 0, 0)))
LAYOUTS = ("ensemble", "fused")
PARAMETERS = SNAPSHOT["detector"]["request parameters"]
FRAME_COUNT = 12

in_both_layouts = pytest.mark.parametrize("model", LAYOUTS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its models have every output that there is."""
    models = {}
    for layout in LAYOUTS:
        blobs = blob_detector(Recipe(height=128, width=128), masks=True, serving=Serving(layout=layout))
        models[layout] = with_shade_classifier(with_fields(blobs, CORNER_POINTS, ORIENTED))
    with serving(tmp_path_factory.mktemp("released"), models) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.ts", FRAME_COUNT)


def keywords_of(method):
    return SNAPSHOT["keywords"]["every call"] | SNAPSHOT["keywords"][method]


def series_of(server, model):
    """As the snapshot writes them: each metric's name, alone and with each of its labels."""
    with closing(HTTPConnection(server.metrics_url)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    found = set()
    for name, labels in re.findall(r"^(\w+){(.*)} ", page, re.MULTILINE):
        labels = labels.replace('"', "").split(",")
        if f"model={model}" in labels:
            found.update([name], (f"{name}{{{label}}}" for label in labels))
    return found


@in_both_layouts
@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize(("kind", "name"), [("detector", "{}"), ("video model", "_{}_v1_video")])
def test_tensors_keep_their_names_types_and_shapes(server, model, side, kind, name):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as stock:
        tensors = getattr(stock.get_model_metadata(name.format(model)), side)
    assert set(SNAPSHOT[kind][side]) <= {
        f"{each.name} {each.datatype} {list(each.shape)}" for each in tensors
    }


@in_both_layouts
def test_config_parameters_keep_their_names(server, model):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url) as stock:
        config = stock.get_model_config(model).config
    assert set(SNAPSHOT["detector"]["config parameters"]) <= set(config.parameters)


@in_both_layouts
def test_request_parameters_keep_their_names(server, model, clip):
    assert infer(server, model, [PICTURE], **PARAMETERS)["num_dets"].tolist() == [[1]]
    with sequence(server, model) as send:
        reply = send(
            packets_of(clip), end=True, **PARAMETERS, **SNAPSHOT["video model"]["request parameters"]
        )
    assert reply["num_dets"].ravel().tolist() == [1] * FRAME_COUNT


@in_both_layouts
def test_metrics_keep_their_names_and_labels(server, model, clip):
    infer(server, model, [PICTURE])
    with sequence(server, model) as send:
        send(packets_of(clip), end=True)
    try:
        wait_until(lambda: set(SNAPSHOT["metrics"]) <= series_of(server, model), timeout_s=10)
    finally:
        assert set(SNAPSHOT["metrics"]) - series_of(server, model) == set()


def test_the_client_takes_its_keywords(client, clip):
    assert client.detect("fused", PICTURE, **keywords_of("detect")).labels == ["red"]
    (found,) = client.detect_many("fused", [PICTURE], **keywords_of("detect_many"))
    assert found.labels == ["red"]
    frames = client.detect_video("fused", clip, **keywords_of("detect_video"))
    assert [frame.detections.labels for frame in frames] == [["red"]] * FRAME_COUNT


def test_the_async_client_takes_its_keywords(server):
    async def detect():
        async with AsyncClient(server.grpc_url) as client:
            one = await client.detect("fused", PICTURE, **keywords_of("detect"))
            many = client.detect_many("fused", [PICTURE], **keywords_of("detect_many"))
            return [one, *[found async for found in many]]

    assert [found.labels for found in asyncio.run(detect())] == [["red"], ["red"]]


def test_a_keyword_that_has_gone_would_be_noticed(client, clip):
    for method, source in [("detect", PICTURE), ("detect_many", [PICTURE]), ("detect_video", clip)]:
        with pytest.raises(TypeError, match="gone"):
            list(getattr(client, method)("fused", source, gone=1))


def test_results_keep_their_members(client, clip):
    found = client.detect("fused", PICTURE)
    video = client.detect_video("fused", clip, track=True)
    frames, counter = list(video), TrackCounter(lines={"door": Line([36, 0, 36, 96])})
    (event,) = [event for frame in frames for event in counter.update(frame.detections, frame.time)]
    results = {
        "description": client.describe("fused"),
        "detections": found,
        "masks": found.masks,
        "video": video,
        "frame": frames[0],
        "event": event,
    }
    breaks = {
        kind: list(name_breaks(results[kind], members)) for kind, members in SNAPSHOT["results"].items()
    }
    assert breaks == {kind: [] for kind in results}
