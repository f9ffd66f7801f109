import cv2
import numpy as np
import pytest
from msgspec.structs import replace

from boxwright.geometry import place
from boxwright.manifest import Graph, Limits, Recipe
from boxwright.pictures import admit
from boxwright.refusal import RefusalError
from boxwright_client import rle
from boxwright_client.contract import Parameters
from boxwright_tools.repository.prepared_model import Prepared
from tests.support.graphs import blob_detector, blob_picture, known_detector

RED, GREEN = (230, 0, 0), (0, 128, 0)


@pytest.mark.parametrize("network", [(64, 64), (64, 96)])
def test_a_known_box_lands_on_its_object(pipeline_of, network):
    recipe = Recipe(height=network[0], width=network[1])
    box = np.array([24, 30, 40, 31.5])
    pipeline = pipeline_of(known_detector([[*box, 0.9, 2]], recipe))
    sizes = [(667, 1000), (1000, 667), (721, 1280), (2, 4000)]
    for size, found in zip(sizes, pipeline.detect([blob_picture(*size) for size in sizes]), strict=True):
        left, top, right, bottom = place(recipe, *size).window
        xs, ys = (
            np.interp(box[::2], [left, right], [0, size[1]]),
            np.interp(box[1::2], [top, bottom], [0, size[0]]),
        )
        assert found.image_size == size
        assert found.boxes[0] == pytest.approx([xs[0], ys[0], xs[1], ys[1]], abs=0.01)


@pytest.mark.parametrize("masks", [False, True])
def test_nothing_found_is_a_success_between_two_busy_pictures(pipeline_of, masks):
    busy = blob_picture(128, 128, ((10, 20, 50, 60), RED), ((100, 0, 128, 128), GREEN))
    pipeline = pipeline_of(blob_detector(masks=True), max_batch=3)
    first, empty, last = pipeline.detect([busy, blob_picture(90, 70), busy], masks=masks)
    assert (empty.boxes.shape, empty.masks) == ((0, 4), [] if masks else None)
    for found in (first, last):
        assert found.boxes.tolist() == [[10, 20, 50, 60], [100, 0, 128, 128]]
        assert found.class_ids.tolist() == [0, 1]
    if masks:
        assert np.array_equal(rle.decode(last.masks[1], 128, 128), (busy == GREEN).all(axis=2))


def test_each_picture_of_a_batch_has_its_own_thresholds(pipeline_of):
    pipeline = pipeline_of(
        known_detector([[0, 0, 40, 40, 0.9, 0], [0, 0, 40, 24, 0.85, 0], [50, 50, 60, 60, 0.2, 0]])
    )
    pictures = [admit(blob_picture(64, 64), Limits())] * 2
    loose, strict = pipeline.detect_batch(pictures, [Parameters(0.1, 0.5), Parameters(0.8, 0.7)], [False] * 2)
    assert loose.scores == pytest.approx([0.9, 0.2])
    assert strict.scores == pytest.approx([0.9, 0.85])


@pytest.mark.parametrize("budget", [256_000_000, 1], ids=["together", "one at a time"])
def test_a_file_that_does_not_decode_fails_alone(pipeline_of, budget):
    scene = blob_picture(128, 128, ((16, 32, 64, 80), RED))[..., ::-1]
    jpeg, png, bmp = (cv2.imencode(suffix, scene)[1].tobytes() for suffix in (".jpg", ".png", ".bmp"))
    pipeline = pipeline_of(blob_detector(masks=True), max_batch=3, limits=Limits(decode_budget_bytes=budget))
    pictures = [admit(content, Limits()) for content in (jpeg, bmp[: len(bmp) // 2], png)]
    first, broken, last = pipeline.detect_batch(pictures, [Parameters()] * 3, [True] * 3)
    assert isinstance(broken, RefusalError)
    for found in (first, last):
        assert found.boxes[0] == pytest.approx([16, 32, 64, 80], abs=1)


def test_a_batch_larger_than_the_lanes_is_split(pipeline_of):
    boxes = [[left, 20, left + 30, 60] for left in range(5)]
    pictures = [admit(blob_picture(128, 128, (box, RED)), Limits()) for box in boxes]
    pipeline = pipeline_of(blob_detector(), max_batch=8, lane_batch=2)
    results = pipeline.detect_batch(pictures, [Parameters()] * 5, [False] * 5)
    assert [found.boxes[0].tolist() for found in results] == boxes


def test_a_graph_with_a_batch_of_one_runs_image_by_image(pipeline_of):
    prepared = blob_detector()
    graph = prepared.graphs["model.onnx"].graph
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    model = replace(prepared.manifest.model, network=(Graph(file="model.onnx", batched=False),))
    pipeline = pipeline_of(Prepared(replace(prepared.manifest, model=model), prepared.graphs))
    boxes = [(1, 2, 30, 40), (50, 60, 70, 90), (5, 5, 9, 9)]
    results = pipeline.detect([blob_picture(128, 128, (box, RED)) for box in boxes])
    assert [tuple(found.boxes[0]) for found in results] == boxes


def test_a_48_megapixel_photo_works(pipeline_of):
    photo = cv2.imencode(".jpg", blob_picture(6000, 8000, ((1000, 2000, 5000, 4000), RED[::-1])))[1].tobytes()
    pipeline = pipeline_of(blob_detector(masks=True), max_batch=3)
    (found,) = pipeline.detect([photo], masks=True)
    for _ in range(2):
        pipeline.workspace.release_spare_memory()
    assert pipeline.detect([photo], masks=True)[0].masks == found.masks
    assert found.boxes[0] == pytest.approx([1000, 2000, 5000, 4000], abs=63)  # one network pixel
    assert rle.decode(found.masks[0], 6000, 8000).sum() == pytest.approx(4000 * 2000, rel=0.05)
