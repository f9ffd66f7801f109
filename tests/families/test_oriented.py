import numpy as np
import pytest

from boxwright_client import oriented
from boxwright_client.contract import DET_ORIENTED
from boxwright_client.errors import BoxwrightError
from tests.families import exports
from tests.families.altering import restated, scaled
from tests.support.graphs import blob_picture
from tests.support.task_exports import ANGLES, SIDE, oriented_export

PICTURE = blob_picture(SIDE, 2 * SIDE, ((40, 50, 100, 70), (250, 0, 0)), ((160, 40, 200, 80), (0, 0, 204)))
EXPECTED = np.array([[70, 60, 60, 20, ANGLES[0]], [180, 60, 40, 40, ANGLES[2]]], np.float32)
METADATA = exports.ULTRALYTICS | {"task": "obb"}
# Two ships side by side, whose upright boxes nearly coincide, and then the first once more.
SHIPS = [[40, 30, 50, 3, 0.8], [43, 27, 50, 3, 0.8], [40.2, 30, 50, 3, 0.81]]


def assert_finds_both(found):
    np.testing.assert_allclose(found.fields[DET_ORIENTED], EXPECTED, atol=1e-3)
    corners = oriented.corners(EXPECTED)
    np.testing.assert_allclose(found.boxes, np.hstack([corners.min(axis=1), corners.max(axis=1)]), atol=1e-3)
    assert found.class_ids.tolist() == [0, 2]


@pytest.mark.parametrize("end_to_end", [False, True])
def test_oriented_boxes_come_in_source_pixels_inside_their_upright_boxes(end_to_end, prepare, detect):
    prepared = prepare(oriented_export(end_to_end))

    found, empty = detect(prepared, [PICTURE, blob_picture(50, 50)])

    assert_finds_both(found)
    assert empty.fields[DET_ORIENTED].shape == (0, 5)
    detector = prepared.manifest.detector
    assert (detector.task, detector.nms, detector.network[0].batched) == ("oriented", not end_to_end, True)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_an_export_without_metadata_needs_the_flag(end_to_end, prepare, detect):
    export = restated(oriented_export(end_to_end))

    with pytest.raises(BoxwrightError, match="--oriented"):
        prepare(export)
    assert_finds_both(*detect(prepare(export, oriented=True), [PICTURE]))


def test_fractions_are_scaled_and_the_angle_is_not(prepare, detect):
    assert_finds_both(*detect(prepare(scaled(oriented_export(), [1 / SIDE] * 4 + [1] * 4)), [PICTURE]))


def test_nms_keeps_neighbours_that_only_their_upright_boxes_would_merge(prepare, detect):
    net = exports.Network()
    table = np.zeros((exports.CELLS, 8))
    table[:3, [0, 1, 2, 3, 7]], table[:3, 4] = SHIPS, [0.9, 0.8, 0.7]
    prepared = prepare(net.finish(METADATA, output0=net.emit(table.T)))

    (found,) = detect(prepared, [blob_picture(exports.HEIGHT, exports.WIDTH)])

    np.testing.assert_allclose(found.fields[DET_ORIENTED], SHIPS[:2], atol=1e-4)


def test_an_end_to_end_head_is_not_given_nms_for_such_neighbours(prepare):
    net = exports.Network()
    rows = [[40 + 1.5 * step, 30 - 1.5 * step, 50, 1, 0.9, 0, 0.8] for step in range(3)]

    prepared = prepare(net.finish(METADATA | {"end2end": "True"}, output0=net.emit(rows)))

    assert not prepared.manifest.detector.nms


@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        (oriented_export(), {"recipe": {"resize": "stretch"}}, "no rectangle: use --resize fit"),
        (oriented_export(), {"oriented": True, "keypoints": (1, 2)}, "give one of"),
        (scaled(oriented_export(), [1] * 7 + [57.3]), {}, "in degrees"),
        (scaled(oriented_export(), [1, 1, 1, -1, 1, 1, 1, 1]), {}, "negative side|x2 < x1"),
        (exports.yolov8(METADATA), {}, r"task obb.*3 class names.*\[B,8,A\].*output0 \[1, 7, 126\]"),
    ],
)
def test_what_would_give_wrong_boxes_is_refused(export, options, message, prepare):
    with pytest.raises(BoxwrightError, match=message):
        prepare(export, **options)
