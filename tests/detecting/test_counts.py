"""Counts through hidden objects, gaps and changes of size, and with each camera's own settings."""

import json

import pytest

from boxwright_client import Camera, Client
from boxwright_client.counting import Line, TrackCounter, Zone
from boxwright_client.video.camera_record import CameraRecord
from boxwright_client.video.updates import Skipped
from boxwright_tools.detecting.video.totals import NOTHING_YET, closing_lines, overload_warning
from tests.clients.scenes import RED
from tests.detecting.files import lines
from tests.detecting.test_video_files import FAINT, PLACES, passing
from tests.support.graphs import blob_picture
from tests.video.clips import RATE, write_clip

GATE, BAY = [64, 0, 64, 128], [30, 0, 90, 0, 90, 60, 30, 60]
PARKED, EMPTY = blob_picture(128, 128, ((50, 20, 70, 40), RED)), blob_picture(128, 128)


@pytest.fixture
def count(boxwright, tmp_path):
    """Gives the summary and the events."""

    def run(*words):
        result = boxwright(
            "detect", "blobs", *words, "--summary", "s.json", "--events", "-", "--processes", 1
        )
        assert result.returncode == 0, result.stderr
        return json.loads((tmp_path / "s.json").read_text()), lines(result.stdout)

    return run


def test_a_still_object_that_is_covered_for_a_while_is_one_track_and_one_visit(count, tmp_path):
    write_clip(tmp_path / "a.mp4", [PARKED] * 20 + [EMPTY] * 35 + [PARKED] * 10, rate=10)
    summary, events = count("a.mp4", *PLACES)
    assert summary["a.mp4"]["tracks"] == {"red": 1} and [each["event"] for each in events] == ["enter"]


def test_visits_before_and_after_a_long_gap_are_two_short_ones(count, tmp_path):
    times = [start + 100 * number for start in (0, 600_000) for number in range(30)]
    write_clip(tmp_path / "a.mkv", [PARKED] * 60, times=times)
    summary, events = count("a.mkv", *PLACES)
    assert [(each["event"], each["track_id"]) for each in events] == [("enter", 1), ("exit", 1), ("enter", 2)]
    assert events[1]["time"] == 2.9 and summary["a.mkv"]["zones"]["bay"]["mean_seconds"] < 3


def test_lines_and_zones_scale_when_the_picture_changes_size(count, tmp_path):
    small = write_clip(tmp_path / "small.h264", [EMPTY] * 10)
    large = write_clip(tmp_path / "large.h264", (each.repeat(3, 0).repeat(3, 1) for each in passing()))
    (tmp_path / "a.h264").write_bytes(small.read_bytes() + large.read_bytes())
    _, events = count("a.h264", *PLACES)
    assert [each["event"] for each in events] == ["enter", "cross", "cross", "exit"]
    assert [each["frame"] - 10 for each in events] == pytest.approx([5, 12, 14, 21], abs=1)


