from pathlib import Path

import onnx
import pytest

from boxwright.pipeline.detection import open_pipeline
from boxwright_tools import repository
from tests.families.altering import restated
from tests.support.graphs import blob_picture
from tests.support.task_exports import classifier_export, pose_export

REPO = Path("model_repository")
PICTURE = blob_picture(
    128,
    256,
    ((10, 10, 50, 50), (250, 0, 0)),
    ((90, 20, 130, 90), (0, 220, 0)),
    ((160, 9, 240, 70), (0, 0, 200)),
)


@pytest.fixture
def build(boxwright, tmp_path):
    names = str(["red", "green, or teal", "blue"])
    onnx.save(restated(pose_export(), names=names), tmp_path / "blobs.onnx")
    onnx.save(classifier_export(), tmp_path / "colours.onnx")
    onnx.save(restated(classifier_export(softmax=False)), tmp_path / "bare.onnx")
    (tmp_path / "names.txt").write_text("rouge\nvert\nbleu\n")
    return lambda *arguments: boxwright("build", *arguments, "--device", "cpu")


def second_classes():
    with open_pipeline(repository.current_folder(REPO, "blobs")) as pipeline:
        (found,) = pipeline.detect([PICTURE])
        labels = pipeline.workspace.model.stages[0].model.labels
    return [labels[number] if number >= 0 else None for number in found.fields["det_second_classes"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ["red", "green", "blue"]),
        (["--then-for", ' blue , "green, or teal",'], [None, "green", "blue"]),
        (["--then-for", "red", "--then-for", "blue", "--then-labels", "names.txt"], ["rouge", None, "bleu"]),
    ],
)
def test_the_chosen_boxes_are_classified(flags, expected, build):
    ended = build("blobs.onnx", "--then", "colours.onnx", *flags)

    assert not ended.status
    assert "then      colours.onnx, on " in ended.out
    assert "short side 32" in ended.out
    assert second_classes() == expected


def test_a_classifier_that_needs_flags_is_built_first(build):
    refused = build("blobs.onnx", "--then", "bare.onnx")
    build("bare.onnx", "--family", "classifier", "--labels", "names.txt", "--mean", 0, "--std", 255)
    build("blobs.onnx", "--then", f"{REPO}/bare/")

    assert "--then REPO/NAME" in refused.err
    assert "no model 'bear'; it has: bare, blobs" in build("blobs.onnx", "--then", f"{REPO}/bear").err
    assert second_classes() == ["rouge", "vert", "bleu"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "blobs.onnx --then colours.onnx --then-for bleu",
            "--then: the model has no label 'bleu'; the nea",
        ),
        ("blobs.onnx --then colours.onnx --then-for red=0.5", "labels alone"),
        ("blobs.onnx --then colours.onnx --then-for ,", "names no label"),
        ("blobs.onnx --then-for red", "needs --then"),
        ("blobs.onnx --then missing.onnx", "--then: there is no file missing.onnx"),
        ("blobs.onnx --then colours.onnx --then-labels coco", "see --then-labels"),
        ("blobs.onnx --then colours.onnx --tensors", "--then needs boxes"),
        ("colours.onnx --then blobs.onnx", "name the detector first"),
        (
            "blobs.onnx --then a=colours.onnx@rde",
            "--then a: the model has no label 'rde'; the nearest are red",
        ),
        ("blobs.onnx --then a=blobs.onnx@a", "'a' is itself, which makes a loop"),
        (
            "blobs.onnx --then a=blobs.onnx@b --then b=blobs.onnx@a",
            "'b' is a later stage, which makes a loop",
        ),
        ("blobs.onnx --then a=colours.onnx --then b=colours.onnx@a", "'a' finds no objects"),
        ("blobs.onnx --then colours.onnx --then colours.onnx", "two stages are named 'second'"),
        ("blobs.onnx --then score=colours.onnx", "'score' clashes with a key"),
        ("blobs.onnx --then red=blobs.onnx", "'red' clashes with an earlier detector's label"),
        ("blobs.onnx --then a-b=colours.onnx", "'a-b' cannot name a stage"),
        ("blobs.onnx --then a=@red", "names no source"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(arguments, message, build):
    ended = build(*arguments.split())

    assert ended.status
    assert message in ended.err
    assert not REPO.exists()


def test_a_stage_can_follow_a_named_one_and_a_path_may_hold_any_sign(build, boxwright):
    Path("colours.onnx").rename("lr=0.1@2.onnx")

    build("blobs.onnx", "--then", "part=blobs.onnx@red", "--then", "lr=0.1@2.onnx@part", "--then-limit", 7)

    stages = repository.open_model(REPO, "blobs").manifest.detector.stages
    assert [(each.name, each.class_ids, each.most_objects) for each in stages] == [
        ("part", (0,), 7),
        ("second", (3, 4, 5), 7),
    ]
    assert "pose, then part (detector), then second (class)" in boxwright("list").out


def test_inspect_shows_both_networks(build, boxwright):
    ended = boxwright("inspect", "blobs.onnx", "--then", "colours.onnx", "--then-for", "blue")

    assert "boxes and 17 keypoints" in ended.out
    assert "colours.onnx, on the boxes of these labels: 1 (blue)" in ended.out
