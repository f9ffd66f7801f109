import numpy as np
import pytest

from boxwright_client.errors import BoxwrightError
from tests.families import exports
from tests.families.altering import restated, rewritten
from tests.support.graphs import blob_picture
from tests.support.task_exports import classifier_export, pose_export

COLOUR = (51, 204, 102)
LOGITS = 8 * np.array(COLOUR) / 255
PROBABILITIES = np.exp(LOGITS) / np.exp(LOGITS).sum()
PLAIN = {"mean": (0, 0, 0), "std": (255, 255, 255)}


def flat(height, width):
    return np.full((height, width, 3), COLOUR, np.uint8)


@pytest.mark.parametrize("size", [(32, 32), (100, 333), (1, 5000), (5000, 1)])
def test_each_class_is_a_row_whose_box_is_the_whole_picture(size, prepare, detect):
    prepared = prepare(classifier_export())

    (found,) = detect(prepared, [flat(*size)], score_threshold=0)

    assert found.class_ids.tolist() == [1, 2, 0]
    np.testing.assert_allclose(found.scores, PROBABILITIES[[1, 2, 0]], atol=1e-5)
    assert found.boxes.tolist() == [[0, 0, size[1], size[0]]] * 3
    assert (prepared.manifest.detector.task, prepared.manifest.steps[0].batched) == ("classify", True)


@pytest.mark.parametrize(("recipe", "best"), [({}, 2), ({"resize": "stretch"}, 0)])
def test_ultralytics_recipe_looks_only_at_the_middle(recipe, best, prepare, detect):
    picture = blob_picture(60, 300, ((0, 0, 300, 60), (255, 0, 0)), ((120, 0, 180, 60), (0, 0, 255)))

    (found,) = detect(prepare(classifier_export(), recipe=recipe), [picture])

    assert found.class_ids.tolist() == [best]


def spelled_out(builder, logits):
    powers = builder.op("Exp", logits)
    return builder.op("Div", powers, builder.op("ReduceSum", powers, builder.integers(1)))


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda builder, logits: logits, PROBABILITIES),
        (lambda builder, logits: builder.reshape(logits, 0, 3, 1, 1), PROBABILITIES),
        (lambda builder, logits: builder.op("Softmax", logits), PROBABILITIES),
        (lambda builder, logits: builder.op("LogSoftmax", logits), PROBABILITIES),
        (spelled_out, PROBABILITIES),
        (lambda builder, logits: builder.op("Sigmoid", logits), 1 / (1 + np.exp(-LOGITS))),
    ],
)
def test_logits_become_probabilities_exactly_once(ending, expected, prepare, detect):
    export = restated(rewritten(classifier_export(softmax=False), ending))

    (found,) = detect(prepare(export, family="classifier", recipe=PLAIN), [flat(40, 40)], score_threshold=0)

    np.testing.assert_allclose(found.scores, expected[found.class_ids], atol=1e-5)
    assert len(found.scores) == 3


def test_a_lone_logit_is_a_yes_or_no(prepare, detect):
    export = rewritten(classifier_export(softmax=False), lambda builder, out: builder.slice(out, 1, 0, 1))

    (found,) = detect(prepare(restated(export, names="['red']"), labels=None), [flat(40, 40)])

    assert found.scores.tolist() == pytest.approx([1 / (1 + np.exp(-LOGITS[0]))])


def test_an_export_without_metadata_needs_the_family_and_is_told_its_recipe(saved, labels_file, boxwright):
    build = ("build", saved(restated(classifier_export(224))), "--labels", labels_file, "--device", "cpu")

    refused, built = boxwright(*build), boxwright(*build, "--family", "classifier")
    changed = boxwright(*build, "--family", "classifier", "--short-side", 235, "--std", 255, "--mean", 0)

    assert (refused.status, "--family classifier" in refused.err) == (1, True)
    assert "torchvision's for ImageNet" in built.err
    assert "short side 256" in built.out
    assert "mean 123.675,116.28,103.53" in built.out
    assert "short side 235" in changed.out
    assert "torchvision" not in changed.err


def not_a_number(builder, scores):
    return builder.op("Sqrt", builder.op("Sub", scores, 2.0))


@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        (restated(classifier_export(), names="['a', 'b']"), {}, r"2 class names.*\[B,2\].*output0 \[1, 3\]"),
        (exports.yolov8(), {"family": "classifier"}, r"\[B,classes\].*output0 \[1, 7, 126\]"),
        (classifier_export(), {"family": "yolov8"}, "not those of yolov8; they fit classifier"),
        (rewritten(classifier_export(), not_a_number), {}, "NaN"),
        (classifier_export(), {"recipe": {"short_side": 31}}, "short_side as large as the input"),
        (classifier_export(), {"recipe": {"resize": "fit", "short_side": 40}}, "is for --resize cover"),
        (pose_export(), {"recipe": {"resize": "cover"}}, "only for a classifier"),
    ],
)
def test_what_cannot_be_served_as_asked_is_refused(export, options, message, prepare):
    with pytest.raises(BoxwrightError, match=message):
        prepare(export, **options)
