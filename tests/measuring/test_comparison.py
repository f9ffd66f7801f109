import json
import subprocess
import sys
from functools import partial

import cv2
import numpy as np
import pytest

from benchmarks import report, rival_steps
from benchmarks.study import Study, StudyOptions
from boxwright.cpu.network import open_session
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.sources import prepare
from boxwright_tools.measuring.perf_analyzer import Measurement
from tests.support.graphs import blob_picture
from tests.support.programs import CHECKOUT
from tests.support.stand_in import save_photo, save_yolov8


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
            tensor, size = rival_steps.preprocess(png, 640)
            theirs = rival_steps.postprocess(session.run(None, {"images": tensor})[0], size, 640)
            (ours,) = pipeline.detect([png])
            assert theirs["num_dets"].item() == len(ours.scores)
            assert bool(len(ours.scores)) == bool(shown)
            np.testing.assert_allclose(theirs["det_boxes"][0], ours.boxes, atol=0.01)
            np.testing.assert_allclose(theirs["det_scores"][0], ours.scores, atol=1e-4)


def test_a_search_finds_the_best_setting_and_saves_fresh_runs_of_it(tmp_path):
    saved = tmp_path / "results.json"
    study = Study(StudyOptions([], tmp_path, "cpu", seconds=1.0), tmp_path)
    finals = iter([90, 70, 75])

    def trial(setting, seconds):
        if setting["instances"] == 1:
            raise BoxwrightError("no result")
        rate = next(finals) if seconds == 1 else 100 * setting["instances"] - setting["concurrency"]
        return Measurement(setting["concurrency"], rate, 1, 2, 1)

    best = study.search("rival", {"instances": [1, 2, 3], "concurrency": [4, 8, 16]}, trial)
    study.in_turns({"rival": partial(trial, best, 1)})
    entry = json.loads(saved.read_text())["rival"]
    assert best == entry["setting"] == {"instances": 3, "concurrency": 4}
    assert (entry["images_per_second"], entry["spread"], len(entry["search"])) == (75, [70, 90], 5)


def test_a_contender_that_fails_loses_neither_its_earlier_turns_nor_the_others(tmp_path):
    study = Study(StudyOptions([], tmp_path, "cpu"), tmp_path)
    only_turn = [Measurement(1, 10, 1, 2, 1)]

    study.in_turns({"failing": only_turn.pop, "steady": partial(Measurement, 1, 20, 1, 2, 1)})

    saved = json.loads((tmp_path / "results.json").read_text())
    assert {name: len(entry["runs"]) for name, entry in saved.items()} == {"failing": 1, "steady": 3}
    assert study.failed == ["failing"]


def test_the_report_judges_only_what_was_measured(tmp_path):
    rates = {"tuned@32": 1000, "fused@32": 5100, "ensemble@32": 2399}
    results = {name: {"images_per_second": rate, "p50_ms": 4, "p99_ms": 9} for name, rate in rates.items()}
    results |= {"setup": {"device": "a card"}, "tuned": {"setting": {"engine": 3}}}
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
    parts = ["ensemble", "fused", "tuned", "nothing", "limits", "1080p", "low-score", "restart"]
    command = [sys.executable, "-m", "benchmarks", *parts, "--model", export, "--images", tmp_path]
    options = ["--device", "cpu", "--seconds", "1.5", "--out", tmp_path / "out", "--against", CHECKOUT]
    subprocess.run([*command, *options], check=True, cwd=CHECKOUT)
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    contenders = ("tuned", "ensemble", "fused", "other-ensemble", "other-fused")
    assert {results[name]["detections"] for name in contenders} == {1}
    for name in ("nothing@8", "engine", "decoder", "fused-1080p", "fused-low-score"):
        assert results[name]["images_per_second"] > 0
