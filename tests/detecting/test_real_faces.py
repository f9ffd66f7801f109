"""YuNet on COCO's frontal faces, before and after `--blur`."""

import json

import numpy as np
import pytest

from boxwright.pipeline.detection import open_pipeline
from boxwright_client.contract import Parameters
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.precision.checkset import as_detections
from boxwright_tools.detecting.annotated import as_seen, encoded
from boxwright_tools.detecting.blurring import blur
from boxwright_tools.repository import current_folder


def covered(noses, found, score):
    def is_covered(image, nose):
        boxes = found[image].filter(min_score=score).boxes
        return ((boxes[:, :2] <= nose) & (nose <= boxes[:, 2:])).all(axis=1).any()

    return {number for number, each in enumerate(noses) if is_covered(*each)}


@pytest.mark.slow
def test_yunet_finds_faces_and_none_of_them_once_they_are_blurred(data_dir, tmp_path):
    people = json.loads((data_dir / "coco/person_keypoints.json").read_text())
    # Frontal faces show a nose and both eyes.
    frontal = [each for each in people["annotations"] if each["keypoints"][2:9:3] == [2, 2, 2]]
    noses = [(each["image_id"], np.array(each["keypoints"][:2])) for each in frontal]
    names = {image["id"]: image["file_name"] for image in people["images"]}
    files = {image: (data_dir / "coco/val" / names[image]).read_bytes() for image, _ in noses}
    model = str(data_dir / "faces/yunet_n_dynamic.onnx")
    labels = build_model(model, "faces", tmp_path, BuildOptions(device="cpu")).manifest.detector.labels
    with open_pipeline(current_folder(tmp_path, "faces")) as pipeline:

        def detect():
            results = pipeline.detect(list(files.values()), Parameters())
            return {image: as_detections(each, labels) for image, each in zip(files, results, strict=True)}

        before = detect()
        for image, found in before.items():
            blur(pixels := as_seen(files[image], found), found, {0})
            files[image] = encoded(pixels, ".jpg", 92)
        after = detect()
    print([len(covered(noses, found, score)) for found in (before, after) for score in (0.25, 0.6)])
    assert len(noses) == 94 and len(covered(noses, before, 0.6)) >= 90
    assert not covered(noses, after, 0.25) & covered(noses, before, 0.25)
    assert not covered(noses, after, 0.6)
