import json
import os
import resource
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.clients.scenes import BLUE, RED
from tests.detecting.files import lines, times_of, write_pictures
from tests.support.graphs import blob_picture
from tests.video.clips import RATE, box_of, damage_packet, frames_of, numbered, write_clip, write_hdr_clip

FAINT = (100, 20, 20)  # it scores 0.31
PLACES = ["--line", "gate=64,0,64,128", "--zone", "bay=30,0,90,0,90,60,30,60"]


def passing(frames=25, colour_at=lambda number: RED):
    """Red goes right, through the bay. Blue goes left, below it."""
    for number in range(frames):
        red, blue = (4 * number, 20, 4 * number + 20, 40), (100 - 4 * number, 80, 120 - 4 * number, 100)
        yield blob_picture(128, 128, (red, colour_at(number)), (blue, BLUE))


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "h264"), ("webm", "vp9"), ("mkv", "h264"), ("MOV", "h264"), ("avi", "mjpeg")],
)
def test_a_video_gives_every_frame_in_order_and_an_annotated_video(boxwright, tmp_path, suffix, codec):
    write_clip(tmp_path / "12:30 街.MP4", 20)
    result = boxwright("detect", "blobs", "12:30 街.MP4", "--json", "-o", f"12:31.{suffix}")
    assert result.returncode == 0 and result.stderr.startswith("12:30 街.MP4: 20 frames\n20 frames in ")
    printed, output = lines(result.stdout), tmp_path / f"12:31.{suffix}"
    assert [(line["frame"], line["time"]) for line in printed] == [(n, n / RATE) for n in range(20)]
    assert times_of(output) == pytest.approx([n / RATE for n in range(20)])
    with av.open(str(output)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.codec.canonical_name, stream.average_rate, container.duration) == (
            codec,
            RATE,
            800_000,
        )
    for number, (line, frame) in enumerate(zip(printed, frames_of(output), strict=True)):
        assert line["detections"][0]["box"] == pytest.approx(box_of(number), abs=1)
        assert "track_id" not in line["detections"][0]
        assert np.flatnonzero(frame[14, :, 1] > 135)[0] == pytest.approx(4 * number, abs=2)
        assert frame[80, 64] == pytest.approx([114] * 3, abs=4)


def test_an_annotated_video_is_as_its_source_is_shown_and_timed(boxwright, tmp_path):
    stored = [each[:, ::-2].copy() for each in numbered(10)]
    write_clip(tmp_path / "wide.mp4", stored, mirrored=True, sample_aspect_ratio=Fraction(2))
    write_hdr_clip(tmp_path / "hdr.mp4", numbered(10), transfer=16)
    write_clip(tmp_path / "raw.h264", 10, rate=10)
    write_clip(tmp_path / "quickening.mkv", 90, times=[*range(0, 14_000, 200), *range(14_000, 14_400, 20)])
    assert boxwright("detect", "blobs", "wide.mp4", "hdr.mp4", "raw.h264", "-o", "out").returncode == 0
    for name, rate in [("wide", RATE), ("hdr", RATE), ("raw", 10)]:
        (output,) = (tmp_path / "out").glob(f"{name}*")
        assert times_of(output) == pytest.approx([number / rate for number in range(10)])
        for number, frame in enumerate(frames_of(output)):
            assert frame.shape == (96, 128, 3) and frame[80, 64] == pytest.approx([114] * 3, abs=4)
            assert np.flatnonzero(frame[14, :, 1] > 135)[0] == pytest.approx(4 * number, abs=3)
    assert boxwright("detect", "blobs", "quickening.mkv", "-o", "fixed.avi").returncode == 0
    assert times_of(tmp_path / "fixed.avi") == pytest.approx(times_of(tmp_path / "quickening.mkv"), abs=0.011)
    assert len(list(frames_of(tmp_path / "fixed.avi"))) == 90


