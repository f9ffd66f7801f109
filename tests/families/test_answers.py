"""Readers, embeddings and classifiers with several heads or labels: by themselves, and as stages."""

import numpy as np
import pytest
from onnx import helper

from boxwright.pipeline.detection import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import PrecisionOptions
from boxwright_tools.building.precision.agreement import disagreement
from boxwright_tools.building.precision.cpu_inference import saved
from boxwright_tools.building.precision.reduction import reduce_precision
from tests.support.answer_exports import embedding_export, heads_export, reader_export, strip
from tests.support.field_graphs import with_stage
from tests.support.graphs import known_detector
from tests.support.task_exports import classifier_export, prepared_from

PLAIN = {"mean": (0, 0, 0), "std": (255, 255, 255), "channel_order": "rgb"}
ORANGE = np.full((64, 64, 3), (255, 102, 0), np.uint8)


def run(prepared, picture, device=None):
    with saved(prepared) as folder, open_pipeline(folder, device) as pipeline:
        return pipeline.detect([picture])[0]


def as_stage(prepared, picture):
    """Its answers for the whole picture, and for an object that it skips."""
    first = known_detector([[0, 0, 64, 64, 0.9, 0], [0, 0, 9, 9, 0.8, 1]])
    return run(with_stage(first, prepared, (0,), name="x"), picture).fields


@pytest.mark.parametrize("layout", ["steps", "flat", "classes first", "steps first"])
@pytest.mark.parametrize(("ctc", "text"), [(None, "AABBA"), (True, "ABBA")])
def test_a_reader_spells_its_slots_or_its_runs(layout, ctc, text):
    reader = prepared_from(reader_export(layout), alphabet="AB_", blank="_", ctc=ctc)
    picture = strip([0, 0, 1, 2, 1, 0, 2, 2])

    assert run(reader, picture).fields["det_text_text"].tolist() == [text.encode()]
    answers = as_stage(reader, picture)
    assert answers["det_x_text"].tolist() == [text.encode(), b""]
    assert answers["det_x_scores"] == pytest.approx([1, 0], abs=0.001)


@pytest.mark.gpu
def test_tensorrt_tells_a_run_from_a_repeated_character():
    reader = prepared_from(reader_export(), alphabet="AB_", blank="_", ctc=True)
    found = run(reader, strip([0, 0, 1, 2, 1, 0, 2, 2]), "gpu")
    assert found.fields["det_text_text"].tolist() == [b"ABBA"]


def test_an_alphabet_in_the_metadata_has_a_blank_before_it_and_a_space_after():
    export = reader_export()
    helper.set_model_props(export, {"character": "京"})
    reader = prepared_from(export, recipe=PLAIN | {"resize": "stretch"})

    found = run(reader, strip([1, 1, 0, 1, 2, 2, 1, 0]))

    assert found.fields["det_text_text"][0].decode() == "京京 京"
    assert prepared_from(export).manifest.detector.recipe.resize == "fit_height"


@pytest.mark.parametrize(("width", "is_cut_short"), [(60, False), (64, True)])
def test_a_line_that_is_far_too_long_for_its_reader_cuts_the_answer_short(width, is_cut_short):
    reader = prepared_from(reader_export(), alphabet="AB_", blank="_", recipe={"resize": "fit_height"})
    finder = known_detector([[0, 0, width, 10, 0.9, 0], [0, 0, 9, 9, 0.0, 0]])

    assert run(reader, ORANGE[:10, :width]).cut_short == is_cut_short
    assert run(with_stage(finder, reader, (0,), name="x"), ORANGE).cut_short == is_cut_short


@pytest.mark.parametrize(
    "content", [b"A\nB", b"\xef\xbb\xbfA\r\nB\r\n", b"A\nB\n\n", b"AB\n", b"A \nB\t\n  "]
)
def test_an_alphabet_can_be_a_file(content, tmp_path):
    (tmp_path / "keys.txt").write_bytes(content)
    reader = prepared_from(reader_export(), alphabet=str(tmp_path / "keys.txt"))
    assert reader.manifest.detector.heads[0].labels == ("", "A", "B")


