import json

import pytest

from boxwright.manifest import MANIFEST_FILE, read_manifest
from boxwright_client.contract import Parameters, parse_parameters
from boxwright_client.errors import BoxwrightError, InvalidInputError
from tests.support.graphs import blob_detector


def test_a_manifest_reads_back_as_written(tmp_path):
    prepared = blob_detector(masks=True)
    prepared.save(tmp_path)
    assert read_manifest(tmp_path) == prepared.manifest


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda manifest: manifest.update(format=99, novelty=1), "format 99.*upgrade"),
        (lambda manifest: manifest["model"]["network"][0].update(file="../other.onnx"), r"network\[0\].file"),
        (lambda manifest: manifest["model"]["recipe"].update(height=0), "recipe.height"),
    ],
)
def test_a_bad_manifest_names_the_field(tmp_path, damage, message):
    blob_detector().save(tmp_path)
    manifest = json.loads((tmp_path / MANIFEST_FILE).read_bytes())
    damage(manifest)
    (tmp_path / MANIFEST_FILE).write_text(json.dumps(manifest))
    with pytest.raises(BoxwrightError, match=message):
        read_manifest(tmp_path)


def test_integers_and_tritons_own_parameters_are_accepted():
    parameters = {"score_threshold": 0, "max_detections": 5.0, "triton_enable_empty_final_response": True}
    assert parse_parameters(parameters) == Parameters(
        0.0, 0.7, 5, chosen=("score_threshold", "max_detections")
    )


@pytest.mark.parametrize(
    "parameters",
    [
        {"conf": 0.5},
        {"score_threshold": "0.5"},
        {"score_threshold": float("nan")},
        {"iou_threshold": 1.1},
        {"iou_threshold": True},
        {"max_detections": 0},
        {"max_detections": 1001},
        {"max_detections": 2.5},
    ],
)
def test_a_bad_parameter_is_named(parameters):
    with pytest.raises(InvalidInputError, match=next(iter(parameters))):
        parse_parameters(parameters)
