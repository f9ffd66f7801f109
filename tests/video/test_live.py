"""Live sources, over each protocol."""

import time
import traceback
from contextlib import ExitStack

import pytest

from boxwright_client import InvalidInputError
from tests.clients.scenes import free_port
from tests.support.waiting import wait_until
from tests.video import cameras
from tests.video.cameras import PASSWORD, USER
from tests.video.clips import RATE, number_in, write_clip
from tests.video.watching import assert_rising, watching


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    with cameras.relay(tmp_path_factory.mktemp("relay")) as camera_of:
        yield camera_of


def assert_timed_by_the_camera(frames, tolerance_s):
    """The first frames of a stream come in a rush, or without times."""
    first, *later = frames[-15:]
    for frame in later:
        elapsed = (number_in(frame.detections) - number_in(first.detections)) % 400
        assert frame.index - first.index == elapsed
        assert frame.time - first.time == pytest.approx(elapsed / RATE, abs=tolerance_s)


def test_rtsp_and_rtmp_cameras_side_by_side(grpc_client, relayed):
    forms = {
        "h264": ("rtsp", {}),
        "hevc": ("rtsp", {"codec": "libx265"}),
        "b-frames": ("rtsp", {"b_frames": 2}),
        "rtmp": ("rtmp", {}),
    }
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(relayed(scheme, **form)).url for name, (scheme, form) in forms.items()
        }
        with watching(grpc_client, "blobs", urls) as seen:
            wait_until(lambda: all(each.frames > 40 for each in seen.run.statistics.values()))
    for name, statistics in seen.run.statistics.items():
        frames = [frame for frame in seen.frames if frame.source == name]
        assert_rising(frames)
        assert_timed_by_the_camera(frames, 0.002)
        if name == "b-frames":  # its first packet has no time of its own
            assert_timed_by_the_camera(frames[:10], 0.01)
        assert (statistics.is_live, statistics.damaged, statistics.reconnects) == (True, 0, 0)


def test_hls_comes_in_bursts(grpc_client, tmp_path):
    with cameras.hls_camera(tmp_path) as camera, watching(grpc_client, "blobs", {"hls": camera.url}) as seen:
        seen.more("hls", 35)
    assert_timed_by_the_camera(seen.frames, 0.002)
    assert seen.run.statistics["hls"].is_live


def test_a_file_over_http_is_read_whole_and_ends(grpc_client, tmp_path):
    write_clip(tmp_path / "clip.mp4", 40, muxer={"movflags": "faststart"})
    with cameras.file_server(tmp_path) as address:
        frames = list(grpc_client.detect_video("blobs", f"http://{address}/clip.mp4?token=abc"))
    assert [number_in(frame.detections) for frame in frames] == list(range(40))
    assert frames[0].source == f"http://{address}/clip.mp4"


def test_a_camera_that_stops_is_opened_again_and_disturbs_no_other(client):
    with cameras.mjpeg_camera() as shaky, cameras.mjpeg_camera() as steady:
        dead = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{free_port()}/live"
        with watching(
            client, "blobs", {"shaky": shaky.url, "steady": steady.url, "dead": dead}, track=True
        ) as seen:
            seen.more("shaky", 5)
            shaky.is_off = True
            wait_until(lambda: any(name == "shaky" for name, _ in seen.problems))
            seen.more("steady")
            shaky.is_off = False
            seen.more("shaky", 5)
    assert {name: each.reconnects for name, each in seen.run.statistics.items()} == {
        "shaky": 1,
        "steady": 0,
        "dead": 0,
    }
    assert_rising([frame for frame in seen.frames if frame.source == "shaky"])
    # However often it is tried, the same problem is reported once.
    assert [str(error) for name, error in seen.problems if name == "dead"] == [
        "cannot open it: check that it is on, and any password (Connection refused)"
    ]


def test_a_slow_caller_gets_current_frames_and_the_rest_are_counted(client):
    with cameras.mjpeg_camera() as camera, client.detect_video("blobs", {"door": camera.url}) as run:
        statistics = run.statistics["door"]
        while statistics.dropped < 50:
            time.sleep(0.2)
            frame = next(run)
        # Had it kept every frame, it would be as far behind as the dropped frames last.
        assert camera.age_of(number_in(frame.detections)) < statistics.dropped / RATE
    assert statistics.frames + statistics.dropped == frame.index + 1


def test_cameras_are_added_and_removed_while_it_runs(grpc_client):
    with cameras.mjpeg_camera() as camera, watching(grpc_client, "blobs", {"door": camera.url}) as seen:
        seen.more("door", 2)
        seen.run.add("yard", camera.url)
        seen.run.remove("door")
        seen.more("yard", 2)
        removed_at = len(seen.frames)
        seen.more("yard", 5)
    assert {frame.source for frame in seen.frames[removed_at:]} == {"yard"}
    assert seen.run.statistics["door"].has_ended and not seen.problems


@pytest.mark.parametrize("password", ["wr0ng-pw", "wr0ng@pw", "wr0ng%2Fpw"])
def test_no_message_has_the_password(grpc_client, capfd, password):
    with (
        cameras.mjpeg_camera() as camera,
        pytest.raises(InvalidInputError, match="401 Unauthorized") as raised,
    ):
        next(grpc_client.detect_video("blobs", camera.url.replace(PASSWORD, password)))
    assert str(raised.value).startswith(camera.url.replace(f"{USER}:{PASSWORD}@", "") + ": cannot open it")
    assert "wr0ng" not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])


def test_a_webcam_that_is_not_there_says_so(grpc_client):
    with pytest.raises(InvalidInputError, match="camera 987: cannot open it"):
        next(grpc_client.detect_video("blobs", 987))
