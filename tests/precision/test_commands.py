import json
import subprocess
import sys

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.building import precision_table
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.building.precision.prebuilt_engines import build_engines
from tests.precision.tiny import cell_detector, write_pictures
from tests.support.stand_in import save_photo, save_yolov8


def boxwright(folder, *arguments):
    command = [sys.executable, "-m", "boxwright_tools", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_a_build_that_fails_its_check_leaves_the_old_model(tmp_path):
    save_yolov8(tmp_path / "yolo.onnx")
    write_pictures(tmp_path / "black", brightness=0)
    repo = tmp_path / "model_repository"
    repository.publish(repo, "yolo", cell_detector())
    before = {path: path.read_bytes() for path in repo.rglob("*") if path.is_file()}
    result = boxwright(tmp_path, "build", "yolo.onnx", "--precision", "FP16", "--check-images", "black")
    assert (result.returncode, result.stdout) == (1, "")
    assert "proves nothing" in result.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in repo.rglob("*") if path.is_file()} == before


def test_engine_fills_the_cache_and_leaves_the_repository_alone(rtx, no_gpu, tmp_path, cache):
    repo = tmp_path / "model_repository"
    repository.publish(repo, "cells", cell_detector(device="gpu"))
    repository.publish(repo, "slow", cell_detector(device="cpu"))
    before = set(repo.rglob("*"))
    result = boxwright(tmp_path, "engine")
    (plan,) = cache.rglob("engine.plan")
    assert result.returncode == 0
    assert result.stdout.startswith(f"model_repository/cells/1/model.onnx -> {plan} (")
    assert set(repo.rglob("*")) == before
    with pytest.raises(BoxwrightError, match="slow is not built for a GPU"):
        list(build_engines(repo, "slow"))


def test_the_table_says_which_cells_were_not_measured(rtx, no_gpu, pictures):
    fp32 = cell_detector(device="gpu")
    checkset = open_checkset(pictures, pictures / "instances.json", fp32.manifest.serving.limits)
    options = PrecisionOptions(calibration=pictures, max_loss=0)
    rows = full, half, refused = precision_table.compare(fp32, ["fp16", "int8"], checkset, options)
    assert (full.ap, full.agreement) == pytest.approx((1, 1))
    assert 0.99 < half.agreement < 1
    assert half.engine_mib > 0
    assert (half.latency_ms, half.images_per_second, half.gpu_memory_mib, refused.ap) == (None,) * 4
    lines = precision_table.as_table(rows, 2).splitlines()
    assert [line.count("not measured") for line in lines[2:5]] == [3, 3, 7]
    assert lines[-1].startswith("int8: INT8 is not accurate enough")


def test_precisions_prints_json(no_gpu, tmp_path):
    save_yolov8(tmp_path / "yolo.onnx")
    save_photo(tmp_path / "photo.jpg")
    result = boxwright(tmp_path, "precisions", "yolo.onnx", "--images", ".", "--json")
    rows = json.loads(result.stdout)
    assert [(row["precision"], row["ap"]) for row in rows] == [("fp32", None), ("fp16", None)]
    assert rows[1]["agreement"] > 0.99