@pytest.mark.parametrize(
    ("content", "message"), [("A\n\nB", "line 2 of"), ("\n", "is empty"), (None, "no file")]
)
def test_an_alphabet_file_that_could_be_miscounted_is_refused(content, message, tmp_path):
    if content:
        (tmp_path / "keys.txt").write_text(content)
    with pytest.raises(BoxwrightError, match=message):
        prepared_from(reader_export(), alphabet=str(tmp_path / "keys.txt"))


def test_a_text_scores_as_its_least_certain_character():
    picture = strip([0, 1, 2, 2, 2, 2, 2, 2])
    picture[:, 8:16] = (220, 255, 0)
    found = run(prepared_from(reader_export(), alphabet="AB_", blank="_"), picture)
    assert found.fields["det_text_scores"] == pytest.approx([1 / (1 + np.exp(-16 * 35 / 255))], abs=0.001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "text"}, "give --alphabet"),
        ({"alphabet": "ABCD_", "blank": "_"}, r"output \[B,steps,5\]"),
        ({"alphabet": "AB_"}, "name that with --blank"),
        ({"alphabet": "AB_", "blank": "-"}, "'-' is not in it"),
        ({"alphabet": "A_", "blank": "_"}, "must list them all"),
        ({"family": "embedding", "blank": "_"}, "are for --family text"),
    ],
)
def test_a_mistake_about_a_reader_is_named(options, message):
    with pytest.raises(BoxwrightError, match=message):
        prepared_from(reader_export(), **options)


def test_an_embedding_has_unit_length():
    model = prepared_from(embedding_export(), family="embedding", recipe=PLAIN)
    expected = np.array([255, 102, 0]) / np.hypot(255, 102)

    assert run(model, ORANGE).fields["det_embedding_vector"][0] == pytest.approx(expected, abs=1e-4)
    assert as_stage(model, ORANGE)["det_x_vector"] == pytest.approx(np.array([expected, [0] * 3]), abs=1e-4)


def test_each_head_of_a_classifier_has_its_own_answer():
    model = prepared_from(heads_export(), recipe=PLAIN)
    answers = as_stage(model, ORANGE)

    assert [head.labels for head in model.manifest.detector.heads] == [
        ("red", "green", "blue"),
        ("cold", "warm"),
    ]
    assert (answers["det_x_colour_classes"].tolist(), answers["det_x_mood_classes"].tolist()) == (
        [0, -1],
        [1, -1],
    )
    assert answers["det_x_mood_scores"] == pytest.approx([1 / (1 + np.exp(-2)), 0], abs=1e-4)
    assert sorted(run(model, ORANGE).class_ids) == [0, 1, 4]


def test_multi_label_gives_a_classifier_sigmoids():
    model = prepared_from(classifier_export(softmax=False), multi_label=True)
    expected = 1 / (1 + np.exp(-8 * np.array([1, 0.4, 0])))

    assert run(model, ORANGE).scores == pytest.approx(expected, abs=1e-4)
    assert as_stage(model, ORANGE)["det_x_scores"] == pytest.approx(np.array([expected, [0] * 3]), abs=1e-4)
    with pytest.raises(BoxwrightError, match="ends in a softmax"):
        prepared_from(classifier_export(), multi_label=True)


def test_readers_and_embeddings_are_checked_in_fp16(capsys):
    reader = prepared_from(reader_export(), alphabet="AB_", blank="_")
    for model in (reader, prepared_from(embedding_export(), family="embedding")):
        reduce_precision(model, PrecisionOptions(precision="fp16"))
        assert "FP16 agrees with FP32 to 1.000" in capsys.readouterr().err


def test_the_check_sees_a_sure_text_or_a_vector_change():
    reader = prepared_from(reader_export(), alphabet="AB_", blank="_")
    embedding = prepared_from(embedding_export(), family="embedding", recipe=PLAIN)
    for model in (reader, embedding):
        first, second = (run(model, strip([code] * 8)) for code in (0, 1))
        assert [disagreement([(first, other)], True) for other in (first, second)] == pytest.approx(
            [0, 1], abs=0.01
        )
