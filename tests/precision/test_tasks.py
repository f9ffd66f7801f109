"""Reduced precision for keypoints, oriented boxes, classifiers and a second stage."""

import numpy as np
import pytest
from onnx import TensorProto

from boxwright.cuda import engines
from boxwright.manifest import BuilderOptions
from boxwright_client.errors import BoxwrightError
from boxwright_tools import repository
from boxwright_tools.building.graphs.builder import HEAD
from boxwright_tools.building.precision import PrecisionOptions, default_check, half_policy
from boxwright_tools.building.precision.layers import TensorSummary, element_types
from boxwright_tools.building.precision.prebuilt_engines import build_engines
from boxwright_tools.building.precision.reduction import reduce_precision
from tests.families.altering import rewritten
from tests.precision.test_half import half_nodes
from tests.precision.tiny import cell_detector
from tests.support.field_graphs import with_stage
from tests.support.graphs import parse_graph
from tests.support.server import with_serving
from tests.support.task_exports import classifier_export, oriented_export, pose_export, prepared_from

FP16 = PrecisionOptions(precision="fp16")
EXPORTS = {
    "pose": pose_export,
    "pose without confidences": lambda: pose_export(5, 2, end_to_end=True),
    "oriented": oriented_export,
    "classifier": lambda: classifier_export(softmax=False),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_head_stays_in_fp32_and_builds_in_tensorrt(name, pictures, rtx):
    reduced = reduce_precision(prepared_from(EXPORTS[name]()), FP16)

    half = half_nodes(reduced)
    assert any("Conv" in node for node in half)
    assert not {node for node in half if node.startswith(HEAD)}
    assert engines.build_plan(reduced.graphs["model.onnx"].SerializeToString(), 4, BuilderOptions())


def test_an_angles_sigmoid_stays_fp32_although_it_looks_like_a_score():
    model = parse_graph(
        """head (float[batch,1,8,8] features) => (float[batch,1,8,8] score, float[batch,1,8,8] cos) {
            logits = Conv(features, weights)
            score = Sigmoid(logits)
            turn = Sigmoid(logits)
            angle = Mul(turn, pi)
            cos = Cos(angle)
        }""",
        weights=np.ones((1, 1, 1, 1), np.float32),
        pi=np.float32(np.pi),
    )
    for node in model.graph.node:
        node.name = node.output[0]
    survey = dict.fromkeys(("score", "turn"), TensorSummary(1.0, (1, 1, 21504)))

    assert half_policy.choose_half(model, element_types(model), survey, ()) == {"logits", "score"}


@pytest.mark.parametrize(
    ("make", "errors"),
    [(lambda: pose_export(1), [60, 0, 0]), (oriented_export, [1.5])],
    ids=["pose", "oriented"],
)
def test_fields_that_fp16_spoils_fail_both_checks(make, errors, pictures, monkeypatch):
    """The fields gain a layer's rounding error, magnified: nothing in FP32, and `errors` in FP16."""

    def spoiled(builder, head):
        rounded = builder.op("Conv", "images", np.zeros((1, 3, 1, 1), np.float32), np.float32([1 + 2**-12]))
        error = builder.op("Sub", builder.reshape(builder.op("GlobalMaxPool", rounded), 0, 1, 1), 1 + 2**-12)
        return builder.op(
            "Add", head, builder.op("Mul", error, np.float32([0] * 7 + errors)[:, None] * 2**12)
        )

    monkeypatch.setattr(default_check, "_FEWEST_OBJECTS", 1)
    spoilt = prepared_from(rewritten(make(), spoiled))

    with pytest.raises(BoxwrightError, match="of agreement with FP32 on the trial photos"):
        reduce_precision(spoilt, FP16)
    mended = reduce_precision(spoilt, PrecisionOptions(precision="fp16", check_images=pictures))
    assert [node.split("/")[1] for node in half_nodes(mended) if "Conv" in node] == ["model"]


def test_annotations_without_keypoints_cannot_check_a_pose_model(pictures):
    options = PrecisionOptions(
        precision="fp16", check_images=pictures, annotations=pictures / "instances.json"
    )

    with pytest.raises(BoxwrightError, match=r"only boxes.*leave out --annotations"):
        reduce_precision(prepared_from(pose_export()), options)
    with pytest.raises(BoxwrightError, match=r"a classifier .*leave out --annotations"):
        reduce_precision(prepared_from(classifier_export()), options)


def test_a_classifier_is_compared_on_each_trial_photo(capsys):
    reduce_precision(prepared_from(classifier_export()), FP16)

    assert "on 4 objects in the trial photos" in capsys.readouterr().err


@pytest.fixture(scope="module")
def classifier():
    return prepared_from(classifier_export())


def test_a_second_stage_is_checked_on_the_boxes_that_it_will_get(classifier, pictures, capsys):
    both = with_stage(cell_detector(), classifier, (0, 2))
    annotations = pictures / "instances.json"

    reduced = reduce_precision(
        both, PrecisionOptions(precision="fp16", check_images=pictures, annotations=annotations)
    )

    first, second = capsys.readouterr().err.split("the second stage:")
    assert "of AP on 10 images" in first
    assert "of agreement with FP32 on 20 images" in second
    stage = reduced.manifest.detector.stages[0]
    assert (reduced.manifest.precision, stage.precision, stage.class_ids) == ("fp16", "fp16", (0, 2))
    assert {"stem", "/model/Conv_1"} <= half_nodes(reduced)


def test_a_second_stage_is_calibrated_and_quantised_too(pictures):
    def widened(builder, logits):
        wide = builder.op("MatMul", logits, np.eye(3, 16, dtype=np.float32))
        return builder.slice(builder.op("MatMul", wide, np.eye(16, dtype=np.float32)), 1, 0, 3)

    wide = prepared_from(rewritten(classifier_export(softmax=False), widened))

    reduced = reduce_precision(
        with_stage(cell_detector(), wide, None),
        PrecisionOptions(precision="int8", calibration=pictures),
    )

    assert len(reduced.graphs) == 2
    for graph in reduced.graphs.values():
        assert TensorProto.INT8 in {weight.data_type for weight in graph.graph.initializer}


def test_images_with_none_of_its_objects_cannot_check_a_second_stage(classifier, pictures):
    both = with_stage(cell_detector(), classifier, ())

    with pytest.raises(BoxwrightError, match=r"the second stage: .* only 0 boxes"):
        reduce_precision(both, PrecisionOptions(precision="fp16", check_images=pictures))


def test_a_pattern_may_be_for_either_network_but_not_for_neither(classifier):
    both = with_stage(cell_detector(), classifier, None)

    half = half_nodes(
        reduce_precision(both, PrecisionOptions(precision="fp16", keep_fp32=("stem", "/model/*")))
    )

    assert {"stem", "/model/Conv_1", "first"} & half == {"first"}
    with pytest.raises(BoxwrightError, match="matches no layer"):
        reduce_precision(both, PrecisionOptions(precision="fp16", keep_fp32=("nothing",)))
    with pytest.raises(BoxwrightError, match="--keep-fp32 has no effect"):
        reduce_precision(both, PrecisionOptions(keep_fp32=("/model/*",)))


def test_both_networks_get_their_engines_ahead_of_time(classifier, rtx, no_gpu, tmp_path):
    both = with_serving(with_stage(cell_detector(), classifier, None), device="gpu")
    repository.publish(tmp_path / "repo", "both", both)

    plans = {files.graph.name: plan for files, plan in build_engines(tmp_path / "repo", "both")}

    assert list(plans) == ["model.onnx", "stage1_model.onnx"]
    assert len({plan.read_bytes() for plan in plans.values()}) == 2
