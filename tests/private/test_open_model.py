import sys
from pathlib import Path

import psutil
import pytest
from PIL import Image

from boxwright_client import BoxwrightError, InvalidInputError
from boxwright_tools import open_model
from boxwright_tools.cli.build_keywords import request_from_keywords
from tests.support.programs import run

FORGETFUL = """
import psutil
from boxwright_tools import open_model
results = open_model("yolov8n.onnx").detect_many(["street.jpg"])
print(len(next(results)), end=" ")
del results
print(psutil.Process().children(), end=" ")
never_closed = open_model("yolov8n.onnx")
print(len(never_closed.detect("street.jpg")))
"""


def test_a_model_has_the_clients_methods_and_ends_with_its_block():
    others = set(psutil.Process().children(recursive=True))
    with open_model(Path("yolov8n.onnx")) as model:
        found = model.detect(Image.open("street.jpg"), score_threshold=0.5)
        assert (found.labels, found.boxes.round().tolist()) == (["person"], [[96, 64, 128, 96]])
        assert list(map(len, model.detect_many(["street.jpg"] * 2, classes="car"))) == [0, 0]
        assert [len(frame.detections) for frame in model.detect_video("street.jpg")] == [1]
        assert model.describe().name == "yolov8n"
    assert set(psutil.Process().children(recursive=True)) <= others


@pytest.mark.slow
def test_a_model_that_is_never_closed_ends_with_its_last_use_or_the_program(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert run(sys.executable, "-c", FORGETFUL, timeout=200) == "1 [] 1\n"
    assert not list(tmp_path.glob("boxwright-*"))


def test_keywords_are_builds_options():
    keywords = {"size": (384, 640), "mean": [1, 2, 3], "value_range": (0, 4095), "labels": Path("a.txt")}
    keywords |= {
        "multi_label": False,
        "oriented": False,
        "skip_checks": True,
        "family": None,
        "device": "cpu",
    }
    keywords |= {"keep_fp32": ["a*", "b*"], "instances": {"fused": 2}, "name": "mine"}
    request = request_from_keywords("-odd.onnx", keywords)
    options, source = request.options, request.options.source
    assert (request.source, request.name, options.device) == ("-odd.onnx", "mine", "cpu")
    assert (source.size, source.value_range, source.recipe) == ((384, 640), (0, 4095), {"mean": [1, 2, 3]})
    assert (source.labels, source.multi_label, source.oriented, source.skip_checks) == (
        "a.txt",
        False,
        False,
        True,
    )
    assert (options.precision.keep_fp32, options.instances) == (("a*", "b*"), {"fused": 2})


@pytest.mark.parametrize(
    ("keywords", "error", "cause"),
    [
        ({"lables": "coco"}, TypeError, "'lables'.*labels"),
        ({"repo": "models"}, TypeError, "'repo'"),
        ({"device": "tpu"}, InvalidInputError, "--device.*tpu"),
        ({"size": (1, 2, 3)}, InvalidInputError, "height and width"),
        ({"labels": ["cat", "dog"]}, InvalidInputError, "takes a file"),
        ({"name": "two words"}, BoxwrightError, "cannot name a model"),
    ],
)
def test_a_wrong_keyword_is_refused_before_the_build(keywords, error, cause):
    with pytest.raises(error, match=cause):
        open_model("yolov8n.onnx", **keywords)
