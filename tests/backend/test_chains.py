import cv2
import numpy as np
import pytest

from boxwright.cpu.letterbox import cut_upright
from boxwright.geometry import Turn
from boxwright.manifest import Limits, Recipe, Serving
from boxwright.pictures import admit
from boxwright.refusal import RefusalError
from boxwright.serving.requests import Request
from boxwright_client import contract, rle
from boxwright_client.contract import Parameters
from tests.backend.fronts import fused_front
from tests.server.traffic import jpeg
from tests.support.field_graphs import CORNER_POINTS, with_fields, with_shade_classifier, with_stage
from tests.support.graphs import blob_detector, blob_picture, known_detector
from tests.support.task_exports import ANGLES, oriented_export, prepared_from

BRIGHT_RED, DARK_GREEN = ((8, 16, 40, 64), (204, 0, 0)), ((64, 64, 128, 96), (0, 102, 0))


def second(found):
    scores = found.fields["det_second_scores"]
    return found.fields["det_second_classes"].tolist(), scores.astype(float).round(3).tolist()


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
    assert found.fields["det_second_scores"] * 255 == pytest.approx(np.arange(128, 189), abs=0.01)


def test_the_boxes_of_tiles_are_cut_from_the_full_size_picture(pipeline_of):
    pipeline = pipeline_of(with_shade_classifier(blob_detector(Recipe(height=32, width=32))), max_batch=8)
    (found,) = pipeline.detect(
        [blob_picture(64, 128, ((101, 50, 104, 53), (204, 0, 0)))], Parameters(tile_size=32)
    )
    assert second(found) == ([1], [0.8])


CARS = [[0, 0, 32, 32, 0.9, 0], [16, 0, 48, 32, 0.8, 1], [0, 40, 24, 64, 0.7, 0]]
SHARED, ALONE = (44, 20, 60, 36), (8, 100, 20, 112)
STREET = blob_picture(128, 128, (SHARED, (204, 0, 0)), (ALONE, (0, 102, 0)))


def traffic(**settings):
    """Two vehicles that overlap and a third, the blobs inside them, and each blob's shade."""
    blobs = with_fields(blob_detector(Recipe(height=64, width=64), masks=True), CORNER_POINTS)
    chain = with_stage(known_detector(CARS, labels=("car", "bus")), blobs, name="blob", **settings)
    return with_shade_classifier(chain, class_ids=(2, 3, 4))


def test_a_detecting_stage_adds_each_object_once_with_its_parent_points_and_mask(pipeline_of):
    empty, found = pipeline_of(traffic()).detect([blob_picture(128, 128), STREET], masks=True)

    assert (empty.class_ids.tolist(), found.class_ids.tolist()) == ([0, 1, 0], [0, 1, 0, 2, 3])
    assert found.fields[contract.DET_PARENTS].tolist() == [-1, -1, -1, 0, 2]
    assert found.boxes[3:] == pytest.approx(np.array([SHARED, ALONE]), abs=0.8)
    points = found.fields[contract.DET_KEYPOINTS]
    assert points[3:, :, :2].reshape(2, 4) == pytest.approx(found.boxes[3:]) and not points[:3].any()
    assert np.array_equal(rle.decode(found.masks[3], 128, 128), STREET[..., 0] == 204)
    assert rle.decode(found.masks[0], 128, 128).sum() == 64 * 64
    assert second(found)[0] == [-1, -1, -1, 1, 0]
    assert not found.cut_short


def test_an_object_that_one_parent_cuts_through_is_taken_from_the_other(pipeline_of):
    picture = blob_picture(128, 128, ((52, 20, 64, 36), (250, 0, 0)), ((64, 20, 80, 36), (150, 0, 0)))
    (found,) = pipeline_of(traffic()).detect([picture])
    assert (found.boxes[3:].tolist(), found.fields[contract.DET_PARENTS][3]) == ([[52, 20, 80, 36]], 1)


