"""A trained Mask R-CNN's served AP against torchvision's. BOXWRIGHT_SHAPES is train_shapes.py's folder."""

import json

import cv2
import pytest
import torch

from benchmarks import train_shapes
from boxwright_client import Client
from boxwright_tools import evaluation
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.server.supervisor import running_server
from tests.maskrcnn import exports

TOLERANCE = 0.005
THRESHOLDS = {"score_threshold": train_shapes.SCORE_THRESHOLD, "iou_threshold": train_shapes.IOU_THRESHOLD}

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def reference(shapes):
    scores = json.loads((shapes / "torchvision.json").read_text())
    assert scores["mask_ap"] > 0.5
    return scores


@pytest.fixture(scope="module")
def trained(shapes):
    model = train_shapes.small_maskrcnn()
    model.load_state_dict(torch.load(shapes / "shapes.pth", weights_only=True))
    return model.eval()


def served_ap(source, shapes, repo, mask_rule=None, **options):
    size = (train_shapes.HEIGHT, train_shapes.WIDTH)
    described = SourceOptions(size=size, labels=str(shapes / "labels.txt"), mask_rule=mask_rule)
    chosen = BuildOptions(source=described, **options)
    labels = build_model(str(source), "shapes", repo, chosen).manifest.detector.labels
    annotations = evaluation.read_annotations(shapes / "instances.json")
    paths = [shapes / "val" / image.file_name for image in annotations.images]
    with running_server(repo) as server, Client(server.grpc_url) as client:
        answers = client.detect_many("shapes", paths, **THRESHOLDS)
        found = {image.id: answer for image, answer in zip(annotations.images, answers, strict=True)}
    scores = evaluation.score(annotations, found, labels)
    print(f"{source.name} {mask_rule} {options}: box AP {scores.box.ap:.4f}, mask AP {scores.mask.ap:.4f}")
    return {"box_ap": scores.box.ap, "mask_ap": scores.mask.ap}


@pytest.mark.slow
def test_the_checkpoint_on_the_cpu(shapes, reference, tmp_path):
    assert served_ap(shapes / "shapes.pth", shapes, tmp_path, device="cpu") == pytest.approx(
        reference, abs=TOLERANCE
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fused", "ensemble"])
def test_the_checkpoint_on_the_gpu_in_fp16(shapes, reference, layout, tmp_path):
    options = {
        "layout": layout,
        "max_batch": 2,
        "instances": {"": 1},
        "precision": PrecisionOptions(precision="fp16"),
    }
    served = served_ap(shapes / "shapes.pth", shapes, tmp_path, device="gpu", **options)
    assert served == pytest.approx(reference, abs=TOLERANCE)


@pytest.fixture(scope="module")
def example(shapes):
    return train_shapes.as_tensor(cv2.imread(str(shapes / "val" / "0004.jpg"), cv2.IMREAD_COLOR_RGB))


@pytest.mark.slow
def test_torchvisions_export(shapes, reference, trained, example, tmp_path):
    source = exports.export_torchvision(trained, example, tmp_path / "torchvision.onnx")
    assert served_ap(source, shapes, tmp_path / "repo", device="cpu") == pytest.approx(
        reference, abs=TOLERANCE
    )


@pytest.fixture(scope="module", params=[False, True], ids=["28x28", "full-size"])
def mmdeploy_file(request, trained, example, tmp_path_factory):
    path = tmp_path_factory.mktemp("mmdeploy") / "mmdeploy.onnx"
    return exports.export_mmdeploy(trained, example, path, full_size=request.param)


@pytest.fixture(scope="module")
def reference_pasted_as_mmdetection(shapes, trained):
    def paste(planes, boxes, size):
        return exports.paste_as_mmdetection(planes, boxes, *size)[:, None]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchvision.models.detection.transform.paste_masks_in_image", paste)
        scores = train_shapes.torchvision_ap(trained, shapes)
    print(f"torchvision with MMDetection's pasting: {scores}")
    return scores


@pytest.mark.slow
def test_mmdeploys_layout_matches_mmdetections_pasting(
    mmdeploy_file, shapes, reference_pasted_as_mmdetection, reference, tmp_path
):
    served = served_ap(mmdeploy_file, shapes, tmp_path, device="cpu")
    assert served == pytest.approx(reference_pasted_as_mmdetection, abs=TOLERANCE)
    assert served["mask_ap"] >= reference["mask_ap"] - TOLERANCE


@pytest.mark.slow
def test_mmdeploys_layout_matches_torchvision_under_its_mask_rule(mmdeploy_file, shapes, reference, tmp_path):
    served = served_ap(mmdeploy_file, shapes, tmp_path, mask_rule="torchvision", device="cpu")
    assert served == pytest.approx(reference, abs=TOLERANCE)
