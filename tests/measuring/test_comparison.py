import json
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from comparison import report, usual_steps
from comparison.study import Study

from boxwright.cpu.onnx_session import open_session
from boxwright.pipeline import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.measuring.perf_analyzer import Measurement
from boxwright_tools.prepared.source_options import SourceOptions
from boxwright_tools.sources import prepare
from tests.support.graphs import blob_picture
from tests.support.stand_in import save_photo, save_yolov8

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"


@pytest.fixture
def export(tmp_path):
    save_yolov8(tmp_path / "yolov8n.onnx")
    return tmp_path / "yolov8n.onnx"


def test_the_rivals_steps_find_what_ours_do(export, tmp_path):
    session = open_session(export)
    prepare(str(export), SourceOptions()).save(tmp_path)
    blobs = [((100, 100, 150, 150), (255, 0, 0)), ((500, 300, 550, 350), (220, 0, 0))]
    with open_pipeline(tmp_path, "cpu") as pipeline:
        for height, width, shown in [(700, 1000, blobs), (1000, 667, blobs), (64, 64, [])]:
            png = cv2.imencode(".png", blob_picture(height, width, *shown)[..., ::-1])[1].tobytes()
            tensor, size = usual_steps.preprocess(png, 640)
            theirs = usual_steps.postprocess(session.run(None, {"images": tensor})[0], size, 640)
            (ours,) = pipeline.detect([png])
            assert theirs["num_dets"].item() == len(ours.scores)
            assert bool(len(ours.scores)) == bool(shown)
            np.testing.assert_allclose(theirs["det_boxes"][0], ours.boxes, atol=0.01)
            np.testing.assert_allclose(theirs["det_scores"][0], ours.scores, atol=1e-4)


def test_a_contest_finds_the_best_setting_and_saves_fresh_runs_of_it(tmp_path):
    saved = tmp_path / "results.json"
    study = Study(tmp_path, tmp_path, [], None, None, "cpu", 1.0, tmp_path, saved, {})
    finals = iter([90, 70, 75])

    def trial(setting, seconds):
        if setting["instances"] == 1:
            raise BoxwrightError("no result")
        rate = next(finals) if seconds == 1 else 100 * setting["instances"] - setting["concurrency"]
        return Measurement(setting["concurrency"], rate, 1, 2, 1)

    best = study.contest("rival", {"instances": [1, 2, 3], "concurrency": [4, 8, 16]}, trial)
    entry = json.loads(saved.read_text())["rival"]
    assert best == entry["setting"] == {"instances": 3, "concurrency": 4}
    assert (entry["images_per_second"], entry["spread"], len(entry["search"])) == (75, [70, 90], 5)


def test_the_report_judges_only_what_was_measured(tmp_path):
    rates = {"tuned@32": 1000, "fused@32": 5100, "ensemble@32": 2399}
    results = {name: {"images_per_second": rate, "p50_ms": 4, "p99_ms": 9} for name, rate in rates.items()}
    results |= {"setup": {"device": "a card"}, "usual": {"setting": {"engine": 3}}}
    verdicts = report.markdown(results).split("\n\n")[-1].splitlines()[2:]
    assert [[cell.strip() for cell in line.strip("|").split("|")] for line in verdicts] == [
        ["ensemble@32 over tuned@32", "at least 2.4", "2.399", "NO"],
        ["fused@32 over tuned@32", "at least 2.4", "5.1", "yes"],
    ]
    report.plot(results, tmp_path / "plot.svg")
    assert "Tuned ensemble" in (tmp_path / "plot.svg").read_text()
    assert (tmp_path / "plot.svg").stat().st_size < 60_000


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_whole_comparison_runs_on_the_cpu(perf_analyzer, export, tmp_path):
    save_photo(tmp_path / "person.jpg")
    command = [sys.executable, BENCHMARKS / "compare.py", export, "--images", tmp_path, "--device", "cpu"]
    options = ["--seconds", "1.5", "--out", tmp_path / "out", "--against", BENCHMARKS.parent]
    subprocess.run([*command, *options], check=True)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    contenders = ("usual", "tuned", "client-side", "ensemble", "fused", "other-ensemble", "other-fused")
    assert {results[name]["detections"] for name in contenders} == {1}
    for name in ("nothing@8", "engine", "decoder", "fused-1080p", "fused-low-score"):
        assert results[name]["images_per_second"] > 0
