import json
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest

from boxwright_client import InvalidInputError
from boxwright_tools.detecting.inputs import find_sources
from boxwright_tools.detecting.video import Video
from tests.clients.scenes import free_port
from tests.detecting.videos import read_video, rtsp_camera, write_video


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    path = tmp_path_factory.mktemp("camera") / "stream.ts"
    write_video(path, 400, "mpg2")
    return path.read_bytes()


def test_a_slow_reader_gets_the_newest_frame_and_drops_the_rest(stream):
    numbers = []
    with rtsp_camera(stream, seconds=2) as address:
        (source,), _ = find_sources([f"rtsp://{address}/live"])
        with closing(Video(source)) as video, pytest.raises(InvalidInputError, match="stopped sending"):
            for frame in video.newest_frames():
                numbers.append(frame.number)
                time.sleep(0.1)
    assert numbers == sorted(set(numbers))
    assert len(numbers) < 200 and numbers[-1] > 350


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_ending_a_stream_leaves_a_playable_video_and_shows_no_password(server, stream, tmp_path, ending):
    with rtsp_camera(stream, seconds=16) as address:
        words = ["blobs", f"rtsp://admin:secret@{address}/live", "--json", "-o", tmp_path / "out.mp4"]
        detect = [sys.executable, "-m", "boxwright_tools", "detect", "--url", server.grpc_url, *words]
        # A suite run as a shell's background job would pass on its ignoring of SIGINT.
        command = ["env", "--default-signal=INT", *detect]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            results = [json.loads(process.stdout.readline()) for _ in range(5)]
            process.send_signal(ending)
            try:
                assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
            finally:
                process.kill()
    assert {result["source"] for result in results} == {f"rtsp://{address}/live"}
    assert all(result["detections"][0]["label"] == "red" for result in results)
    assert len(read_video(tmp_path / "out.mp4")[0]) > results[-2]["frame"]


def test_a_stream_that_is_off_gets_one_line(server):
    address = f"127.0.0.1:{free_port()}"
    words = ["detect", "--url", server.grpc_url, "blobs", f"rtsp://admin:secret@{address}"]
    result = subprocess.run([sys.executable, "-m", "boxwright_tools", *words], capture_output=True, text=True)
    assert result.returncode == 1
    assert (
        result.stderr == f"error: rtsp://{address}: cannot open it: check that it is on, and any password\n"
    )


def test_a_number_or_device_names_a_camera():
    sources, problems = find_sources(["0", "/dev/video2"])
    assert (sources, problems) == ([("live", 0, "camera 0"), ("live", 2, "camera 2")], [])
