import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from boxwright_client import Detections, InvalidInputError, Masks, draw, rle
from boxwright_client.drawing import Canvas, TrackColours
from boxwright_client.drawing.colours import object_colours
from boxwright_client.drawing.label_placement import LabelPlaces
from boxwright_client.stage_answers import BestClasses

SIZE = (300, 400)
GREY = np.full((*SIZE, 3), 100, np.uint8)
BOX = (100, 100, 300, 280)
RED = (255, 0, 0)


def objects(*boxes, size=SIZE, label="cat", **further):
    count = len(boxes)
    scores = np.linspace(0.9, 0.5, count, dtype=np.float32)
    boxes = np.float32(boxes).reshape(count, 4)
    return Detections(boxes, scores, np.zeros(count, np.int32), [label] * count, size, **further)


def changed(found):
    return (draw(GREY, found) != GREY).any(axis=2)


@pytest.fixture
def places(monkeypatch):
    """Where labels and panels are put."""
    taken, take = [], LabelPlaces.take
    monkeypatch.setattr(LabelPlaces, "take", lambda self, place: (taken.append(place), take(self, place)))
    return taken


def are_apart_and_inside(places, size=SIZE):
    covered = np.zeros(size, np.uint8)
    for left, top, right, bottom in places:
        covered[top:bottom, left:right] += 1
    area = sum((right - left) * (bottom - top) for left, top, right, bottom in places)
    return np.count_nonzero(covered) == area


def test_a_skeleton_joins_only_confident_points():
    points = np.zeros((1, 17, 3), np.float32)
    points[0, [5, 7, 9]] = (130, 150, 0.9), (130, 250, 0.9), (250, 250, 0.2)  # shoulder, elbow, wrist
    marks = changed(objects(BOX, keypoints=points))
    assert marks[150, 130] and marks[200, 130] and marks[250, 130]
    assert not marks[240:260, 140:280].any()
    assert not marks[:20, :20].any()


def test_other_keypoints_are_dots():
    points = np.float32([[(130, 150, 1), (130, 250, 1), (250, 250, 0.2)]])
    marks = changed(objects(BOX, keypoints=points))
    assert marks[150, 130] and marks[250, 130]
    assert not marks[200, 130] and not marks[250, 250]


def test_an_oriented_box_replaces_the_box_that_encloses_it():
    side = 100 * math.sqrt(2)
    marks = changed(
        objects((100, 50, 300, 250), oriented_boxes=np.float32([[200, 150, side, side, math.pi / 4]]))
    )
    assert marks[100, 150] and marks[200, 250] and marks[200, 150]
    assert not marks[230:, :120].any()
    assert not marks[:50, :190].any(), "the label is at its top corner"


def test_a_classifier_gets_a_panel_of_its_top_five_and_no_boxes():
    def panel_height(count):
        marks = changed(objects(*[(0, 0, 400, 300)] * count, from_classifier=True))
        assert not marks[150:].any() and not marks[:, 200:].any()
        return marks.any(axis=1).sum()

    assert [panel_height(count) / panel_height(1) for count in (0, 3, 5, 9)] == [0, 3, 5, 5]


def test_a_second_stages_label_goes_under_the_first_unless_it_skipped_the_object(places):
    def drawn(class_id, label):
        second = BestClasses(np.int32([class_id]), np.float32([0.8]), [label])
        return draw(GREY, objects(BOX, stages={"second": second}))

    assert np.array_equal(drawn(-1, ""), draw(GREY, objects(BOX)))
    assert not np.array_equal(drawn(1, "tabby"), drawn(1, "manx"))
    heights = [bottom - top for _, top, _, bottom in places]
    assert heights[-1] == 2 * heights[0]


def test_a_tracks_id_is_in_its_label():
    def drawn(track):
        pixels = GREY.copy()
        Canvas(pixels).detections(objects(BOX, track_ids=np.int64([track])), [RED])
        return pixels

    assert not np.array_equal(drawn(7), drawn(8))
    untracked = GREY.copy()
    Canvas(untracked).detections(objects(BOX), [RED])
    assert np.array_equal(drawn(0), untracked)


def test_a_track_keeps_its_colour_from_one_draw_to_the_next():
    first = object_colours(objects(BOX, (0, 0, 9, 9), track_ids=np.int64([1, 2])))
    later = object_colours(objects(BOX, BOX, BOX, track_ids=np.int64([5, 2, 1])))
    assert first == [later[2], later[1]]
    assert math.dist(*first) > 75


def test_a_videos_new_track_differs_from_its_neighbour_and_stays_so():
    alike = np.int64([1, 56])
    assert math.dist(*object_colours(objects(BOX, BOX, track_ids=alike))) < 20
    colours = TrackColours()
    (old,) = colours.of(objects(BOX, track_ids=alike[:1]))
    together = colours.of(objects(BOX, BOX, track_ids=alike))
    assert together[0] == old and math.dist(*together) >= 75
    assert colours.of(objects((0, 0, 9, 9), track_ids=alike[1:])) == together[1:]