def test_tracks_are_counted_in_the_summary_the_events_and_the_last_words(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", passing())
    result = boxwright("detect", "blobs", "a.mp4", *PLACES, "--summary", "new/s.json", "--events", "e.jsonl")
    assert json.loads((tmp_path / "new/s.json").read_text()) == {
        "a.mp4": {
            "frames": 25,
            "dropped": 0,
            "thinned": 0,
            "damaged": 0,
            "reconnects": 0,
            "tracks": {"red": 1, "blue": 1},
            "lines": {"gate": {"forward": {"red": 1}, "backward": {"blue": 1}}},
            "zones": {"bay": {"entered": {"red": 1}, "mean_seconds": 0.64, "inside": {}}},
        }
    }
    red, blue = {"track_id": 2, "label": "red"}, {"track_id": 1, "label": "blue"}
    events = lines((tmp_path / "e.jsonl").read_text())
    assert len({each.pop("id") for each in events}) == 4 and min(each.pop("score") for each in events) > 0.5
    boxes = [each.pop("box") for each in events]
    assert boxes[0] == pytest.approx([20, 20, 40, 40], abs=1)
    assert events == [
        {"source": "a.mp4", "frame": frame, "time": frame / RATE, **rest}
        for frame, rest in [
            (5, {"event": "enter", "zone": "bay", **red}),
            (12, {"event": "cross", "line": "gate", "direction": "backward", **blue}),
            (14, {"event": "cross", "line": "gate", "direction": "forward", **red}),
            (21, {"event": "exit", "zone": "bay", "seconds": 0.64, **red}),
        ]
    ]
    assert result.stderr.splitlines()[:3] == [
        "a.mp4: 25 frames; tracks: 1 blue, 1 red",
        "  gate: forward 1 red; backward 1 blue",
        "  bay: entered 1 red; inside 0; mean 0.6 s",
    ]


def test_tracking_shows_the_same_objects_with_their_masks_and_counts_weak_ones_too(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", passing(colour_at=lambda number: FAINT if number > 8 else RED))
    words = ["detect", "seg", "a.mp4", "--json", "--score", "0.6"]
    plain, tracked = boxwright(*words), boxwright(*words, *PLACES)
    records = lines(tracked.stdout)
    ids = [[each.pop("track_id") for each in line["detections"]] for line in records]
    assert records == lines(plain.stdout)
    assert ids == [[1, 0], *[[1, 2]] * 8, *[[1]] * 16]
    assert "gate: forward 1 red" in tracked.stderr


def test_trails_lines_and_zones_are_drawn(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", (each.repeat(4, 0).repeat(4, 1) for each in passing()))
    boxwright("detect", "blobs", "a.mp4", "-o", "plain.mp4")
    boxwright(
        "detect",
        "blobs",
        "a.mp4",
        "--line",
        "a=20,200,20,500",
        "--zone",
        "b=200,450,400,450,300,500",
        "-o",
        "all.mp4",
    )
    plain, drawn = (list(frames_of(tmp_path / name))[-1].astype(int) for name in ("plain.mp4", "all.mp4"))
    differs = np.abs(drawn - plain).max(axis=2) > 40
    trail, line, zone, counts = (
        differs[156:164, 200],
        differs[480, 16:24],
        differs[446:454, 350],
        differs[:30, :99],
    )
    assert trail.any() and line.any() and zone.any() and counts.mean() > 0.3
    assert not differs[230:280, 100:].any()


@pytest.mark.parametrize("processes", [1, 3])
def test_files_side_by_side_come_out_one_after_another(boxwright, tmp_path, processes):
    counts = {"a.mp4": 40, "b.mp4": 3, "c.png": 1, "d.mp4": 25, "e.mp4": 9}
    write_pictures(tmp_path, "c.png")
    for name in counts.keys() - {"c.png"}:
        write_clip(tmp_path / name, counts[name])
    (tmp_path / "bad.mp4").write_text("not a video")
    words = ["--track", "--json", "-o", "out.json", "--summary", "s.json", "--processes", processes]
    result = boxwright("detect", "blobs", "bad.mp4", *counts, "b.mp4", *words)
    counts["b.mp4 (2)"] = 3
    expected = [(name, frame) for name, count in counts.items() for frame in range(count)]
    assert [(line["source"], line.get("frame", 0)) for line in lines(result.stdout)] == expected
    rows = json.loads((tmp_path / "out.json").read_text())
    assert [row["image_id"] for row in rows] == [f"{n}#{f}".replace("png#0", "png") for n, f in expected]
    frames = {name: each["frames"] for name, each in json.loads((tmp_path / "s.json").read_text()).items()}
    assert frames | {"c.png": 1} == counts | {"bad.mp4": 0}
    assert result.returncode == 1 and "error: bad.mp4: not a video" in result.stderr


@pytest.mark.parametrize("suffix", ["mkv", "mp4", "webm"])
def test_each_frame_of_a_variable_rate_keeps_its_time(boxwright, tmp_path, suffix):
    times = [0, 33, 70, 1500, 1510, 9000, 15500]
    write_clip(tmp_path / "a.mkv", len(times), times=times)
    printed = lines(boxwright("detect", "blobs", "a.mkv", "--json", "-o", f"out.{suffix}").stdout)
    seconds = pytest.approx([time / 1000 for time in times])
    assert [line["time"] for line in printed] == seconds and times_of(tmp_path / f"out.{suffix}") == seconds


def test_max_fps_thins_frames_and_the_video_keeps_its_length(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", 25)
    result = boxwright("detect", "blobs", "a.mp4", "--json", "--max-fps", "5", "-o", "out.mp4")
    assert [line["frame"] for line in lines(result.stdout)] == [0, 5, 10, 15, 20]
    assert times_of(tmp_path / "out.mp4") == pytest.approx([0, 0.2, 0.4, 0.6, 0.8])
    assert "a.mp4: 5 frames, 20 thinned" in result.stderr


@pytest.mark.parametrize(
    ("name", "part", "keywords"),
    [
        ("cut.mkv", 0.6, {}),
        ("cut.webm", 0.6, {"codec": "libvpx-vp9"}),
        ("cut.mp4", 0.95, {"muxer": {"movflags": "faststart"}}),
        ("cut.avi", 0.6, {"codec": "mjpeg", "pixel_format": "yuvj420p", "full_range": True}),
    ],
)
def test_a_video_cut_short_gives_its_frames_and_says_so(boxwright, tmp_path, name, part, keywords):
    path = write_clip(tmp_path / name, 60, **keywords)
    path.write_bytes(path.read_bytes()[: int(part * path.stat().st_size)])
    result = boxwright("detect", "blobs", name, "-o", "out.mp4")
    assert result.returncode == 1 and f"error: {name}: it is cut short" in result.stderr
    assert 10 < len(result.stdout.splitlines()) == len(times_of(tmp_path / "out.mp4")) < 60


def test_damage_is_counted_and_av1_and_any_name_are_read(boxwright, tmp_path):
    name = os.fsdecode("街.mp4".encode("gbk"))
    write_clip(tmp_path / name, 12, codec="libsvtav1")
    damage_packet(write_clip(tmp_path / "hurt.mp4", 30), 14)
    result = boxwright("detect", "blobs", name, "hurt.mp4", "-o", "out")
    assert result.returncode == 0 and len(times_of(tmp_path / "out" / name)) == 12
    assert "warning: hurt.mp4: it is damaged" in result.stderr and "24 frames, 6 damaged" in result.stderr


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("-o", "o.mp4"),
        ("-o", "o.webm"),
        ("-o", "o.jsonl"),
        ("-o", "o.json"),
        ("--summary", "s"),
        ("--events", "e"),
    ],
)
def test_a_full_disk_gets_a_message_that_names_the_file(boxwright, tmp_path, flag, name):
    write_clip(tmp_path / "a.mp4", passing())
    (tmp_path / name).symlink_to("/dev/full")
    result = boxwright("detect", "blobs", "a.mp4", *PLACES, flag, name)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == f"error: cannot write {name}: No space left on device"


def test_a_disk_that_fills_in_a_worker_gets_a_message(server, tmp_path):
    write_clip(tmp_path / "a.mp4", passing())
    words = ["detect", "--url", server.grpc_url, "blobs", "a.mp4", "a.mp4", "-o", "out", "--processes", "2"]
    result = subprocess.run(
        [sys.executable, "-Bm", "boxwright_tools", *words],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    # A summary comes first if any frames were reported by then.
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("error: cannot write out/a")
    assert "Traceback" not in result.stderr and not any((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--line", "0,0,9,9"], "needs a name"),
        (["--line", "a=0,0,9"], "4 numbers"),
        (["--line", "a=0,0,9,9", "--line", "a=1,0,9,9"], "two are named"),
        (["--events", "e.jsonl"], "add --line"),
        (["--summary", "a.mp4"], "overwrite"),
        (["--summary", "o.jsonl", "-o", "o.jsonl"], "overwrite"),
        (["--max-fps", "0"], "above 0"),
    ],
)
def test_wrong_usage_exits_2_and_writes_nothing(boxwright, tmp_path, words, cause):
    (tmp_path / "a.mp4").write_text("kept")
    result = boxwright("detect", "blobs", "a.mp4", *words)
    assert result.returncode == 2 and cause in " ".join(result.stderr.replace("│", " ").split())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_video_is_known_by_its_content(boxwright, tmp_path):
    write_clip(tmp_path / "a.asf", 5)
    for name in ("bare", "named.jpg"):
        write_clip(tmp_path / "b.mp4", 5).rename(tmp_path / name)
    write_pictures(tmp_path, "picture.dat")
    result = boxwright("detect", "blobs", "a.asf", "bare", "named.jpg", "picture.dat", "*.as?", "--json")
    frames = Counter(line["source"] for line in lines(result.stdout) if "frame" in line)
    assert result.returncode == 0 and frames == dict.fromkeys(["a.asf", "bare", "named.jpg", "a.asf (2)"], 5)


@pytest.mark.parametrize("tracking", [[], ["--track"]])
def test_capped_frames_are_marked_and_counted(boxwright, tmp_path, tracking):
    write_clip(tmp_path / "a.mp4", [*passing(4), blob_picture(128, 128)])
    words = ["a.mp4", "--json", "--summary", "s.json", "--max-detections", "1", *tracking]
    result = boxwright("detect", "blobs", *words)
    assert [line.get("capped") for line in lines(result.stdout)] == [True] * 4 + [None]
    assert json.loads((tmp_path / "s.json").read_text())["a.mp4"]["capped_frames"] == 4
    assert "  capped in 4 frames" in result.stderr and result.stderr.count("--max-detections") == 1


def test_a_line_that_nothing_can_reach_gets_a_warning(boxwright, tmp_path):
    write_clip(tmp_path / "a.mp4", 2)
    words = ["--line", "far=640,0,640,720", "--line", "part=0.5,0,0.5,1", "--line", "fine=(9, 0) (9, 999)"]
    warnings = boxwright("detect", "blobs", "a.mp4", *words).stderr.splitlines()[:-5]
    assert [each.split(": ")[2] for each in warnings] == ["nothing can reach far", "nothing can reach part"]


def test_a_reader_that_stops_early_leaves_a_playable_video_and_no_traceback(server, tmp_path):
    write_clip(tmp_path / "a.mp4", 400)
    words = ["detect", "--url", server.grpc_url, "blobs", "a.mp4", "-o", "out.mp4", "--summary", "s.json"]
    command, pipe = [sys.executable, "-m", "boxwright_tools", *words], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdout=pipe, stderr=pipe, text=True) as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    frames = json.loads((tmp_path / "s.partial.json").read_text())["a.mp4"]["frames"]
    assert 0 < frames == len(times_of(tmp_path / "out.partial.mp4")) < 400