def test_each_camera_follows_its_own_settings(count, tmp_path):
    write_clip(tmp_path / "a.mp4", passing())
    (tmp_path / "s.yaml").write_text(
        f"""\
plain: {{url: a.mp4, lines: {{gate: {GATE}}}}}
blue: {{url: a.mp4, lines: {{gate: {GATE}}}, classes: blue, max_fps: 12.5}}
strict: {{url: a.mp4, lines: {{gate: {GATE}}}, score_threshold: 1}}
drawn large: {{url: a.mp4, size: [1280, 1280], lines: {{gate: [640, 0, 640, 600]}}}}
masked: {{url: a.mp4, lines: {{gate: {GATE}}}, ignore: {{top: [0, 0, 128, 0, 128, 60, 0, 60]}}}}
alerts: {{url: a.mp4, zones: {{bay: {{points: {BAY}, linger_seconds: 0.3, crowd: 0, classes: red}}}}}}
"""
    )
    summary, events = count("--sources", "s.yaml")
    crossed = {
        name: sorted(each["label"] for each in events if (each["source"], each["event"]) == (name, "cross"))
        for name in summary
    }
    assert crossed == {
        "plain": ["blue", "red"],
        "blue": ["blue"],
        "strict": [],
        "drawn large": ["red"],
        "masked": ["blue"],
        "alerts": [],
    }
    assert (summary["blue"]["frames"], summary["plain"]["frames"]) == (13, 25)
    alerts = {each["event"]: each for each in events if each["source"] == "alerts"}
    assert alerts.keys() == {"enter", "crowd", "linger", "exit"} and alerts["crowd"]["count"] == 1
    assert alerts["linger"]["time"] - alerts["enter"]["time"] == pytest.approx(0.3, abs=1 / RATE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("classes: rde", "door: the model has no label 'rde'"),
        (
            f"classes: red, zones: {{bay: {{points: {BAY}, classes: blue}}}}",
            "door: bay is for 'blue', so add",
        ),
        ("model: nobody", "has no model 'nobody'"),
    ],
)
def test_settings_that_would_count_nothing_are_refused(boxwright, tmp_path, settings, cause):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "s.yaml").write_text(f"door: {{url: a.mp4, {settings}}}")
    result = boxwright("detect", "blobs", "--sources", "s.yaml", "--events", "e.jsonl")
    assert result.returncode == 1 and cause in result.stderr and not (tmp_path / "e.jsonl").exists()


def test_ignored_objects_are_not_shown_even_without_tracking(server, tmp_path):
    camera = Camera(
        write_clip(tmp_path / "a.mp4", passing(3)), ignore={"top": [0, 0, 128, 0, 128, 60, 0, 60]}
    )
    with Client(server.grpc_url) as client:
        assert [list(frame.detections.labels) for frame in client.detect_video("blobs", camera)] == [
            ["blue"]
        ] * 3


def test_python_counts_weak_sightings_as_the_command_does(count, server, tmp_path):
    path = write_clip(tmp_path / "a.mp4", passing(colour_at=lambda number: FAINT if number > 8 else RED))
    summary, written = count(path, *PLACES, "--score", "0.6")
    entry, places = summary[str(path)], {"lines": {"gate": Line(GATE)}, "zones": {"bay": Zone(BAY)}}
    assert entry["lines"]["gate"]["forward"] == {"red": 1}

    counter, events = TrackCounter(**places), []
    with Client(server.grpc_url) as client:
        for frame in client.detect_video("blobs", path, track=True, score_threshold=0.6):
            counter.update(frame.detections, frame.time)
        run = client.detect_video(
            "blobs", Camera(path, **places), score_threshold=0.6, on_event=events.append
        )
        assert len(list(run)) == 25
    assert counter.summary().items() <= entry.items() and run.summary() == summary
    at_places = [each.to_dict() | {"id": ""} for each in events if each.kind not in ("appear", "leave")]
    assert at_places == [each | {"id": ""} for each in written]
    assert sorted(each.label for each in events if each.kind == "appear") == ["blue", "red"]


def test_frames_that_are_lost_while_decoders_open_blame_no_limit():
    record = CameraRecord("door", is_camera=True)

    def summary_after(skipped):
        record.note_skipped(skipped)
        return closing_lines({"door": record.entry(TrackCounter().summary())}, 1)[0]

    assert summary_after(Skipped(None, 180, limit="start")) == "door: 180 dropped while starting"
    assert summary_after(Skipped(None, 9, limit="cores")) == "door: 189 dropped; limited by the cores"


def test_an_overload_is_told_by_what_drops_most_now():
    def entry(frames, dropped, limit):
        return NOTHING_YET | {"frames": frames, "dropped": dropped, "limited_by": limit}

    start = {"a": entry(100, 900, "cores"), "b": entry(100, 0, None)}
    assert overload_warning(start, {"a": entry(400, 903, "cores"), "b": entry(400, 0, None)}) is None
    warning = overload_warning(start, {"a": entry(400, 910, "cores"), "b": entry(100, 290, "decoder")})
    assert warning.startswith("50% of the frames are being dropped, because the server's video decoder")