@pytest.mark.parametrize("class_id", range(12))
def test_neighbours_of_one_class_differ_and_distant_ones_do_not(class_id):
    huddle = [
        (10 + 42 * (n % 2), 10 + 42 * (n // 2), 50 + 42 * (n % 2), 50 + 42 * (n // 2)) for n in range(4)
    ]
    found = objects(*huddle, (300, 200, 340, 240))
    *near, far = object_colours(replace(found, class_ids=found.class_ids + class_id))
    assert min(math.dist(*pair) for pair in combinations(near, 2)) >= 75
    assert far == near[0]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("count", [8, 200])
def test_labels_keep_apart_and_inside_the_picture(places, seed, count):
    random = np.random.default_rng(seed)
    corners = random.uniform(-30, (390, 290), (count, 2))
    canvas = Canvas(GREY.copy())
    canvas.panel(["door: 3 in", "bay: 2"])
    canvas.panel(["frames: 9"])
    canvas.label("door", (400, 300))
    canvas.detections(objects(*np.hstack([corners, corners + random.uniform(5, 150, (count, 2))])))
    assert len(places) >= 3 + 8
    assert are_apart_and_inside(places)


def test_a_label_moves_rather_than_hide_a_small_object():
    found = objects(BOX, (110, 86, 122, 98))
    assert not changed(found)[90:95, 114:118].any()


def test_a_long_label_is_cut_to_the_pictures_width(places):
    draw(GREY, objects(BOX, label="a very\nlong name " * 1000))
    assert places[0][2] - places[0][0] > 300
    assert are_apart_and_inside(places)


def test_a_thousand_small_objects_on_a_large_picture_all_stay_in_sight(places):
    size = (4000, 6000)
    corners = [(2000 + 45 * column, 1000 + 45 * row) for column in range(40) for row in range(25)]
    found = objects(*[(x, y, x + 30, y + 30) for x, y in corners], size=size)
    marks = draw(np.zeros((*size, 3), np.uint8), found)[900:2300, 1900:4000].any(axis=2)
    hidden = [marks[y - 900 : y - 870, x - 1900 : x - 1870].mean() for x, y in corners]
    assert min(hidden) > 0 and max(hidden) < 0.75
    assert 5 < len(places) < 100 and are_apart_and_inside(places, size)


def test_where_masks_overlap_the_best_one_shows():
    masks = np.zeros((2, *SIZE), bool)
    masks[0, 150:200, 120:200] = masks[1, 150:200, 160:280] = True
    pixels = GREY.copy()
    found = objects(BOX, BOX, masks=Masks(map(rle.encode, masks), SIZE))
    Canvas(pixels).detections(found, [RED, (0, 0, 200)])
    assert pixels[175, [180, 250]].tolist() == [[177, 50, 50], [50, 50, 150]]


@pytest.mark.parametrize("size", [(1, 1), (3, 500), SIZE])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
def test_an_object_that_is_nowhere_does_not_stop_the_others(size, value):
    def pair(sound, shape):
        return np.stack([np.broadcast_to(np.float32(sound), shape), np.full(shape, value, np.float32)])

    boxes, picture = pair((0, 0, 2, 2), (4,)), np.zeros((*size, 3), np.uint8)
    further = {"keypoints": pair(1, (17, 3)), "oriented_boxes": pair(1, (5,))}
    for found in (objects(*boxes, size=size), objects(*boxes, size=size, **further)):
        assert draw(picture, found)[0, 0].any()


def test_a_canvas_draws_in_place_on_padded_rows_in_either_channel_order():
    mask = np.zeros(SIZE, bool)
    mask[150:200, 120:200] = True
    found = objects(BOX, masks=Masks([rle.encode(mask)], SIZE), keypoints=np.float32([[(250, 250, 1)]]))
    rgb, padded = GREY.copy(), np.full((300, 448, 3), 100, np.uint8)
    for canvas in (Canvas(rgb), Canvas(padded[:, :400], channel_order="bgr")):
        canvas.line([(10, 200), (60, 200), (60, 260)], RED, closed=True)
        canvas.line([], RED)
        canvas.label("door", (10, 200), RED)
        canvas.detections(found)
    assert tuple(rgb[230, 35]) == RED
    assert np.array_equal(padded[:, :400, ::-1], rgb)
    assert (padded[:, 400:] == 100).all()


def test_what_cannot_be_drawn_on_or_with_is_refused(tmp_path):
    for view in (GREY[..., ::-1], GREY[::-1], np.broadcast_to(GREY, GREY.shape)):
        with pytest.raises(InvalidInputError, match="pass a copy"):
            Canvas(view)
        assert np.array_equal(draw(view, objects(BOX)), draw(GREY, objects(BOX)))
    with pytest.raises(InvalidInputError, match="as many colours, not 2"):
        Canvas(GREY.copy()).detections(objects(BOX), [RED, RED])
    with pytest.raises(InvalidInputError, match="TrueType"):
        draw(GREY, objects(), font=tmp_path / "missing.ttf")
