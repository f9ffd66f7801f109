import numpy as np
import pytest

from boxwright_client import BoxwrightError
from boxwright_tools.detecting.video.video_file import VideoFile
from tests.video.clips import ORANGE, frames_of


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
