import numpy as np
import pytest

from boxwright.manifest import Limits, Recipe, Select
from boxwright.pictures import admit
from boxwright.selection import for_labels, for_step
from boxwright_client.class_filter import format_classes
from boxwright_client.contract import Parameters
from tests.backend.cases import random_candidates
from tests.support.field_graphs import ORIENTED, with_fields
from tests.support.graphs import blob_picture, known_detector

LABELS = ("a", "b, c", "d=e", "a", '"f"')


@pytest.mark.parametrize("kind", ["upright", "oriented", "no nms"])
@pytest.mark.parametrize("seed", range(3))
def test_filtering_equals_filtering_afterwards(pipeline_of, seed, kind):
    random = np.random.default_rng(seed)
    rows = random_candidates(seed, 90, classes=len(LABELS), side=40)
    model = known_detector(rows, Recipe(height=64, width=64), LABELS, nms=kind != "no nms")
    pipeline = pipeline_of(with_fields(model, ORIENTED) if kind == "oriented" else model, max_batch=8)
    filters = [
        {label: random.choice([None, 0.05, 0.5, 0.8]) for label in random.choice(LABELS, 3).tolist()}
        for _ in range(7)
    ]
    selections = [for_labels(Parameters(0.3, 0.4, classes=format_classes(each)), LABELS) for each in filters]
    pictures = [admit(blob_picture(64, 64), Limits())] * 8
    everything, *filtered = pipeline.detect_batch(pictures, [Parameters(0, 0.4), *selections], [False] * 8)
    assert 20 < len(everything.scores) < 100
    for wanted, found in zip(filters, filtered, strict=True):
        least = np.float32([wanted.get(label, np.inf) or 0.3 for label in LABELS])
        keep = everything.scores > least[everything.class_ids]
        assert keep.any()
        for ours, afterwards in zip(found[:3], everything[:3], strict=True):
            assert np.array_equal(ours, afterwards[keep])


def test_the_filter_comes_before_max_detections(pipeline_of):
    pipeline = pipeline_of(known_detector([[0, 0, 9, 9, 0.9, 0], [0, 0, 9, 9, 0.4, 2], [0, 0, 9, 9, 0.8, 7]]))
    (found,) = pipeline.detect([blob_picture(64, 64)], Parameters(max_detections=1, classes="blue"))
    assert found.class_ids.tolist() == [2]


def test_only_a_step_that_takes_the_requests_score_takes_its_classes():
    request = for_labels(Parameters(classes="a=0.125"), LABELS)
    proposals = Select(candidates="in", output="out", count=9, score_threshold=0.0)
    assert for_step(proposals, request) == Parameters(0, 0.7, 9)
    assert for_step(Select(candidates="in", output="out", count=9), request) == Parameters(
        0.125, 0.7, 9, class_scores=request.class_scores
    )
