import json

import av
import numpy as np
import pytest
from PIL import Image

from boxwright_client import Detections, Masks, VideoFrame, rle
from boxwright_tools.detecting.blurring import VideoBlur, blur
from boxwright_tools.detecting.video.video_file import VideoFile
from tests.clients.scenes import BLUE, RED
from tests.support.graphs import blob_picture

NOISE = np.random.default_rng(0).integers(0, 256, (128, 400, 3), np.uint8)


def found_at(*boxes, **fields):
    count = len(boxes)
    columns = np.float32(boxes).reshape(-1, 4), np.ones(count, np.float32), np.zeros(count, np.int32)
    return Detections(*columns, ["a"] * count, NOISE.shape[:2], **fields)


def striped():
    """A red and a blue object, each with fine stripes."""
    picture = blob_picture(128, 128, ((8, 8, 40, 40), RED), ((80, 80, 112, 112), BLUE))
    picture[10:38:4, 8:40] = picture[82:110:4, 80:112] = 0
    return picture


def has_detail(pixels):
    return np.abs(np.diff(pixels.astype(int), axis=0)).max() > 40


@pytest.mark.parametrize("words", [["-o", "out/images/a.png"], ["--save", "yolo", "-o", "out"]])
def test_only_the_named_objects_change(boxwright, tmp_path, words):
    Image.fromarray(striped()).save(tmp_path / "a.png")
    assert boxwright("detect", "blobs", "a.png", "--blur", "red", *words).returncode == 0
    saved = np.asarray(Image.open(tmp_path / "out/images/a.png"))
    assert not has_detail(saved[8:40, 8:40]) and (saved[64:] == striped()[64:]).all()


def test_every_frame_of_a_video_is_blurred_and_saved(boxwright, tmp_path):
    video = VideoFile(tmp_path / "a.mp4", 10, is_live=False)
    for number in range(5):
        video.write(striped(), number / 10)
    video.close()
    assert boxwright("detect", "blobs", "a.mp4", "--blur", "red", "--track", "-o", "b.mp4").returncode == 0
    assert (
        boxwright("detect", "blobs", "a.mp4", "--blur", "red", "--save", "coco", "-o", "out").returncode == 0
    )
    with av.open(str(tmp_path / "b.mp4")) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    images = json.loads((tmp_path / "out/annotations.json").read_text())["images"]
    frames += [np.asarray(Image.open(tmp_path / "out/images" / image["file_name"])) for image in images]
    assert [(has_detail(each[10:38, 10:38]), has_detail(each[82:110, 82:110])) for each in frames] == [
        (False, True)
    ] * 10


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--blur", "rde", "-o", "out"], "nearest"),
        (["--blur", "red", "--classes", "blue", "-o", "out"], "leaves out red"),
        (["--blur", "", "-o", "out"], "--blur"),
        (["--blur", "red"], "-o"),
    ],
)
def test_what_would_hide_nothing_is_refused(boxwright, tmp_path, words, cause):
    Image.fromarray(striped()).save(tmp_path / "a.png")
    result = boxwright("detect", "blobs", "a.png", *words)
    assert result.returncode == 2 and cause in result.stderr and not (tmp_path / "out").exists()


def test_a_mask_is_hidden_and_the_rest_of_its_box_is_not():
    mask, pixels = np.zeros(NOISE.shape[:2], bool), NOISE.copy()
    mask[0:100, 10:30] = mask[80:100, 10:110] = True
    blur(pixels, found_at([10, 0, 110, 100], masks=Masks([rle.encode(mask)], mask.shape)), {0})
    assert not has_detail(pixels[:100, 10:30]) and not has_detail(pixels[80:100, 10:110])
    assert (pixels[:60, 50:] == NOISE[:60, 50:]).all()


@pytest.mark.parametrize("missed", [(0, 1), (4, 5), (8, 9), (2, 4, 5, 7)])
def test_a_quick_object_stays_hidden_in_frames_that_miss_it(missed):
    boxes, hider, frames = [[10 + 35 * n, 20, 40 + 35 * n, 50] for n in range(10)], VideoBlur({0}), []
    for number, box in enumerate(boxes):
        found = found_at() if number in missed else found_at(box)
        frames += hider.add(VideoFrame("", number, 0, found, NOISE.copy()))
    for (frame, hidden), (left, top, right, bottom) in zip([*frames, *hider.finish()], boxes, strict=True):
        hidden.hide(frame.pixels)
        assert not has_detail(frame.pixels[top:bottom, left:right])
        assert (frame.pixels[100:] == NOISE[100:]).all()
