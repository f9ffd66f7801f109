"""Trained pose, oriented and classifying models against their own frameworks' results."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from boxwright.cuda import engines
from boxwright.manifest import BuilderOptions
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import Parameters
from boxwright_tools import evaluation
from boxwright_tools.building import BuildOptions, build_model, sources
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.checkset import as_detections
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.datasets.annotated_images import open_coco
from boxwright_tools.datasets.yolo.dataset import in_pixels, open_yolo
from boxwright_tools.repository import current_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
on_both_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture
def results_of(device, tmp_path):
    """As `build` serves it on the device: FP32 on the CPU, and FP16 on the GPU."""

    def run(source, paths, thresholds):
        options = BuildOptions(device=device, layout="fused", max_batch=2)
        manifest = build_model(str(source), "model", tmp_path, options).manifest
        assert manifest.steps[0].batched
        assert manifest.precision == ("fp32" if device == "cpu" else "fp16")
        with open_pipeline(current_folder(tmp_path, "model")) as pipeline:
            results = pipeline.detect([path.read_bytes() for path in paths], thresholds)
        return [as_detections(found, manifest.detector.labels) for found in results], manifest.detector.labels

    return run


@pytest.fixture
def coco(data_dir):
    return open_coco(data_dir / "coco" / "val", data_dir / "coco" / "person_keypoints.json")


@on_both_devices
@pytest.mark.parametrize(
    ("name", "box_ap", "keypoint_ap"), [("yolo11n-pose", 0.4704, 0.4534), ("yolo26n-pose", 0.4464, 0.5159)]
)
def test_pose_matches_the_reference(name, box_ap, keypoint_ap, device, results_of, coco, data_dir):
    results, labels = results_of(
        data_dir / "models" / f"{name}.onnx", coco.paths, Parameters(0.001, 0.7, 100)
    )

    ids = [image.id for image in coco.annotations.images]
    scores = evaluation.score(coco.annotations, dict(zip(ids, results, strict=True)), labels)
    print(f"{name} {device}: box AP {scores.box.ap:.4f}, keypoint AP {scores.keypoints.ap:.4f}")
    tolerance = 0.002 if device == "cpu" else 0.004
    assert (scores.box.ap, scores.keypoints.ap) == pytest.approx((box_ap, keypoint_ap), abs=tolerance)


@on_both_devices
def test_oriented_boxes_match_the_reference(device, results_of, data_dir):
    dota = open_yolo(data_dir / "dota" / "data.yaml")

    results, labels = results_of(
        data_dir / "models" / "yolo26n-obb.onnx", dota.paths, Parameters(0.001, 0.7, 300)
    )

    found = {image.id: each for image, each in zip(dota.annotations.images, results, strict=True)}
    annotations = in_pixels(dota.annotations, {number: each.image_size for number, each in found.items()})
    ap = evaluation.score(annotations, found, labels).oriented.ap
    print(f"yolo26n-obb {device}: oriented AP {ap:.4f}")
    assert ap == pytest.approx(0.8456, abs=0.002 if device == "cpu" else 0.01)


def ultralytics_top_classes(data_dir, coco):
    rows = json.loads((data_dir / "coco" / "reference" / "yolo26n-cls.json").read_text())
    by_id = {row["image_id"]: row["top5"][0] for row in rows}
    return [by_id[image.id] for image in coco.annotations.images]


def hub_top_classes(name, paths):
    import timm
    import torch
    import transformers

    pictures = (Image.open(path).convert("RGB") for path in paths)
    if not name.startswith("timm/"):
        classify = transformers.pipeline("image-classification", name, device="cpu")
        inputs = (classify.image_processor(images=picture, return_tensors="pt") for picture in pictures)
        with torch.inference_mode():
            return [int(classify.model(**each).logits.argmax()) for each in inputs]
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    with torch.inference_mode():
        return [int(model(transform(picture)[None]).argmax()) for picture in pictures]


@on_both_devices
@pytest.mark.parametrize(
    "name",
    ["yolo26n-cls.onnx", "timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"],
)
def test_a_classifier_has_its_own_frameworks_top_class(name, device, results_of, coco, data_dir):
    is_file = Path(name).suffix == ".onnx"

    results, _ = results_of(
        data_dir / "models" / name if is_file else name, coco.paths, Parameters(0, 0.7, 1)
    )

    theirs = ultralytics_top_classes(data_dir, coco) if is_file else hub_top_classes(name, coco.paths)
    same = np.equal([found.class_ids[0] for found in results], theirs)
    print(f"{name} {device}: the same top class on {same.sum()} of {len(same)} photos")
    assert same.mean() >= (0.99 if device == "cpu" else 0.98)


@pytest.mark.parametrize("name", ["yolo11n-pose", "yolo26n-pose", "yolo26n-obb", "yolo26n-cls"])
def test_fp16_passes_its_check_and_builds_in_tensorrt(name, data_dir):
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX works without a GPU")
    prepared = sources.prepare(str(data_dir / "models" / f"{name}.onnx"), SourceOptions())

    half = reduce_precision(prepared, PrecisionOptions(precision="fp16"))

    assert engines.build_plan(half.graphs["model.onnx"].SerializeToString(), 16, BuilderOptions())