def test_a_detecting_stage_looks_once_at_objects_that_have_the_same_box(pipeline_of):
    twins = [[20.5, 0, 40, 20, 0.9, 0], [20, 0.5, 40, 20, 0.8, 1], [20, 0, 40, 23, 0.7, 2]]
    first = known_detector(twins, labels=("car", "truck", "bus"))
    pipeline = pipeline_of(with_stage(first, blob_detector(Recipe(height=64, width=64)), name="blob"))
    seen, resample = [], pipeline.workspace.resample
    pipeline.workspace.resample = lambda regions: seen.append(regions) or resample(regions)
    for found in pipeline.detect([STREET, STREET]):
        assert found.class_ids.tolist() == [0, 1, 2, 3]
    views = [(each.left, each.height) for regions in seen[1:] for each in regions]
    assert views == [(41, 40), (40, 46)] * 2


def test_classes_can_name_the_labels_of_any_detector(pipeline_of):
    pipeline = pipeline_of(traffic())
    for asked, class_ids, parents in [
        (Parameters(classes="green"), [3], [-1]),
        (Parameters(classes="green", max_detections=1), [3], [-1]),
        (Parameters(classes="green", score_threshold=0.75), [], []),
        (Parameters(classes="car=0.8,red,green=0.1"), [0, 2], [-1, 0]),
        (Parameters(classes="bus,red=0.9"), [1], [-1]),
        (Parameters(classes="bus"), [1], [-1]),
    ]:
        (found,) = pipeline.detect([STREET], asked)
        assert (found.class_ids.tolist(), found.fields[contract.DET_PARENTS].tolist()) == (class_ids, parents)


def test_a_stage_takes_the_best_objects_up_to_its_limit_and_says_so(pipeline_of):
    pipeline = pipeline_of(traffic(most_objects=2))
    crowded = blob_picture(128, 128, *[((9 * at, 9, 9 * at + 8, 17), 200 * np.eye(3)[at]) for at in range(3)])
    (few_parents,) = pipeline.detect([STREET])
    asked = Parameters(classes="car=0.8,bus=0.9,red,green,blue")
    few_children, within = pipeline.detect([crowded, STREET], asked)
    assert (few_parents.class_ids.tolist(), few_parents.cut_short) == ([0, 1, 0, 2], True)
    assert (len(few_children.scores), few_children.cut_short, within.cut_short) == (3, True, False)


def test_one_thread_can_take_a_batch_from_stage_to_stage(pipeline_of):
    pipeline = pipeline_of(traffic(batch_factor=4))
    pictures = [admit(STREET, Limits())] * 2
    finish, passes = pipeline.start_batch(pictures, [Parameters()] * 2, [False] * 2), 0
    while pipeline.has_passes_left:
        pipeline.next_pass()
        passes += 1
    assert (passes, [len(each.kept) for each in finish()]) == (3, [5, 5])


def test_a_request_that_is_done_does_not_wait_for_the_rest_of_its_batch(tmp_path):
    chain, sent = with_shade_classifier(blob_detector(serving=Serving(lanes=1, lane_batch=1))), []
    files = [[b"no picture"], [jpeg(STREET)], [jpeg(STREET)] * 2]
    requests = [
        Request({"image": np.array(own, object)[:, None]}, "{}", [], None, sent.append) for own in files
    ]
    with fused_front(chain, tmp_path) as front:
        refusal, first, last = front.handle(requests)
    assert isinstance(refusal, RefusalError)
    assert len(sent) == 1 and sent[0] is first is requests[1].sent
    assert last[contract.DET_BOXES].tolist() == first[contract.DET_BOXES].tolist() * 2


def test_an_oriented_box_is_cut_upright(pipeline_of):
    picture = blob_picture(128, 128, ((24, 52, 104, 76), (204, 0, 0)))
    picture[:52] = np.linspace(0, 255, 128, dtype=np.uint8)[:, None]
    model = with_shade_classifier(prepared_from(oriented_export()), turns_upright=True)
    (found,) = pipeline_of(model).detect([picture])

    upright = cut_upright(picture, Turn(64, 64, np.cos(ANGLES[0]), np.sin(ANGLES[0]), 80, 24))
    alone = with_shade_classifier(known_detector([[0, 0, 64, 64, 1, 0]]))
    assert second(found)[1] == pytest.approx(second(pipeline_of(alone).detect([upright])[0])[1], abs=0.005)


def test_a_turn_runs_from_x_towards_y():
    picture = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)
    assert np.array_equal(cut_upright(picture, Turn(2, 3, 0, 1, 6, 4)), np.rot90(picture))
