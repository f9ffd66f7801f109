"""Trained models against their own frameworks' results on a sample of COCO."""

from dataclasses import replace
from typing import NamedTuple

import pytest

from boxwright.cuda import engines
from boxwright.manifest import BuilderOptions
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import Parameters
from boxwright_tools import evaluation
from boxwright_tools.building import BuildOptions, build_model, families, sources
from boxwright_tools.building.graphs.onnx_file import load_onnx
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.checkset import as_detections
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.repository import current_folder


class Reference(NamedTuple):
    box_ap: float
    mask_ap: float | None = None
    iou: float = 0.7
    options: SourceOptions = SourceOptions()
    score: float = 0.001
    people_only: bool = False
    cpu_loss: float = 0.003
    gpu_loss: float = 0.005


CLOSELY = {"cpu_loss": 0.002, "gpu_loss": 0.004}
REFERENCES = {
    "yolov8n": Reference(0.3723, cpu_loss=0.002, gpu_loss=0.003),
    "yolov8n-seg": Reference(0.3697, mask_ap=0.3056, cpu_loss=0.001),
    "yolo26n": Reference(0.3977),
    "yolov5n": Reference(0.2977, iou=0.6),
    "yolox_nano": Reference(0.2858, options=SourceOptions(family="yolox", labels="coco")),
    # These two references are at the thresholds of the graph's own NMS.
    "picodet_xs": Reference(0.2582, None, 0.6, SourceOptions(labels="coco"), 0.025, **CLOSELY),
    "rtmdet_nano_person": Reference(0.4068, None, 0.6, SourceOptions(size=(320, 320)), 0.05, True, **CLOSELY),
    "deimv2_atto": Reference(0.2647, options=SourceOptions(labels="coco"), **CLOSELY),
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", REFERENCES)
def test_accuracy_matches_the_reference(name, device, data_dir, tmp_path):
    reference = REFERENCES[name]
    options = BuildOptions(
        source=source_options(reference, tmp_path), device=device, layout="fused", max_batch=2
    )
    built = build_model(str(data_dir / "models" / f"{name}.onnx"), "model", tmp_path, options)
    detector = built.manifest.detector
    truth = "person_keypoints.json" if reference.people_only else "instances.json"
    annotations = evaluation.read_annotations(data_dir / "coco" / truth)
    files = [(data_dir / "coco" / "val" / image.file_name).read_bytes() for image in annotations.images]

    with open_pipeline(current_folder(tmp_path, "model")) as pipeline:
        results = pipeline.detect(
            files, Parameters(reference.score, reference.iou, 100), masks=bool(detector.masks)
        )
    found = {
        image.id: as_detections(result, detector.labels)
        for image, result in zip(annotations.images, results, strict=True)
    }
    scores = evaluation.score(annotations, found, detector.labels)

    print(f"{name} {device} {built.manifest.precision}: box AP {scores.box.ap:.4f}, masks {scores.mask}")
    loss = reference.cpu_loss if device == "cpu" else reference.gpu_loss
    assert detector.network[0].batched
    assert scores.box.ap >= reference.box_ap - loss
    assert reference.mask_ap is None or scores.mask.ap >= reference.mask_ap - loss


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_tensorrt_builds_it_in_fp32_and_fp16(name, data_dir, tmp_path):
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX works without a GPU")
    prepared = sources.prepare(
        str(data_dir / "models" / f"{name}.onnx"), source_options(REFERENCES[name], tmp_path)
    )

    for model in (prepared, reduce_precision(prepared, PrecisionOptions(precision="fp16"))):
        assert engines.build_plan(model.graphs["model.onnx"].SerializeToString(), 32, BuilderOptions())


@pytest.mark.parametrize(
    ("name", "family", "note"),
    [
        ("yolo26n", None, "plausible objects"),
        ("picodet_xs", None, "It gives the graph's own detections, at its thresholds"),
        ("rtmdet_nano_person", "yolov8", "It gives the graph's own detections, at its thresholds"),
        ("rtmdet_nano_person", None, "It gives the graph's own detections, at its thresholds"),
        ("deimv2_atto", None, "plausible objects"),
    ],
)
def test_a_trained_model_passes_its_check_uncorrected(name, family, note, data_dir):
    model = load_onnx(data_dir / "models" / f"{name}.onnx")

    found = families.identify(model, SourceOptions(family=family, size=(320, 320)))

    assert not found.corrections
    assert note in found.notes[0]


def source_options(reference, folder):
    if not reference.people_only:
        return reference.options
    (folder / "labels.txt").write_text("person")
    return replace(reference.options, labels=str(folder / "labels.txt"))
