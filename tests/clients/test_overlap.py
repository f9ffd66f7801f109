import numpy as np
from pycocotools import mask as coco_mask

from boxwright_client.overlap import iou, pairwise_iou


def test_iou_agrees_with_pycocotools():
    random = np.random.default_rng(0)
    first, second = (random.uniform(1, 50, (count, 4)) for count in (30, 20))
    corners = [np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) for boxes in (first, second)]
    expected = coco_mask.iou(first, second, [0] * len(second))
    assert expected.any()
    np.testing.assert_allclose(pairwise_iou(*corners), expected, atol=1e-12)


def test_iou_keeps_single_precision_as_the_kernel_does():
    boxes = np.array([[0, 0, 3, 1], [1, 0, 2, 1]], np.float32)
    assert iou(boxes[0], boxes).tobytes() == np.array([1, 1 / 3], np.float32).tobytes()


def test_an_empty_or_unknown_box_overlaps_nothing():
    boxes = [[5, 0, 5, 9], [9, 9, 0, 0], [np.nan] * 4]
    assert not pairwise_iou(boxes, [*boxes, [0, 0, 9, 9]]).any()
    assert pairwise_iou([], boxes).shape == (0, 3)


def test_a_margin_lets_boxes_on_one_line_overlap():
    assert pairwise_iou([5, 0, 5, 9], [5, 0, 5, 9], margin=1e-3) == 1
