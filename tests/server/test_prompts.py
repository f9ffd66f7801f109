"""A model that reads text, through real Triton."""

import json
import random
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import av
import cv2
import pytest
from tritonclient.utils import InferenceServerException

from boxwright.manifest import Recipe, Serving
from boxwright_client import Client, InvalidInputError
from boxwright_client.video.cameras import Camera
from boxwright_tools.server.health_check import HealthProbe
from tests.support.graphs import blob_picture
from tests.support.prompted_graphs import MOST_PROMPTS, MOST_TOKENS, word_detector, word_score
from tests.support.server import infer, serving
from tests.support.waiting import wait_until
from tests.video.cameras import relay, wait_until_playing

LAYOUTS = ("ensemble", "fused")
RED, GREEN = ((8, 8, 40, 40), (204, 0, 0)), ((64, 64, 120, 100), (0, 153, 0))
FAINT_BLUE = ((80, 8, 120, 40), (0, 0, 70))
PICTURE = blob_picture(128, 128, RED, GREEN, FAINT_BLUE)
WORDS = ("red", "tomato", "红色", "green", "leaf", "blue", "sky", "hat", "red leaf", "blue sky hat")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Only the ensemble has default prompts."""
    models = {
        layout: word_detector(
            Recipe(height=32, width=32), labels, Serving(layout=layout, max_batch=8, queue_delay_us=15_000)
        )
        for layout, labels in zip(LAYOUTS, [("leaf", "sky"), ()], strict=True)
    }
    with serving(tmp_path_factory.mktemp("prompts"), models) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


def metrics(server):
    with urllib.request.urlopen(f"http://{server.metrics_url}/metrics") as reply:
        return reply.read().decode()


def shared_batches(server, model):
    """How many more pictures than batches the runner has taken."""
    totals = dict(
        re.findall(rf'boxwright_batch_size_(sum|count){{model="{model}".*}} (\S+)', metrics(server))
    )
    return float(totals.get("sum", 0)) - float(totals.get("count", 0))


@pytest.mark.parametrize("model", LAYOUTS)
def test_requests_in_one_batch_each_get_the_answer_that_they_get_alone(server, model):
    chance = random.Random(36)

    def any_request():
        words = chance.sample(WORDS, chance.randint(1, MOST_PROMPTS))
        classes = ",".join(word + chance.choice(["", "", "=0.3", "=0.7"]) for word in words)
        return {"classes": classes, "score_threshold": chance.choice([0.01, 0.2, 0.5])}

    def answer(request):
        return {name: values.tolist() for name, values in infer(server, model, [PICTURE], **request).items()}

    requests = [any_request() for _ in range(24)]
    alone, before = list(map(answer, requests)), shared_batches(server, model)
    assert len(set(map(str, alone))) > 15

    def agrees_and_has_shared_a_batch():
        with ThreadPoolExecutor(len(requests)) as threads:
            assert list(threads.map(answer, requests)) == alone
        return shared_batches(server, model) > before + len(requests) / 4

    wait_until(agrees_and_has_shared_a_batch)


@pytest.mark.parametrize("model", LAYOUTS)
def test_labels_are_the_requests_own_words_and_never_a_metrics(server, client, model):
    awkward = 'x",\n{}=<b>'
    found = client.detect(model, PICTURE, classes=[awkward, "sky", "红色"])
    assert (found.labels, found.class_ids.tolist()) == (["红色", "sky"], [2, 1])
    assert found.scores == pytest.approx([word_score(204), word_score(70)], abs=1e-5)
    assert client.detect(model, PICTURE, classes=["sky", "红色"], score_threshold=0.25).labels == ["红色"]
    assert not re.search("红色|sky|<b>", metrics(server))


@pytest.mark.parametrize("model", LAYOUTS)
def test_tiles_of_a_file_that_the_cpu_decodes_take_prompts(client, model):
    speck = ((400, 8, 403, 11), (204, 0, 0))
    png = cv2.imencode(".png", blob_picture(128, 512, speck)[..., ::-1])[1].tobytes()
    assert not client.detect(model, png, classes="cap,tomato tomato")
    found = client.detect(model, png, classes="cup,red tomato", tile_size=32)
    assert (found.labels, found.boxes.round().tolist()) == (["red tomato"], [list(speck[0])])


def test_labels_are_the_prompts_of_a_request_that_names_none(client):
    assert client.detect("ensemble", PICTURE).labels == ["leaf", "sky"]


def test_each_camera_is_tracked_with_its_own_prompts_and_the_models_threshold(client, tmp_path):
    clip = str(tmp_path / "clip.mp4")
    with av.open(clip, "w") as file:
        stream = file.add_stream("libx264", 10, width=128, height=128)
        for frame in [av.VideoFrame.from_ndarray(blob_picture(128, 128, RED, (GREEN[0], (0, 0, 76))))] * 4:
            file.mux(stream.encode(frame.reformat(format="yuv420p")))
        file.mux(stream.encode())
    cameras = {"a": Camera(clip, classes="hat,tomato"), "b": Camera(clip, classes="sky")}
    last = {frame.source: frame.detections for frame in client.detect_video("fused", cameras, track=True)}
    assert {name: found.labels for name, found in last.items()} == {"a": ["tomato"], "b": ["sky"]}
    assert all(found.track_ids.all() for found in last.values())
    with pytest.raises(InvalidInputError, match="give 1 to"):
        list(client.detect_video("fused", clip))


def test_live_cameras_are_labelled_with_their_own_prompts(client, tmp_path):
    with relay(tmp_path) as camera_of, camera_of("rtsp") as camera:
        camera.scene = lambda _: [RED]
        wait_until_playing(camera.url)
        cameras, labels = {word: Camera(camera.url, classes=word) for word in ("red", "tomato")}, {}
        with client.detect_video("fused", cameras) as run:
            for frame in run:
                if frame.detections:
                    (labels[frame.source],) = frame.detections.labels
                if len(labels) == len(cameras):
                    break
    assert labels == {"red": "red", "tomato": "tomato"}


def test_words_label_a_dataset_whose_own_names_then_score_the_model(server, boxwright, tmp_path):
    cv2.imwrite(str(tmp_path / "blobs.png"), PICTURE[..., ::-1])
    url = f"--url={server.grpc_url}"
    saved = boxwright("detect", "fused", "blobs.png", url, "--classes=leaf,红色", "--save=coco", "-o", "set")
    assert saved.status == 0, saved.err
    dataset = json.loads((tmp_path / "set/annotations.json").read_bytes())
    assert [each["name"] for each in dataset["categories"]] == ["leaf", "红色"]
    assert [each["category_id"] for each in dataset["annotations"]] == [2, 1]
    scored = boxwright("eval", "fused", url, "--images=set/images", "--annotations=set/annotations.json")
    assert scored.status == 0 and "1.000" in scored.out, scored


def test_the_health_check_brings_a_prompt(server):
    probe = HealthProbe(server.http_url, 60)
    assert probe.check("fused") == "answers"
    probe.close()


@pytest.mark.parametrize(
    ("model", "classes", "message"),
    [
        ("fused", None, f"give 1 to {MOST_PROMPTS} prompts"),
        ("fused", "1,2,3,4,5,6,7", f"7 prompts, and this model's limit is {MOST_PROMPTS}"),
        *((model, "red,b c d e f", f"has 5 tokens, and the limit is {MOST_TOKENS}") for model in LAYOUTS),
        ("fused", "x" * 301, "301 characters, and the limit is 300"),
        ("fused", "red,sky,red", "'red' is given 2 times"),
        ("fused", 'red," "', "must be some words"),
    ],
)
def test_a_refusal_states_the_limit(server, model, classes, message):
    with pytest.raises(InferenceServerException, match=message) as refused:
        infer(server, model, [PICTURE], **({"classes": classes} if classes else {}))
    assert "INVALID_ARGUMENT" in refused.value.status()
