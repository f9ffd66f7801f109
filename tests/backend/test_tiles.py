import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from boxwright.manifest import Limits, Recipe
from boxwright.pictures import admit
from boxwright.pipeline import tiling
from boxwright.refusal import RefusalError
from boxwright_client import contract, rle
from boxwright_client.contract import Parameters
from boxwright_tools.repository.prepared_model import Prepared
from tests.support.field_graphs import CORNER_POINTS, ORIENTED, with_fields
from tests.support.graphs import blob_detector, blob_picture, known_detector

RECIPE = Recipe(height=32, width=32)
# One is lost when the whole picture is shrunk, one lies across tiles, and one is larger than most.
BLOBS = [
    ((200, 8, 203, 11), (230, 0, 0)),
    ((20, 20, 44, 40), (0, 200, 0)),
    ((64, 48, 248, 120), (0, 0, 180)),
]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 900), st.integers(1, 900), st.integers(64, 700), st.data())
def test_every_object_is_believed_in_some_tile(height, width, tile_size, data):
    xs, ys = (sorted(data.draw(st.floats(0, side, width=32)) for _ in "12") for side in (width, height))
    box = np.float32([[xs[0], ys[0], xs[1], ys[1]]])
    tiles = list(tiling.tiles_of(height, width, tile_size))
    assert all(area.left + area.width <= width and area.top + area.height <= height for area, *_ in tiles)
    assert tiles[-1].area == (0, 0, width, height)
    inside = [
        tiling.believed(moved, tile)[0]
        for tile in tiles
        if (moved := box - tile.area[:2] * 2).min() >= 0 and (moved[0, 2:] <= tile.area[2:]).all()
    ]
    assert any(inside)


def test_objects_smaller_and_larger_than_a_tile_are_each_found_once(pipeline_of):
    pipeline = pipeline_of(
        with_fields(blob_detector(RECIPE, masks=True), CORNER_POINTS, ORIENTED), max_batch=8
    )
    picture = blob_picture(128, 256, *BLOBS)
    assert pipeline.detect([picture])[0].class_ids.tolist() == [1, 2]
    (found,) = pipeline.detect([picture], Parameters(tile_size=32), masks=True)
    assert (found.class_ids.tolist(), found.image_size) == ([0, 1, 2], (128, 256))
    assert found.boxes.tolist() == [list(box) for box, _ in BLOBS]
    points, oriented = found.fields[contract.DET_KEYPOINTS], found.fields[contract.DET_ORIENTED]
    assert np.array_equal(points[..., :2].reshape(3, 4), found.boxes)
    assert np.array_equal(points[:, 0, 2], found.scores)
    assert oriented[1].tolist() == [32, 30, 24, 20, 0]
    for counts, (_, colour) in zip(found.masks, BLOBS, strict=True):
        mask, blob = rle.decode(counts, 128, 256), (picture == colour).all(axis=2)
        assert (mask & blob).sum() / (mask | blob).sum() > 0.98


def test_a_picture_within_one_tile_gives_the_plain_answer(pipeline_of):
    pipeline, picture = pipeline_of(blob_detector(masks=True)), blob_picture(128, 256, *BLOBS[1:])
    (plain,), (tiled,) = (
        pipeline.detect([picture], Parameters(tile_size=size), masks=True) for size in (0, 256)
    )
    assert len(plain.masks) == 2
    assert (tiled.boxes.tolist(), tiled.masks) == (plain.boxes.tolist(), plain.masks)


def test_nothing_found_gives_empty_fields(pipeline_of):
    pipeline = pipeline_of(with_fields(blob_detector(RECIPE, masks=True), CORNER_POINTS))
    (found,) = pipeline.detect([blob_picture(40, 70)], Parameters(tile_size=32), masks=True)
    assert (found.boxes.shape, found.fields[contract.DET_KEYPOINTS].shape) == ((0, 4), (0, 2, 3))
    assert found.masks == []


def test_tiles_may_give_more_than_a_thousand_objects_and_take_a_class_filter(pipeline_of):
    spots = [[x, y, x + 1, y + 1, 0.5, x % 2] for x in range(8, 24) for y in range(8, 24)]
    pipeline, picture = pipeline_of(known_detector(spots, RECIPE, nms=False)), blob_picture(32, 132)
    every, odd = (
        pipeline.detect([picture], Parameters(max_detections=1200, classes=classes, tile_size=32))[0]
        for classes in (None, "green")
    )
    assert (len(every.scores), odd.class_ids.tolist()) == (1200, [1] * 5 * 128)


def test_a_tiles_share_of_a_large_object_is_no_second_object():
    giant, torso, bystander, bag = [0, 0, 300, 900], [10, 10, 290, 600], [50, 50, 90, 150], [10, 10, 290, 600]
    rows = np.float32([[*giant, 0.9, 0], [*torso, 0.8, 0], [*bystander, 0.7, 0], [*bag, 0.6, 1]])
    areas = np.float32([[0, 0, 1280, 1280], *[[0, 0, 640, 640]] * 3])
    assert tiling.are_parts(rows, areas).tolist() == [False, True, False, False]
    assert not tiling.are_parts(rows[[1, 0]], areas[[1, 0]]).any()


def test_too_many_tiles_are_refused_with_their_count():
    picture = admit(blob_picture(1100, 1000), Limits())
    count = len(list(tiling.tiles_of(1100, 1000, 32)))
    with pytest.raises(RefusalError, match=f"1000x1100 picture into {count:,} tiles, and the limit is 2,000"):
        tiling.check_tiles(blob_detector().manifest.detector, [picture], 32)


@pytest.mark.parametrize("tile_size", [0, 32])
def test_a_model_is_cut_short_only_if_every_row_passes_and_the_request_wants_more(pipeline_of, tile_size):
    spots = [[x, 8, x + 1, 9, 0.9 - x / 100, x % 2] for x in range(8, 24)]
    shortlist, dense = (pipeline_of(known_detector(spots, RECIPE, nms=nms)) for nms in (False, True))
    plain = known_detector(spots, RECIPE)
    with_own_nms = replace(plain.manifest, model=replace(plain.manifest.detector, own_iou_threshold=0.7))

    def is_cut_short(pipeline, score, most, classes=None):
        parameters = Parameters(score, max_detections=most, classes=classes, tile_size=tile_size)
        return pipeline.detect([blob_picture(32, 32)], parameters)[0].cut_short

    assert is_cut_short(shortlist, 0.5, 17)
    assert is_cut_short(shortlist, 0.5, 16, "green")
    assert not is_cut_short(shortlist, 0.5, 16)
    assert not is_cut_short(shortlist, 0.675, 17)
    assert is_cut_short(pipeline_of(Prepared(with_own_nms, plain.graphs)), 0.5, 17)
    assert not is_cut_short(dense, 0.5, 17)
