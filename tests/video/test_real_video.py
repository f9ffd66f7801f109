"""A real detector on video made from real photographs, and the files that once gave wrong results."""

import numpy as np
import pytest

from benchmarks.footage import busiest, panning
from boxwright_client import Client, InvalidInputError
from boxwright_tools.building import sources
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.datasets.image_files import list_images
from tests.support.server import serving, with_serving
from tests.video.clips import frames_of, write_clip

FRAMES = 20
_X264 = {"options": {"crf": "23", "preset": "veryfast"}}
_X265 = {
    "codec": "libx265",
    "options": {"crf": "25", "preset": "ultrafast"},
    "b_frames": 3,
    "matrix": "ITU709",
}
FORMS = {
    "b-frames, BT.601": _X264 | {"b_frames": 3},
    "BT.709": _X264 | {"matrix": "ITU709"},
    "full range": _X264 | {"matrix": "ITU709", "full_range": True},
    "HEVC": _X265,
    "HEVC, 10 bits": _X265 | {"pixel_format": "yuv420p10le"},
    "rotation": _X264 | {"rotation": 90},
    "change of size": _X264 | {"b_frames": 2},
}


@pytest.mark.parametrize(
    ("name", "frames", "is_cut"),
    [
        ("av1.mp4", 20, False),
        ("hevc-10-bit.MOV", 20, False),
        ("rotated.mp4", 3, False),
        ("whole.mkv", 60, False),
        ("variable-rate.mkv", 60, False),
        ("cut-in-half.mkv", 30, True),
        ("cut-in-half.webm", 15, True),
        ("cut-at-95-percent.mp4", 55, True),
    ],
)
def test_the_frames_that_exist_are_read(data_dir, grpc_client, name, frames, is_cut):
    problems = []
    run = grpc_client.detect_video(
        "blobs", data_dir / "faults" / name, on_problem=lambda _, each: problems.append(each)
    )
    assert [frame.index for frame in run] == list(range(frames))
    assert bool(problems) == is_cut
    assert all(isinstance(last, InvalidInputError) and "cut short" in str(last) for last in problems[-1:])


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def yolo(request, data_dir, tmp_path_factory):
    prepared = sources.prepare(str(data_dir / "models/yolov8n.onnx"), SourceOptions())
    models = {"yolo": with_serving(prepared, device=request.param, max_batch=8)}
    with serving(tmp_path_factory.mktemp("yolo"), models) as server, Client(server.grpc_url) as client:
        yield client, busiest(client, "yolo", list_images(data_dir / "coco/val")[:40])


def has_match(found, others):
    ours, theirs = found.boxes[:, None], others.boxes[None]
    shared = (np.minimum(ours, theirs)[..., 2:] - np.maximum(ours, theirs)[..., :2]).clip(0).prod(axis=2)
    areas = (ours[..., 2:] - ours[..., :2]).prod(axis=2) + (theirs[..., 2:] - theirs[..., :2]).prod(axis=2)
    return ((shared >= 0.9 * (areas - shared)) & (found.class_ids[:, None] == others.class_ids)).any(axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_videos_detections_match_those_of_its_frames_as_pictures(yolo, tmp_path, form):
    client, photos = yolo
    if form == "change of size":
        parts = [panning(photos, FRAMES // 2, *size) for size in [(720, 1280), (1080, 1920)]]
        path = tmp_path / "joined.ts"
        path.write_bytes(
            b"".join(write_clip(tmp_path / "part.ts", each, **FORMS[form]).read_bytes() for each in parts)
        )
    else:
        turns = -FORMS[form].get("rotation", 0) // 90
        stored = (np.ascontiguousarray(np.rot90(each, turns)) for each in panning(photos, FRAMES))
        path = write_clip(tmp_path / "clip.mp4", stored, **FORMS[form])
    frames = list(client.detect_video("yolo", path, score_threshold=0.5))
    assert [frame.index for frame in frames] == list(range(FRAMES))
    pairs = zip(frames, client.detect_many("yolo", frames_of(path)), strict=True)
    matches = np.concatenate([has_match(frame.detections, expected) for frame, expected in pairs])
    print(f"{form}: {matches.sum()} of {len(matches)}")
    assert len(matches) >= 10 * FRAMES and matches.mean() >= 0.97
