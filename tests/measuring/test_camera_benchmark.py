"""The camera benchmark's arithmetic, and the whole of it in small."""

import json
import subprocess
import sys
from datetime import datetime, timezone

import pytest

from benchmarks.camera_rig import CameraRig
from benchmarks.cameras import Case, parse_case
from benchmarks.summaries import Recorder, Summary
from boxwright_client import BoxwrightError
from tests.support.programs import CHECKOUT, require
from tests.support.stand_in import save_photo, save_yolov8


def entry(clock, frames, **more):
    return {"clock": datetime.fromtimestamp(clock, timezone.utc).isoformat(), "frames": frames, **more}


def test_cameras_that_stall_or_never_open_count_against_the_result(tmp_path):
    recorder = Recorder(tmp_path)
    recorder.summaries = [
        Summary(15, {"0": entry(14, 300, latency_ms={"1000": 300}), "1": entry(14, 300)}),
        Summary(
            75,
            {
                "0": entry(75, 300 + 61 * 30, latency_ms={"90": 1800, "120": 30, "1000": 300}),
                "1": entry(44, 300 + 30 * 30, dropped=7),
            },
        ),
    ]
    figures = recorder.answers(15, 75, cameras=3)
    assert (figures["answered"], figures["worst_of_fair_share"], figures["dropped"]) == (0.5, 0, 7)
    assert (figures["p50_ms"], figures["p99_ms"]) == (90, 120)


def test_a_frames_age_is_found_from_any_key_frame(tmp_path):
    rig = CameraRig(tmp_path / "clip.mp4", 5, tmp_path)
    first_key_frame = rig._origin(3) + 8
    assert rig.age_s(3, 4.5, first_key_frame + 4.5 + 0.2) == pytest.approx(0.2, abs=1e-4)


def test_cases_are_read_or_refused():
    assert parse_case("40, hevc,cores=4", 60, 10) == Case(cameras=40, hevc=1, cores=4, seconds=60, frames=10)
    for text in ("hevc", "40,core=4", "40,files=2", "40,then=40", "40,seconds=soon"):
        with pytest.raises(BoxwrightError, match="--case"):
            parse_case(text, 60, 10)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_runs_on_the_cpu(tmp_path):
    require("mediamtx")
    save_yolov8(model := tmp_path / "yolov8n.onnx")
    save_photo(tmp_path / "person.jpg")
    command = [sys.executable, "-m", "benchmarks", "cameras", "--model", model, "--images", tmp_path]
    options = ["--device=cpu", "--clip-height=180", "--clip-frames=60", "--out", tmp_path / "out"]
    cases = ["--case=files=2,frames=60", "--case=2,hevc,cores=1,then=1,settle=8,seconds=6"]
    subprocess.run([*command, *options, *cases, "--against", CHECKOUT], check=True, cwd=CHECKOUT)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert results["files-2"]["fps"] > 0 and results["other-files-2"]["fps"] > 0
    live = results["cameras-2-hevc-on-1-cores"]
    assert 0 < live["answered"] < 1.2 and live["then"]["answered"] > 0
    assert 0 < live["cores"] + live["server_cores"] < 1.1
