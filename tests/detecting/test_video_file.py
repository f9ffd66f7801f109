import multiprocessing
import os
from functools import partial

import av
import numpy as np
import pytest

from boxwright_client import BoxwrightError
from boxwright_tools.detecting.video.video_file import VideoFile
from tests.video.clips import ORANGE, frames_of

GREEN = (20, 200, 40)


@pytest.mark.parametrize("name", ["a.mp4", "a.webm", "a.avi"])
def test_odd_sides_and_a_change_of_size_keep_the_picture_and_its_colours(tmp_path, name):
    video = VideoFile(tmp_path / name, 25, is_live=False)
    for time, size in enumerate([(63, 127), (32, 32)]):
        video.write(np.full((*size, 3), ORANGE, np.uint8), time)
    video.close()
    first, second = frames_of(tmp_path / name)
    assert first.shape == second.shape == (64, 128, 3)
    assert np.abs(first - np.array(ORANGE)).max() < 6
    assert second[32, 64] == pytest.approx(ORANGE, abs=6) and second[:, :24].max() < 12


def stripe(row, pixels, to_channels):
    pixels[row : row + 8] = to_channels(GREEN)


def stripe_in_a_process(row, pixels, to_channels):
    assert multiprocessing.parent_process()
    stripe(row, pixels, to_channels)


def stripe_that_kills_a_process(row, pixels, to_channels):
    if row == 16 and multiprocessing.parent_process():
        os._exit(1)
    stripe(row, pixels, to_channels)


def decoded(colorspace, pixel_format="yuv420p"):
    """Its rows are padded."""
    frame = av.VideoFrame.from_ndarray(np.full((64, 100, 3), ORANGE, np.uint8), format="rgb24")
    frame = frame.reformat(format=pixel_format, dst_colorspace=colorspace, dst_color_range="MPEG")
    frame.colorspace = {"ITU709": 1, "ITU601": 6}[colorspace]
    return frame


@pytest.mark.parametrize(
    ("name", "first", "paint", "processes"),
    [
        ("a.mp4", "ITU601", stripe_in_a_process, 2),
        ("a.mp4", "ITU709", stripe_that_kills_a_process, 2),
        ("a.webm", "ITU601", stripe, 0),
        ("a.avi", "ITU709", stripe, 0),
    ],
)
def test_frames_of_every_form_are_painted_in_order_and_in_true_colours(
    tmp_path, name, first, paint, processes
):
    frames = [decoded(first), decoded("ITU601"), decoded("ITU709"), decoded("ITU709", "yuv444p")]
    frames += [np.full((64, 100, 3), ORANGE, np.uint8), frames[0]]
    video = VideoFile(tmp_path / name, 25, is_live=False, processes=processes)
    for number, frame in enumerate(frames):
        video.write(frame, number / 25, partial(paint, 8 * number))
    video.close()
    written = np.array([pixels[4::8, 50] for pixels in frames_of(tmp_path / name)], int)
    assert np.abs(written - np.where(np.eye(6, 8)[..., None], GREEN, ORANGE)).max() < 12


def test_a_frame_that_cannot_be_painted_raises_its_own_error(tmp_path):
    video = VideoFile(tmp_path / "a.mp4", 25, is_live=False, processes=2)
    video.write(decoded("ITU709"), 0, partial(stripe, "top"))
    with pytest.raises(TypeError, match="concatenate"):
        video.close()


def test_a_recording_whose_last_fragment_does_not_fit_says_so(tmp_path):
    (tmp_path / "a.mp4").symlink_to("/dev/full")
    video = VideoFile(tmp_path / "a.mp4", 5, is_live=True)
    video.write(np.zeros((32, 32, 3), np.uint8), 0)
    with pytest.raises(BoxwrightError, match=r"cannot write .*a\.mp4: No space left"):
        video.close()


def test_a_live_recording_plays_before_it_is_closed(tmp_path):
    video, random = VideoFile(tmp_path / "a.mp4", 5, is_live=True), np.random.default_rng(0)
    for number in range(120):
        video.write(random.integers(256, size=(128, 128, 3), dtype=np.uint8), number / 5)
    assert next(frames_of(tmp_path / "a.mp4")).shape == (128, 128, 3)
    video.close()
