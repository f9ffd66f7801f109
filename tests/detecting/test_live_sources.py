import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from boxwright_tools.detecting.inputs import find_sources
from tests.clients.scenes import free_port
from tests.detecting.files import lines, times_of
from tests.support.waiting import wait_until
from tests.video.cameras import PASSWORD, mjpeg_camera, relay
from tests.video.clips import write_clip


@contextmanager
def detecting(server, folder, *words, stderr=None):
    """The command in the background, with its output in files."""
    detect = [sys.executable, "-m", "boxwright_tools", "detect", "--url", server.grpc_url, "blobs", "--json"]
    out, err = folder / "stdout", folder / "stderr"
    # A suite run as a shell's background job would pass on its ignoring of SIGINT.
    command = ["env", "--default-signal=INT,HUP", f"PASSWORD={PASSWORD}", *detect, *words]
    with out.open("w") as stdout, err.open("w") as said:
        process = subprocess.Popen(
            command, cwd=folder, stdout=stdout, stderr=stderr or said, start_new_session=True
        )

    def frames(name=None):
        return [each for each in lines(out.read_text().rpartition("\n")[0]) if name in (None, each["source"])]

    def until(condition):
        wait_until(lambda: condition() or process.poll() is not None)
        assert process.poll() is None, err.read_text()

    def more(name=None):
        count = len(frames(name))
        until(lambda: len(frames(name)) > count + 8)

    def end(ending=signal.SIGINT):
        os.killpg(process.pid, ending)
        return process.wait(60)

    try:
        yield SimpleNamespace(
            process=process, frames=frames, until=until, more=more, end=end, said=err.read_text
        )
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_ending_a_stream_leaves_a_playable_video_and_shows_no_password(server, tmp_path, ending):
    with relay(tmp_path) as camera_of, camera_of("rtsp") as camera:
        wait_until(lambda: camera.number > 25)
        with detecting(server, tmp_path, camera.url, "-o", "out.mp4") as run:
            run.more()
            assert run.end(ending) == 0
    name, frames = f"rtsp://{camera.url.partition('@')[2]}", run.frames()
    assert {each["source"] for each in frames} == {name}
    assert all(each["detections"][0]["label"] == "red" for each in frames)
    assert run.said().startswith(f"{name}: {len(frames)} frames") and run.said().count("\n") == 2
    times = [each["time"] - frames[0]["time"] for each in frames]
    assert times_of(tmp_path / "out.mp4") == pytest.approx(times, abs=0.01)


@pytest.mark.parametrize("processes", [pytest.param("1", marks=pytest.mark.slow), "2"])
def test_cameras_come_and_go_while_counts_carry_on(server, tmp_path, processes):
    file, summary = tmp_path / "cameras.yaml", tmp_path / "summary.json"
    words = ["--sources", file, "--line", "gate=62,0,62,99", "--summary", summary, "--events", "events.jsonl"]
    with mjpeg_camera() as door, mjpeg_camera() as yard:
        door_text = f"door:\n  url: {door.url.replace(PASSWORD, '${PASSWORD}')}\n"
        off_text = f"off: rtsp://me:{PASSWORD}@127.0.0.1:{free_port()}\n"
        file.write_text(door_text + off_text)
        with detecting(server, tmp_path, *words, "-o", "videos", "--processes", processes) as run:
            run.until(lambda: summary.exists() and '"red"' in summary.read_text())

            file.write_text(f"{door_text}../yard: '{yard.url}")
            run.until(lambda: "nothing is changed" in run.said())
            file.write_text(f"{door_text}../yard: '{yard.url}'")
            run.more("../yard")

            door.is_off = True
            run.until(lambda: "warning: door" in run.said())
            run.more("../yard")
            door.is_off = False
            run.more("door")

            file.write_text(f"../yard: {yard.url}")
            run.until(lambda: "door: removed" in run.said())
            file.write_text(f"{door_text}../yard: {yard.url}")
            run.until(lambda: "door: added" in run.said())
            run.more("door")
            assert run.end() == 0
    counts, events = json.loads(summary.read_text()), lines((tmp_path / "events.jsonl").read_text())
    assert (counts["off"]["frames"], counts["../yard"]["reconnects"]) == (0, 0) and counts["door"][
        "reconnects"
    ]
    for name in ("door", "../yard"):
        frames = run.frames(name)
        assert [each["frame"] for each in frames] == sorted({each["frame"] for each in frames})
        ids = {each["track_id"] for frame in frames for each in frame["detections"]} - {0}
        assert (counts[name]["frames"], counts[name]["tracks"]) == (len(frames), {"red": len(ids)})
        forward = sum(each["source"] == name and each["direction"] == "forward" for each in events)
        assert counts[name]["lines"]["gate"]["forward"] == {"red": forward}
    videos = {path.name: len(times_of(path)) for path in (tmp_path / "videos").iterdir()}
    assert videos.pop("yard.mp4") == counts["../yard"]["frames"]
    assert videos.pop("door.mp4") + videos.pop("door-2.mp4") == counts["door"]["frames"] and not videos
    assert PASSWORD not in "".join(map(str, (run.said(), run.frames(), counts, events)))


