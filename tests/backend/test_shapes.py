"""A network with a wide shape beside its square one gives the same objects in either."""

from contextlib import closing

import cv2
import numpy as np
import pytest

from boxwright.devices import open_lanes
from boxwright.geometry import place, shape_for
from boxwright.manifest import Recipe, Serving
from boxwright.pipeline.detection import Pipeline
from boxwright.sizing import without_costly_padding
from boxwright_client import rle
from boxwright_client.contract import Parameters
from tests.support.graphs import blob_detector, blob_picture, with_wide_shape

SQUARE, WIDE = Recipe(height=640, width=640), Recipe(height=384, width=640)
RED = (204, 0, 0)


@pytest.mark.parametrize(
    ("size", "shape"),
    [((1080, 1920), 2), ((9, 16), 2), ((384, 640), 2), ((385, 640), 1), ((3000, 4000), 1), ((640, 360), 0)],
)
def test_a_picture_takes_the_smallest_shape_that_holds_it(size, shape):
    assert shape_for((SQUARE, Recipe(height=480, width=640), WIDE), *size) == shape


@pytest.mark.parametrize("changes", [{}, {"rounding": "down", "placement": "top_left"}, {"margin": 2}])
def test_no_picture_is_scaled_otherwise_for_its_shape(changes):
    recipes = Recipe(height=640, width=640, **changes), Recipe(height=384, width=640, **changes)
    for height in range(1140, 1165):
        recipe = recipes[shape_for(recipes, height, 1920)]
        placement = place(recipe, height, 1920)
        assert placement[2:4] == place(recipes[0], height, 1920)[2:4]
        assert 0 <= placement.top <= recipe.height - placement.height


def picture_with_box(height, width, left):
    box = (left, 8, left + 24, 40)
    return blob_picture(height, width, (box, RED)), box


def test_pictures_of_both_shapes_get_their_own_boxes_and_masks_alone_or_together(pipeline_of):
    pipeline = pipeline_of(with_wide_shape(blob_detector, masks=True), max_batch=4)
    pictures, boxes = zip(*map(picture_with_box, (64, 128, 48, 100), [128] * 4, (4, 20, 60, 90)), strict=True)
    files = [cv2.imencode(".png", picture[..., ::-1])[1].tobytes() for picture in pictures]
    alone = [pipeline.detect([picture], masks=True)[0] for picture in pictures]
    for results in (alone, pipeline.detect(pictures, masks=True), pipeline.detect(files, masks=True)):
        for found, picture, box in zip(results, pictures, boxes, strict=True):
            np.testing.assert_allclose(found.boxes, [box])
            crop, left, top = rle.decode_cropped(found.masks[0], *picture.shape[:2])
            assert (left, top, crop.sum()) == (*box[:2], 24 * 32)


def test_a_wide_picture_or_tile_runs_in_the_wide_shape(pipeline_of, monkeypatch):
    pipeline, used = pipeline_of(with_wide_shape(blob_detector), max_batch=4), []
    workspace, infer = pipeline.workspace, pipeline.workspace.infer

    def noted(placements, parameters):
        used.append((workspace.detector.recipe.height, len(placements)))
        infer(placements, parameters)

    monkeypatch.setattr(workspace, "infer", noted)
    picture, box = picture_with_box(128, 256, 200)
    for parameters in (Parameters(), Parameters(tile_size=128)):
        np.testing.assert_allclose(pipeline.detect([picture], parameters)[0].boxes, [box])
    assert used == [(64, 1), (128, 3), (64, 1)]


def test_a_lanes_shapes_share_their_memory_and_answer_alike_before_and_after_a_refit(gpu, tmp_path):
    prepared = with_wide_shape(blob_detector, serving=Serving(device="gpu", max_batch=2, lanes=2))
    prepared.save(tmp_path)
    picture, box = picture_with_box(64, 128, 30)
    with closing(next(open_lanes(prepared.manifest, tmp_path, in_a_hurry=True))) as workspace:
        assert workspace.prepare_refit()
        for _ in range(2):
            addresses = set()
            for shape in (0, 1):
                workspace.use_shape(shape)
                addresses |= {workspace.in_shape.tensors[name].pointer for name in ("pixels", "candidates")}
            assert len(addresses) == 2
            np.testing.assert_allclose(Pipeline(workspace).detect([picture])[0].boxes, [box])
            workspace.refit()


def test_a_large_network_leaves_pictures_for_the_next_batch_rather_than_pad_much():
    taken = [without_costly_padding(images, [1, 2, 4, 8, 16]) for images in (1, 3, 5, 8, 9, 12, 13, 16)]
    assert taken == [1, 3, 5, 8, 8, 8, 13, 16]
