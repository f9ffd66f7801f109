"""The frozen repository of format 2. Never write it again: today's code must serve it as it is.

`ensemble` and `fused` take the left and the right half of a square picture for two cars. In those, `part` is
`blob_detector` with masks. Its red and green objects get the shade classifier, with no name. Its blue ones
get `number`, which is `reader_export` with the alphabet "_A京". Cars get `look`, which is `embedding_export`,
and `tags`, which is `classifier_export` with several labels. The model `reader` is that reader by itself.
"""

import numpy as np
import pytest

from boxwright_client import Client
from tests.repository.test_frozen import in_both_layouts, serving_unchanged
from tests.support.answer_exports import strip
from tests.support.field_graphs import SHADES
from tests.support.graphs import blob_picture
from tests.video.clips import write_clip

RED, BLUE = [16, 16, 48, 40], [80, 64, 112, 96]
PICTURE = blob_picture(128, 128, (RED, (204, 0, 0)), (BLUE, (0, 0, 250)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_unchanged("format-2", "cpu", tmp_path_factory.mktemp("frozen")) as running:
        yield running


@in_both_layouts
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_every_kind_of_stage_answers_in_one_request(server, protocol, model):
    with Client(server.grpc_url if protocol == "grpc" else f"http://{server.http_url}") as client:
        found, empty = client.detect_many(model, [PICTURE, blob_picture(64, 64)])
        nothing = client.detect(model, PICTURE, classes="green")

    assert (found.labels, found.parents.tolist()) == (["car", "car", "blue", "red"], [-1, -1, 1, 0])
    assert found.boxes[2:].tolist() == [BLUE, RED]
    assert np.array_equal(found.masks[3], PICTURE[..., 0] == 204)
    assert found.second_labels == ["", "", "", SHADES[1]]
    assert found.stages["number"].texts == ["", "", "京" * 8, ""]
    assert np.linalg.norm(found.stages["look"].vectors, axis=1) == pytest.approx([1, 1, 0, 0])
    assert [len(labels) for labels in found.stages["tags"].labels] == [3, 3, 0, 0]
    assert (empty.labels, empty.to_dicts()[0]["number"], nothing.to_dicts()) == (["car", "car"], None, [])


def test_a_reader_is_a_model_by_itself(server):
    with Client(server.grpc_url) as client:
        found = client.detect("reader", strip([0, 0, 2, 0, 2, 2, 2, 0]))
    assert (found.to_dicts()[0]["text"]["text"], found.from_classifier) == ("京" * 4, True)
    assert "京京京京 1.00" in repr(found)


def test_the_frames_of_a_video_have_every_answer(server, tmp_path):
    with Client(server.grpc_url) as client:
        *_, last = client.detect_video("ensemble", write_clip(tmp_path / "clip.mp4", 6), track=True)
    objects = last.detections.to_dicts()
    assert {"parent", "second", "number", "look", "tags", "track_id"} <= objects[0].keys()
    assert [each["second"]["label"] for each in objects if each["label"] == "red"] == [SHADES[1]]
