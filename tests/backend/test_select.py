import numpy as np
import pytest

from boxwright.cpu.select import select
from boxwright_client.contract import Parameters
from boxwright_client.overlap import prob_iou
from tests.backend.cases import random_candidates


def naive_select(candidates, thresholds):
    def iou(a, b):
        overlap = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap
        return overlap / union if union else 0

    rows, kept = candidates.tolist(), []
    for index in sorted(range(len(rows)), key=lambda index: -rows[index][4]):
        rivals = [rows[other] for other in kept if rows[other][5] == rows[index][5]]
        if rows[index][4] > thresholds.score_threshold and all(
            iou(rival, rows[index]) <= thresholds.iou_threshold for rival in rivals
        ):
            kept.append(index)
    return kept[: thresholds.max_detections]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "thresholds", [(0.25, 0.5, 100), (0, 0.25, 1000), (0.5, 0, 7), (0, 1, 1000), (1, 0.5, 9)]
)
def test_nms_equals_the_naive_version(seed, thresholds):
    candidates, thresholds = random_candidates(seed, 150, side=24), Parameters(*thresholds)
    assert select(candidates, thresholds).tolist() == naive_select(candidates, thresholds)


def test_without_nms_overlapping_boxes_stay():
    candidates = np.float32([[0, 0, 9, 9, 0.5, 0], [0, 0, 9, 9, 0.9, 0], [0, 0, 9, 9, 0.1, 0]])
    assert select(candidates, Parameters(), nms=False).tolist() == [1, 0]


def test_rows_that_are_not_finite_are_never_kept():
    candidates = np.float32([[0, 0, 9, np.inf, 0.9, 0], [0, 0, 9, 9, np.nan, 0], [0, 0, 9, 9, 0.5, 0]])
    assert select(candidates, Parameters()).tolist() == [2]


def test_an_oriented_box_that_is_dropped_still_suppresses():
    chain = np.float32([[0, 0, 0, 0, 0.9 - x / 100, 0, x, 0, 40, 10, 0] for x in (0, 6, 12)])
    overlaps = prob_iou(chain[0, 6:], chain[1:, 6:])
    assert overlaps[0] > 0.7 > overlaps[1]
    assert select(chain, Parameters(), oriented_column=6).tolist() == [0]


def test_oriented_boxes_that_cross_are_both_kept():
    crossing = np.float32(
        [[-20, -20, 20, 20, 0.9, 0, 0, 0, 50, 5, turns * np.pi] for turns in (0.25, 0.75, 1.25)]
    )
    assert select(crossing, Parameters(), oriented_column=6).tolist() == [0, 1]
