import numpy as np
import pytest

from boxwright.pipeline.source_pixels import Found
from boxwright_client import rle
from boxwright_client.contract import DET_KEYPOINTS, DET_ORIENTED
from boxwright_tools.building.precision.agreement import disagreement

BOX = (0, 0, 10, 10)


def found(*rows, masks=None):
    table = np.array([(*box, score, class_id) for box, score, class_id in rows], np.float32).reshape(-1, 6)
    return Found(table[:, :4], table[:, 4], table[:, 5].astype(np.int32), (20, 20), masks)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (found((BOX, 0.8, 0)), 0),
        (found(), 1),
        (found((BOX, 0.8, 1)), 1),
        (found((BOX, 0.2, 0)), 0.75),
        (found(((0, 0, 10, 8), 0.8, 0)), 0.2),
        (found((BOX, 0.8, 0), (BOX, 0.8, 0)), 0.5),
        (found((BOX, 0.8, 0), ((12, 12, 15, 15), 0.2, 0)), 0),
    ],
    ids=["same", "missed", "other class", "sunk score", "moved", "doubled", "faint extra"],
)
def test_each_kind_of_difference_costs_its_share(other, expected):
    reference = found((BOX, 0.8, 0))
    assert disagreement([(reference, other)]) == pytest.approx(expected, abs=1e-3)
    assert disagreement([(other, reference)]) == pytest.approx(expected, abs=1e-3)


def test_a_wrong_mask_counts_although_its_box_is_right():
    whole, half = np.zeros((2, 20, 20), bool)
    whole[:10, :10] = half[:5, :10] = True
    pair = tuple(found((BOX, 0.8, 0), masks=[rle.encode(mask)]) for mask in (whole, half))
    assert disagreement([pair]) == pytest.approx(0.5)


def with_field(output, values):
    return found((BOX, 0.8, 0))._replace(fields={output: np.array([values], np.float32)})


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([[2, 2, 1], [8, 8, 1], [5, 5, 0]], 0),
        ([[3, 2, 1], [8, 8, 1], [5, 5, 0]], 0.1),
        ([[8, 8, 1], [2, 2, 1], [5, 5, 0]], 1),
        ([[2, 2, 0.5], [8, 8, 1], [5, 5, 0]], 0.25),
        ([[2, 2, 1], [8, 8, 1], [0, 9, 0]], 0),
    ],
    ids=["same", "moved", "exchanged", "sunk confidence", "hidden point moved"],
)
def test_wrong_keypoints_count_although_their_box_is_right(other, expected):
    reference = with_field(DET_KEYPOINTS, [[2, 2, 1], [8, 8, 1], [5, 5, 0]])
    assert disagreement([(reference, with_field(DET_KEYPOINTS, other))]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([5, 5, 8, 4, 0.3], [5, 5, 8, 4, 0.3 + np.pi], 0),
        ([5, 5, 8, 4, 0.3], [5, 5, 4, 8, 0.3 - np.pi / 2], 0),
        ([5, 5, 8, 6, 0.3], [5, 5, 8, 6, 0.4], 0.1),
        ([5, 5, 8, 8, 0.2], [5, 5, 8, 8, -0.2], 0.45),
    ],
    ids=["half a turn", "sides exchanged", "turned", "a square mirrored"],
)
def test_a_wrong_angle_counts_but_another_way_to_write_one_box_does_not(first, second, expected):
    pair = with_field(DET_ORIENTED, first), with_field(DET_ORIENTED, second)
    assert disagreement([pair]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("runner_up", "expected"), [(0.1, 0.5), (0.195, 0)], ids=["clear", "tied"])
def test_a_classifiers_top_class_counts_however_low_it_scores(runner_up, expected):
    reference, flipped = (found((BOX, 0.2, top), (BOX, runner_up, 1 - top)) for top in (0, 1))
    assert disagreement([(reference, reference), (reference, flipped)], classifies=True) == expected
