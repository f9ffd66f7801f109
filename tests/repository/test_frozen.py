"""Repositories that earlier releases wrote. Never write them again: today's code must serve them as they are.

Each has the models `ensemble` and `fused`, made from `blob_detector` with masks. In `format-1-stages` they
have a 32x32 network, `CORNER_POINTS`, a video model, and the shade classifier for red and green objects.
"""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxwright_client import Client
from boxwright_tools.repository import open_model, publish
from boxwright_tools.repository.changes import use_version
from boxwright_tools.server.supervisor import running_server
from tests.support.field_graphs import SHADES
from tests.support.graphs import blob_picture
from tests.support.server import infer
from tests.support.waiting import wait_until
from tests.video.clips import box_of, write_clip
from tests.video.watching import metric

HERE = Path(__file__).parent
LAYOUTS = ("ensemble", "fused")
FORMS = ["cpu", "gpu on the cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
RED_BOX = [16, 8, 48, 40]
PICTURE = blob_picture(64, 128, (RED_BOX, (255, 0, 0)))

in_both_layouts = pytest.mark.parametrize("model", LAYOUTS)


def change_times(repo):
    return {path: path.stat().st_mtime_ns for path in [repo, *repo.rglob("*")]}


def move_to_the_cpu(repo):
    """Lets a machine with no GPU try a GPU repository's configs. It also starts fewer instances."""
    for path in [*repo.rglob("config.pbtxt"), *repo.rglob("manifest.json")]:
        text = path.read_text().replace("KIND_GPU", "KIND_CPU").replace('"device": "gpu"', '"device": "cpu"')
        path.write_text(re.sub(r"count: \d+", "count: 1", text))


@contextmanager
def serving_unchanged(name, form, folder):
    """Serves a moved, read-only copy, and fails if anything is written to it."""
    repo = shutil.copytree(HERE / (name if form == "cpu" else f"{name}-gpu"), folder / "moved 仓库")
    if form == "gpu on the cpu":
        move_to_the_cpu(repo)
    for path in change_times(repo):
        path.chmod(0o555)
    before = change_times(repo)  # root may write anyway, so the modes alone prove nothing
    with running_server(repo, drain=False) as server:
        yield server
    assert change_times(repo) == before


@pytest.mark.parametrize("form", FORMS)
def test_the_first_repositories_serve_in_both_layouts(tmp_path, form):
    with serving_unchanged("format-1", form, tmp_path) as server:
        for model in LAYOUTS:
            assert infer(server, model, [PICTURE], classes="blue")["num_dets"].item() == 0
            for tile_size in (0, 64):
                if tile_size and (form, model) == ("cpu", "ensemble"):
                    with pytest.raises(InferenceServerException, match="build the model again"):
                        infer(server, model, [PICTURE], tile_size=tile_size)
                else:
                    found = infer(server, model, [PICTURE], tile_size=tile_size)
                    assert (found["det_boxes"].tolist(), found["det_masks"].shape) == ([[RED_BOX]], (1, 1))


@pytest.mark.parametrize("name", ["format-1", "format-1-stages"])
def test_a_frozen_repository_takes_new_versions(tmp_path, name):
    repo = shutil.copytree(HERE / name, tmp_path / "repo")
    assert publish(repo, "ensemble", open_model(repo, "fused")) == 2
    use_version(repo, "ensemble", 1)
    assert (repo / "ensemble_v1_engine/1/model.onnx").is_file()


@pytest.fixture(scope="module", params=FORMS)
def stages_server(request, tmp_path_factory):
    with serving_unchanged("format-1-stages", request.param, tmp_path_factory.mktemp("frozen")) as server:
        yield server


@pytest.fixture
def client(stages_server):
    with Client(stages_server.grpc_url) as connected:
        yield connected


@in_both_layouts
def test_a_picture_gets_its_boxes_masks_points_and_second_classes(client, model):
    boxes = [RED_BOX, [56, 8, 80, 40], [88, 16, 120, 56]]
    picture = blob_picture(64, 128, *zip(boxes, [(204, 0, 0), (0, 0, 153), (0, 102, 0)], strict=True))
    found = client.detect(model, picture)
    assert found.labels == ["red", "blue", "green"]
    assert found.boxes.tolist() == found.keypoints[..., :2].reshape(3, 4).tolist() == boxes
    assert found.scores == pytest.approx([0.8, 0.6, 0.4], abs=0.01)
    assert [found.masks[row][24, [32, 68, 104]].tolist() for row in range(3)] == np.eye(
        3, dtype=bool
    ).tolist()
    assert found.second_labels == [SHADES[1], "", SHADES[0]]
    assert found.second_scores == pytest.approx([0.8, 0, 0.6], abs=0.01)


@in_both_layouts
def test_tiles_find_what_the_whole_picture_hides(client, model):
    speck = [400, 8, 403, 11]
    picture = blob_picture(128, 512, (speck, (204, 0, 0)))
    assert len(client.detect(model, picture)) == 0
    found = client.detect(model, picture, tile_size=32)
    assert (found.boxes.tolist(), found.second_labels) == ([speck], [SHADES[1]])
    assert np.array_equal(found.masks[0], picture[..., 0] == 204)


@in_both_layouts
def test_the_video_model_decodes_and_answers_every_frame(stages_server, client, model, tmp_path):
    frames = list(client.detect_video(model, write_clip(tmp_path / "clip.mp4", 12)))
    assert [frame.detections.boxes.tolist() for frame in frames] == [[box_of(number)] for number in range(12)]
    assert [frame.detections.second_labels for frame in frames] == [[SHADES[1]]] * 12
    # A client that found no video model would have decoded the frames itself, and got the same answers.
    wait_until(lambda: metric(stages_server, "video_frames_total", model) == 12)
