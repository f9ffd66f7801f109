import cv2
import numpy as np
import pytest

from boxwright.manifest import Limits, Recipe
from boxwright.pictures import admit
from boxwright.refusal import RefusalError
from boxwright_client import contract
from boxwright_client.contract import Parameters
from tests.support.field_graphs import CORNER_POINTS, with_fields, with_shade_classifier
from tests.support.graphs import blob_detector, blob_picture, known_detector

BRIGHT_RED, DARK_GREEN = ((8, 16, 40, 64), (204, 0, 0)), ((64, 64, 128, 96), (0, 102, 0))


def second(found):
    scores = found.fields[contract.DET_SECOND_SCORES]
    return found.fields[contract.DET_SECOND_CLASSES].tolist(), scores.astype(float).round(3).tolist()


@pytest.mark.parametrize("budget", [1, 10**8], ids=["one by one", "together"])
def test_each_box_is_classified_from_its_own_picture(pipeline_of, budget):
    model = with_shade_classifier(with_fields(blob_detector(masks=True), CORNER_POINTS))
    pipeline = pipeline_of(model, max_batch=4, limits=Limits(decode_budget_bytes=budget))
    cut_short = cv2.imencode(".bmp", blob_picture(9, 9))[1].tobytes()[:-50]
    contents = [blob_picture(128, 128, BRIGHT_RED, DARK_GREEN), cut_short, blob_picture(50, 50)]
    pictures = [admit(each, Limits()) for each in (*contents, blob_picture(128, 256, DARK_GREEN))]
    both, damaged, empty, one = pipeline.detect_batch(pictures, [Parameters()] * 4, [True] * 4)
    assert isinstance(damaged, RefusalError)
    assert [second(found) for found in (both, empty, one)] == [([1, 0], [0.8, 0.6]), ([], []), ([0], [0.6])]
    assert both.fields[contract.DET_KEYPOINTS][0, :, :2].tolist() == [[8, 16], [40, 64]]
    assert len(both.masks) == 2


def test_other_classes_and_boxes_under_a_pixel_are_skipped(pipeline_of):
    rows = [
        [0, 0, 9, 9, 0.9, 1],
        [0, 0, 9, 9, 0.8, 0],
        [20, 20, 20.9, 40, 0.7, 0],
        [1.5, 30, 2.5, 31, 0.6, 0],
    ]
    pipeline = pipeline_of(with_shade_classifier(known_detector(rows), class_ids=(0,)))
    (found,) = pipeline.detect([np.full((64, 64, 3), 204, np.uint8)])
    assert second(found) == ([-1, 1, -1, 1], [0, 0.8, 0, 0.8])


def test_many_boxes_go_in_parts(pipeline_of):
    rows = [[x, 0, x + 1, 8, 1 - x / 100, 0] for x in range(61)]
    pipeline = pipeline_of(with_shade_classifier(known_detector(rows)), max_batch=8)
    picture = np.tile(np.arange(128, 192, dtype=np.uint8)[:, None], (64, 1, 3))
    (found,) = pipeline.detect([picture])
    assert found.fields[contract.DET_SECOND_SCORES] * 255 == pytest.approx(np.arange(128, 189), abs=0.01)


def test_the_boxes_of_tiles_are_cut_from_the_full_size_picture(pipeline_of):
    pipeline = pipeline_of(with_shade_classifier(blob_detector(Recipe(height=32, width=32))), max_batch=8)
    (found,) = pipeline.detect(
        [blob_picture(64, 128, ((101, 50, 104, 53), (204, 0, 0)))], Parameters(tile_size=32)
    )
    assert second(found) == ([1], [0.8])
