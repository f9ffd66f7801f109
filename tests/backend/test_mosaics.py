"""YOLOv8n with tiles, on large pictures made of COCO's photos."""

import json

import cv2
import numpy as np
import pytest

from boxwright.pipeline.detection import open_pipeline
from boxwright_client import Detections
from boxwright_client.contract import Parameters
from boxwright_tools import evaluation
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.repository import current_folder

# The second mosaic's photos are others, from a little over half their size to three times it.
ZOOMS = [3] * 2 + [1.5] * 7 + [1] * 20 + [0.6] * 22
WIDTH = 5200


def second_mosaic(coco, folder):
    instances = json.loads((coco / "instances.json").read_text())
    photos = sorted(instances["images"], key=lambda image: image["id"])[54:]
    canvas, annotations = np.full((WIDTH, WIDTH, 3), 114, np.uint8), []
    left = top = bottom = 0
    for photo, zoom in zip(photos, ZOOMS, strict=False):
        pixels = cv2.imread(str(coco / "val" / photo["file_name"]))
        method = cv2.INTER_CUBIC if zoom > 1 else cv2.INTER_AREA
        pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=method)
        height, width = pixels.shape[:2]
        if left + width > WIDTH:
            left, top = 0, bottom + 10
        canvas[top : top + height, left : left + width] = pixels
        for each in instances["annotations"]:
            if each["image_id"] == photo["id"]:
                box = (np.array(each["bbox"]) * zoom + (left, top, 0, 0)).tolist()
                kept = {key: each[key] for key in ("id", "category_id", "iscrowd")}
                annotations.append(kept | {"image_id": 1, "bbox": box, "area": each["area"] * zoom**2})
        left, bottom = left + width + 10, max(bottom, top + height)
    cv2.imwrite(str(folder / "mosaic.jpg"), canvas[:bottom], [cv2.IMWRITE_JPEG_QUALITY, 85])
    images = [{"id": 1, "file_name": "mosaic.jpg"}]
    (folder / "mosaic.json").write_text(
        json.dumps(instances | {"images": images, "annotations": annotations})
    )
    return folder


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mosaic", ["shared", "second"])
@pytest.mark.parametrize(("score", "least_ap"), [(0.3, 0.29), (0.001, 0.33)])
def test_tiles_find_the_objects_of_a_mosaic(mosaic, score, least_ap, device, data_dir, tmp_path):
    folder = data_dir / "tiling" if mosaic == "shared" else second_mosaic(data_dir / "coco", tmp_path)
    options = BuildOptions(device=device, layout="fused")
    built = build_model(str(data_dir / "models" / "yolov8n.onnx"), "model", tmp_path / "repo", options)
    labels, jpeg = built.manifest.detector.labels, (folder / "mosaic.jpg").read_bytes()
    with open_pipeline(current_folder(tmp_path / "repo", "model")) as pipeline:
        (found,) = pipeline.detect([jpeg], Parameters(score, max_detections=1000, tile_size=640))
    annotations = evaluation.read_annotations(folder / "mosaic.json")
    named = Detections(*found[:3], [labels[each] for each in found.class_ids], found.image_size)
    ap = evaluation.score(annotations, {annotations.images[0].id: named}, labels).box.ap
    print(f"{mosaic} mosaic at score {score}: AP {ap:.4f}")
    assert ap >= least_ap
