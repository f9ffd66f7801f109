"""`build --value-range`, from calibration to the pictures that clients draw."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from boxwright.manifest import Limits, read_manifest
from boxwright_tools import repository
from boxwright_tools.building.precision.calibration import calibrate
from tests.clients.scenes import RED, encoded, tiff
from tests.evaluation.datasets import SIDE, box_line, write_yolo
from tests.precision.tiny import cell_detector, write_pictures
from tests.support.graphs import blob_picture
from tests.support.server import serving, with_serving
from tests.support.task_exports import classifier_export, pose_export
from tests.web.gateways import running_gateway

REPO = Path("model_repository")
BOX = (24, 48, 104, 68)
PICTURE = blob_picture(SIDE, SIDE, (BOX, RED))


def thermal(pixels):
    return tiff(pixels.astype(np.int16) * 4 - 300)


@pytest.fixture
def build(boxwright, tmp_path):
    onnx.save(pose_export(), tmp_path / "blobs.onnx")
    onnx.save(classifier_export(), tmp_path / "colours.onnx")
    return lambda *arguments: boxwright("build", *arguments, "--device", "cpu")


def test_the_server_and_every_drawing_use_the_range(build, boxwright):
    assert "-300:720" in build("blobs.onnx", "--value-range", "-300:720").out
    Path("thermal.tif").write_bytes(thermal(PICTURE))
    Path("plain.png").write_bytes(encoded(PICTURE))
    write_yolo(Path(), [(thermal(PICTURE), [box_line(0, BOX), box_line(1, (0, 0, 20, 20))])])

    with serving(REPO.absolute(), {}) as server, running_gateway(server.grpc_url) as gateway:
        url = ("--url", server.grpc_url)
        ended = boxwright("detect", "blobs", "thermal.tif", "plain.png", "--json", "-o", "drawn", *url)
        scored = boxwright("eval", "blobs", "--data", ".", "--plots", "plots", *url)
        reply = gateway.post("detect/blobs?format=png", thermal(PICTURE), "image/tiff")

    deep, plain = (json.loads(line)["detections"] for line in ended.out.splitlines())
    assert deep == plain and deep[0]["box"] == list(BOX)
    expected = np.asarray(Image.open("drawn/plain.png"))
    assert np.array_equal(Image.open("drawn/thermal.tif"), expected)
    assert reply.status == 200, reply.data
    assert np.array_equal(Image.open(io.BytesIO(reply.data)), expected)
    assert not scored.status and Path("plots/worst-01.jpg").is_file()


def test_a_builds_check_images_need_the_range_and_use_it(build):
    Path("images").mkdir()
    for number in range(12):
        picture = np.full((32, 32, 3), np.roll([250, 10, 0], number), np.uint8)
        Path(f"images/{number}.tif").write_bytes(thermal(picture))
    checked = ("colours.onnx", "--precision", "fp16", "--check-images", "images")

    refused, built = build(*checked), build(*checked, "--value-range", "auto")

    assert refused.status == 1 and "--value-range auto" in refused.err
    assert not built.status and "check passed" in built.err and "skipped" not in built.err
    assert read_manifest(repository.current_folder(REPO, "colours")).serving.limits.value_range == "auto"


def test_calibration_sees_deep_files_through_the_range(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    plain = sorted(write_pictures(tmp_path, 2).glob("*.png"))
    deep = [path.with_suffix(".tif") for path in plain]
    for source, target in zip(plain, deep, strict=True):
        target.write_bytes(thermal(np.asarray(Image.open(source))))

    def limits(images, value_range):
        model = with_serving(cell_detector(), limits=Limits(value_range=value_range))
        return calibrate(model, {"model.onnx": ["values"]}, images, "minmax")

    assert limits(plain, None) == limits(deep, (-300, 720)) != limits(deep, (-300, 2000))


@pytest.mark.parametrize(
    ("flags", "cause"), [(["9:1"], "LOW below HIGH"), (["auto", "--tensors"], "does no preprocessing")]
)
def test_a_range_that_is_wrong_or_would_do_nothing_is_refused(flags, cause, build):
    ended = build("blobs.onnx", "--value-range", *flags)

    assert ended.status and cause in ended.err and not REPO.exists()
