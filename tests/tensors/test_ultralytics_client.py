"""Ultralytics' own Triton client against `--tensors` models. Ultralytics is a peer here, not a dependency."""

import importlib.util
import json
import os
import sys

import numpy as np
import onnx
import pytest

from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.server.supervisor import running_server
from tests.support.programs import run
from tests.support.stand_in import save_photo, save_yolov8

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs ultralytics")

# In a process of its own, because importing Ultralytics patches OpenCV and Pillow.
PREDICT = """
import json, sys
from ultralytics import YOLO

def rows(result):
    areas = result.masks.data.sum((1, 2)).tolist() if result.masks else []
    labels = [result.names[int(number)] for number in result.boxes.cls]
    return {"boxes": result.boxes.data.tolist(), "labels": labels, "mask_areas": areas}

task, models, pictures = json.loads(sys.argv[1])
models = [YOLO(model, task=task) for model in models]
print(json.dumps([[rows(model(picture, verbose=False)[0]) for picture in pictures] for model in models]))
"""


def predict(folder, task, models, pictures):
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    request = json.dumps([task, models, pictures], default=str)
    printed = run(sys.executable, "-c", PREDICT, request, env=os.environ | offline, cwd=folder)
    return json.loads(printed.splitlines()[-1])


def serve(path, folder):
    build_model(
        str(path), "yolo", folder / "repo", BuildOptions(source=SourceOptions(tensors=True), device="cpu")
    )
    return running_server(folder / "repo")


def test_it_finds_the_known_box_and_its_name_over_grpc_and_http(tmp_path):
    path = tmp_path / "yolo.onnx"
    save_yolov8(path)
    model = onnx.load(path)
    names = next(entry for entry in model.metadata_props if entry.key == "names")
    names.value = names.value.replace("person", "人 🧍")
    onnx.save(model, path)
    box = save_photo(tmp_path / "photo.jpg")
    with serve(path, tmp_path) as server:
        urls = [f"grpc://{server.grpc_url}/yolo", f"http://{server.http_url}/yolo"]
        (over_grpc,), (over_http,) = predict(tmp_path, "detect", urls, [tmp_path / "photo.jpg"])
    assert over_grpc == over_http
    assert over_grpc["labels"] == ["人 🧍"]
    np.testing.assert_allclose(over_grpc["boxes"][0][:4], box, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"), [("yolov8n", "detect"), ("yolo26n", "detect"), ("yolov8n-seg", "segment")]
)
def test_a_served_export_gives_what_the_file_itself_gives(data_dir, tmp_path, name, task):
    path = data_dir / "models" / f"{name}.onnx"
    pictures = sorted((data_dir / "coco" / "val").glob("*.jpg"))[:10]
    with serve(path, tmp_path) as server:
        served, local = predict(tmp_path, task, [f"grpc://{server.grpc_url}/yolo", path], pictures)
    assert sum(len(found["labels"]) for found in local) > 20
    for ours, theirs in zip(served, local, strict=True):
        assert ours["labels"] == theirs["labels"]
        np.testing.assert_allclose(ours["boxes"], theirs["boxes"], atol=0.01)
        np.testing.assert_allclose(ours["mask_areas"], theirs["mask_areas"], atol=2)
