import numpy as np
import pytest

from boxwright.pipeline import Found
from boxwright_client import rle
from boxwright_tools.precision.agreement import disagreement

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
