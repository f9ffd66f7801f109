"""What `detect` does to the files of an earlier run, and where else its results can go."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from boxwright_tools.detecting.annotated import plan_targets
from boxwright_tools.detecting.inputs import InputSource
from tests.clients.scenes import free_port
from tests.detecting.files import lines, times_of, write_pictures
from tests.detecting.test_live_sources import detecting
from tests.video.clips import loop_clip, write_clip

COUNTING = ["--line", "gate=30,0,30,99", "--events", "e.jsonl", "--summary", "s.json"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_earlier(folder, *names):
    for name in names:
        (folder / name).write_text("earlier\n")


@pytest.mark.parametrize(
    "words",
    [
        ["a.png", "--classes", "rde", "-o", "o.json"],
        ["a.mp4", "--classes", "rde", *COUNTING, "-o", "new/o.mp4"],
        ["bad.jpg", "-o", "o.json"],
        ["bad.mp4", *COUNTING, "-o", "o.mp4"],
        ["a.mp4", *COUNTING[:-1], "a.png/s.json", "-o", "o.json"],
        ["OFF", *COUNTING, "-o", "o.json"],
        ["OFF", *COUNTING, "-o", "o.mp4"],
    ],
)
def test_a_failed_start_leaves_every_file_as_it_was(boxwright, tmp_path, words):
    write_pictures(tmp_path, "a.png")
    write_clip(tmp_path / "a.mp4", 2)
    write_earlier(tmp_path, "o.json", "o.mp4", "e.jsonl", "s.json", "bad.jpg", "bad.mp4")
    before = contents(tmp_path)
    result = boxwright(
        "detect", "blobs", *(f"rtsp://127.0.0.1:{free_port()}" if w == "OFF" else w for w in words)
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert contents(tmp_path) == before


def test_a_whole_run_replaces_them_and_leaves_nothing_else(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", 12)
    write_earlier(tmp_path, "o.mp4", "e.jsonl", "s.json")
    assert boxwright("detect", "blobs", "a.mp4", *COUNTING, "-o", "o.mp4").returncode == 0
    assert contents(tmp_path).keys() == {"a.mp4", "o.mp4", "e.jsonl", "s.json"}
    assert (
        len(times_of(tmp_path / "o.mp4")) == json.loads((tmp_path / "s.json").read_text())["a.mp4"]["frames"]
    )
    assert [each["event"] for each in lines((tmp_path / "e.jsonl").read_text())] == ["cross"]


@pytest.mark.parametrize("bad", ["bad.jpg", "gone.jpg"])
def test_a_run_that_lacks_an_input_takes_no_earlier_results_place(boxwright, tmp_path, bad):
    write_pictures(tmp_path, "a.png")
    write_earlier(tmp_path, "o.json", "bad.jpg")
    result = boxwright("detect", "blobs", "a.png", bad, "-o", "o.json")
    assert result.stderr.endswith("the partial result is in o.partial.json, and o.json is as it was\n")
    assert (tmp_path / "o.json").read_text() == "earlier\n"
    assert len(json.loads((tmp_path / "o.partial.json").read_text())) == 1


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP])
def test_interrupted_pictures_leave_a_partial_result_beside_the_earlier_one(server, tmp_path, ending):
    write_pictures(tmp_path, "a.png")
    write_earlier(tmp_path, "o.json")
    with detecting(server, tmp_path, *["a.png"] * 5000, "-o", "o.json") as run:
        run.until(run.frames)
        assert run.end(ending) == 130
    assert (tmp_path / "o.json").read_text() == "earlier\n"
    assert 0 < len(json.loads((tmp_path / "o.partial.json").read_text())) < 5000
    assert "of 5,000 pictures" in run.said() and "o.partial.json" in run.said()


def test_interrupted_videos_do_too_in_each_worker(server, tmp_path):
    for name in ("a.mp4", "b.mp4"):
        loop_clip(write_clip(tmp_path / "short.mp4", 20), tmp_path / name, 1000)
    (tmp_path / "out").mkdir()
    earlier = ["out/a.mp4", "out/b.mp4", "e.jsonl", "s.json"]
    write_earlier(tmp_path, *earlier)
    with detecting(server, tmp_path, "a.mp4", "b.mp4", *COUNTING, "-o", "out", "--processes", "2") as run:
        run.until(lambda: len(list(tmp_path.glob("out/*.partial.mp4"))) == 2)
        run.more()
        assert run.end(signal.SIGTERM) == 130
    for name in earlier:
        assert (tmp_path / name).read_text() == "earlier\n"
        assert f"is in {name.replace('.', '.partial.')}, and {name} is as it was" in run.said()
    for name, entry in json.loads((tmp_path / "s.partial.json").read_text()).items():
        assert len(times_of(tmp_path / "out" / name.replace(".", ".partial."))) == entry["frames"]


@pytest.mark.parametrize("words", [["--summary", "link"], ["--events", "hard"], ["-o", "hard.mp4"]])
def test_an_input_is_known_under_another_name(boxwright, tmp_path, words):
    write_earlier(tmp_path, "a.mp4")
    (tmp_path / "link").symlink_to("a.mp4")
    for name in ("hard", "hard.mp4"):
        (tmp_path / name).hardlink_to(tmp_path / "a.mp4")
    result = boxwright("detect", "blobs", "a.mp4", *COUNTING[:2], *words)
    assert result.returncode == 2 and "overwrite" in result.stderr


def test_no_two_inputs_share_a_target_or_a_draft(tmp_path):
    kinds = {"a.heic": "picture", "a.heic.jpg": "picture", "b.mp4": "video", "b.partial.mp4": "video"}
    targets = plan_targets(tmp_path, [InputSource(kind, name, name) for name, kind in kinds.items()])
    assert [path.name for path in targets.values()] == [
        "a.heic.jpg",
        "a.heic-2.jpg",
        "b.mp4",
        "b-partial.mp4",
    ]


def test_a_dash_is_stdout_and_then_holds_nothing_else(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", 12)
    words = ["detect", "blobs", "a.mp4", *COUNTING[:2]]
    assert [each["event"] for each in lines(boxwright(*words, "--events", "-").stdout)] == ["cross"]
    assert json.loads(boxwright(*words, "--summary", "-").stdout)["a.mp4"]["frames"] == 12
    assert boxwright(*words, "-o", "-").stdout == boxwright(*words, "--json").stdout
    assert contents(tmp_path).keys() == {"a.mp4"}
    boxwright(*words, "--events", "./-")
    assert len(lines((tmp_path / "-").read_text())) == 1


@pytest.mark.parametrize("name", ["o.mkv", "o.mp4"])
def test_a_video_goes_through_a_named_pipe(boxwright, tmp_path, name):
    write_clip(tmp_path / "a.mp4", 12)
    os.mkfifo(tmp_path / name)
    # Held open for writing too, so that the reader ends even if the command never opens it.
    with ThreadPoolExecutor(1) as thread, (tmp_path / name).open("r+b", buffering=0):
        piped = thread.submit((tmp_path / name).read_bytes)
        status = boxwright("detect", "blobs", "a.mp4", "-o", name).returncode
    (tmp_path / "copy").write_bytes(piped.result())
    assert (status, len(times_of(tmp_path / "copy"))) == (0, 12) and (tmp_path / name).is_fifo()


def test_a_full_disk_under_stdout_gets_one_line(server, tmp_path):
    write_pictures(tmp_path, "a.png")
    command = [sys.executable, "-m", "boxwright_tools", "detect", "--url", server.grpc_url, "blobs", "a.png"]
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (1, "error: cannot write stdout: No space left on device\n")


def test_a_ctrl_c_that_comes_during_a_destructor_still_ends_the_command():
    script = """
import signal, time
from boxwright_tools.cli import app

class Call:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
app.make_app = lambda: lambda prog_name: (Call() is None, time.sleep(60))
app.main()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == -signal.SIGINT and "Exception ignored" not in ended.stderr
