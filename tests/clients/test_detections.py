import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from boxwright_client import Detections, InvalidInputError, Masks, draw, rle
from boxwright_client.drawing import missing_characters
from tests.clients.scenes import encoded

BOXES = [[10, 30, 50, 60], [60, 40, 100, 80], [0, 0, 1, 1]]
GREY = np.full((80, 100, 3), 100, np.uint8)


def filled(box):
    mask = np.zeros((80, 100), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def detections(labels=("cat", "dog", "cat")):
    masks = Masks([rle.encode(filled(box)) for box in BOXES], (80, 100))
    scores, class_ids = np.float32([0.9, 0.7, 0.3]), np.int32([0, 1, 0])
    return Detections(np.float32(BOXES), scores, class_ids, list(labels), (80, 100), masks)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (-1, [2]),
        (slice(1, None), [1, 2]),
        ([2, 0], [2, 0]),
        ([], []),
        (np.array([1, 0, 1], bool), [0, 2]),
    ],
)
def test_indexing_keeps_every_field_in_step(index, rows):
    whole = detections()
    assert whole[index].to_dicts() == [whole.to_dicts()[row] for row in rows]
    assert whole[index].boxes.shape == (len(rows), 4)


def test_iterating_gives_one_object_at_a_time():
    assert [one.labels for one in detections()] == [["cat"], ["dog"], ["cat"]]


def test_filtering_by_label_and_score():
    assert detections().filter(labels="cat").scores.tolist() == pytest.approx([0.9, 0.3])
    assert detections().filter(labels={"cat", "dog"}, min_score=0.7).labels == ["cat", "dog"]
    assert len(detections().filter(labels="c").filter(labels="cat")) == 0


def test_fields_of_different_lengths_are_refused():
    with pytest.raises(InvalidInputError, match="2 labels"):
        detections(labels=("cat", "dog"))


def test_coco_results_are_json_that_pycocotools_reads():
    rows = json.loads(json.dumps(detections().to_coco(7, {0: 17})))
    assert [(row["image_id"], row["category_id"], row["score"]) for row in rows] == [
        (7, 17, 0.9),
        (7, 17, 0.3),
    ]
    assert rows[0]["bbox"] == [10, 30, 40, 30] == coco_mask.toBbox(rows[0]["segmentation"]).tolist()


def test_conversion_to_supervision():
    pytest.importorskip("supervision")
    converted = detections().to_supervision()
    assert converted.area.tolist() == [1200, 1600, 1]
    assert converted["class_name"].tolist() == ["cat", "dog", "cat"]
    assert len(detections()[:0].to_supervision()) == 0


def test_polygons_outline_each_piece_up_to_the_border():
    masks = Masks(
        [rle.encode(filled(BOXES[1]) | filled(BOXES[2])), rle.encode(filled([0, 0, 0, 0]))], (80, 100)
    )
    outlines = sorted(sorted(outline.tolist()) for outline in masks.polygons(0))
    assert outlines == [[[0, 0]], [[60, 40], [60, 79], [99, 40], [99, 79]]]
    assert masks.polygons(1) == []


def test_drawing_marks_boxes_and_masks_and_leaves_the_rest():
    drawn = draw(GREY, detections()[:1])
    edge, inside, outside = drawn[45, 10], drawn[45, 30], drawn[70, 30]
    assert (GREY == 100).all() and (outside == 100).all()
    assert len(set(edge)) > 1
    np.testing.assert_array_equal(inside, 50 + edge // 2)
    np.testing.assert_array_equal(draw(GREY, detections()[:1], channel_order="bgr"), drawn[..., ::-1])
    np.testing.assert_array_equal(draw(GREY, detections()[:0]), GREY)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_sideways_file_is_drawn_upright(format):
    upright = GREY.copy()
    upright[:16, :32] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    drawn = draw(encoded(np.rot90(upright), format, exif=exif), detections()[:0])
    assert np.abs(drawn.astype(int) - upright).mean() < 2


def test_drawing_on_another_picture_is_refused():
    with pytest.raises(InvalidInputError, match=r"\(80, 100\), not \(40, 100\)"):
        draw(GREY[:40], detections())


def test_chinese_labels_are_drawn_with_a_font_that_has_them(chinese_font):
    def drawn(label, font):
        return draw(GREY, detections((label,) * 3), font=font)

    assert (drawn("行人", None) == drawn("汽车", None)).all(), "empty boxes, without the font"
    assert (drawn("行人", chinese_font) != drawn("汽车", chinese_font)).any()
    assert missing_characters("a 行人", None) == "行人"
    assert missing_characters("a 行人", chinese_font) == ""


def animals(*labels):
    count = len(labels)
    boxes = np.tile(np.float32([1, 2, 30, 40]), (count, 1))
    return Detections(
        boxes, np.full(count, 0.5, np.float32), np.zeros(count, np.int32), list(labels), (48, 64)
    )


def test_labels_are_a_list_that_can_be_compared_with_one_label():
    found = animals("cat", "dog", "cat")
    assert found[found.labels == "cat"].labels == ["cat", "cat"]
    assert found[(found.labels != "cat") & (found.scores > 0.4)].labels == ["dog"]
    assert found.labels != ["cat"] and json.dumps(found.labels) == '["cat", "dog", "cat"]'
    nothing = found[found.labels == "bird"]
    assert len(nothing) == len(nothing[nothing.labels == "cat"]) == 0
    for index in ("cat", "cat" in found.labels):
        with pytest.raises(InvalidInputError, match=r"found\.labels == "):
            found[index]


def test_it_prints_as_a_summary_and_a_short_table():
    assert str(animals()) == "<Detections in 64x48: nothing>"
    assert str(animals("cat", "traffic light")).splitlines() == [
        "<Detections in 64x48: 1 cat, 1 traffic light>",
        "label          score  left  top  right  bottom",
        "cat            0.50   1     2    30     40",
        "traffic light  0.50   1     2    30     40",
    ]
    crowd = animals(*map(str, range(500)))
    assert repr(crowd).endswith("1 7, 492 more>") and str(crowd).endswith("\nand 480 more")


def test_labels_stay_text_in_a_terminal_and_a_notebook():
    found = animals("\x1b[2J", '"><script>alert(1)</script>')
    assert "\x1b" not in str(found)
    assert "<script" not in found._repr_html_() and "&lt;script&gt;" in found._repr_html_()