def workers_of(run):
    return [
        each
        for each in psutil.Process(run.process.pid).children()
        if "--multiprocessing-fork" in each.cmdline()
    ]


def test_no_worker_outlives_a_killed_command(server, tmp_path):
    with (
        mjpeg_camera() as camera,
        detecting(server, tmp_path, camera.url, camera.url, "--processes", "2") as run,
    ):
        run.more()
        (worker,) = workers_of(run)
        run.process.kill()
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_a_restart_keeps_what_the_last_run_wrote_and_events_outlast_logrotate(server, tmp_path):
    events, moved, summary = tmp_path / "e.jsonl", tmp_path / "e.jsonl.1", tmp_path / "s.json"
    events.write_text('{"earlier": 1}\n{"cut sho')
    events.chmod(0o600)
    summary.write_text('{"door": {"frames": 7}}')
    (tmp_path / "out").mkdir()
    (tmp_path / "out/door.mp4").write_text("earlier")
    gates = [f"--line={x}={x},0,{x},99" for x in range(20, 110, 15)]
    words = ["--sources", "s.yaml", *gates, "--events", events, "--summary", summary, "-o", "out"]
    with mjpeg_camera() as camera:
        (tmp_path / "s.yaml").write_text(f"door: {camera.url}")
        with detecting(server, tmp_path, *words, "--processes", "2") as run:
            run.until(lambda: "cross" in events.read_text())
            events.rename(moved)
            os.killpg(run.process.pid, signal.SIGHUP)
            run.until(lambda: events.exists() and events.read_text())
            rotated = events.read_text()
            os.truncate(events, 0)
            run.until(events.read_text)
            assert run.end() == 0
    first, cut, rest = moved.read_text().split("\n", 2)
    assert (first, cut) == ('{"earlier": 1}', '{"cut sho') and events.stat().st_mode & 0o777 == 0o600
    assert {each["event"] for each in lines(rest + rotated + events.read_text())} == {"cross"}
    assert (tmp_path / "out/door.mp4").read_text() == "earlier"
    assert (tmp_path / "s-2.json").read_text() == '{"door": {"frames": 7}}' and "s-2.json" in run.said()
    assert "note: out/door.mp4 is kept, and this run writes out/door-2.mp4\n" in run.said()
    assert len(times_of(tmp_path / "out/door-2.mp4")) == json.loads(summary.read_text())["door"]["frames"]


def test_a_live_run_ends_with_its_terminal(server, tmp_path):
    window, terminal = os.openpty()
    with mjpeg_camera() as camera, detecting(server, tmp_path, camera.url, stderr=terminal) as run:
        os.close(terminal)
        run.more()
        os.close(window)
        run.end(signal.SIGHUP)
    assert run.process.returncode >= 0


@pytest.mark.parametrize("name", ["out.json", "out.jsonl"])
def test_a_live_run_adds_to_earlier_results(boxwright, tmp_path, name):
    write_clip(tmp_path / "a.mp4", 3)
    (tmp_path / "s.yaml").write_text("a: a.mp4")
    for _ in range(2):
        assert boxwright("detect", "blobs", "--sources", "s.yaml", "-o", name).returncode == 0
    if name == "out.jsonl":
        assert [line["frame"] for line in lines((tmp_path / name).read_text())] == [0, 1, 2] * 2
    else:
        assert [len(json.loads((tmp_path / each).read_text())) for each in (name, "out-2.json")] == [3, 3]


def test_a_sources_file_of_recordings_ends_with_them(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", 20)
    (tmp_path / "s.yaml").write_text("街: {url: a.mp4, lines: {own: [30, 0, 30, 99]}}", encoding="utf-8")
    result = boxwright("detect", "blobs", "--sources", "s.yaml", "--line", "all=50,99,50,0")
    assert result.returncode == 0 and result.stdout.startswith("街 frame 0: 1 red\n")
    assert "  all: forward 0; backward 1 red\n  own: forward 1 red; backward 0\n" in result.stderr


def test_a_stream_that_is_off_gets_one_line(boxwright):
    address = f"127.0.0.1:{free_port()}"
    result = boxwright("detect", "blobs", f"rtsp://admin:secret@{address}")
    advice = "cannot open it: check that it is on, and any password (Connection refused)"
    assert (result.returncode, result.stderr) == (1, f"error: rtsp://{address}: {advice}\n")


@pytest.mark.parametrize(
    "words",
    [["rtsp:/me:secret@camera"], ["ftp://me:secret@camera"], ["--sources", "rtsp://me:secret@camera"]],
)
def test_a_mistyped_address_shows_no_password(boxwright, words):
    result = boxwright("detect", "blobs", *words)
    assert result.returncode == 1 and "camera" in result.stderr and "secret" not in result.stderr


def test_a_number_or_device_names_a_camera():
    sources, problems = find_sources(["0", "/dev/video2"])
    assert (sources, problems) == ([("live", 0, "camera 0"), ("live", 2, "camera 2")], [])
