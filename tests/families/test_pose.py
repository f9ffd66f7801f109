import numpy as np
import pytest

from boxwright_client.contract import DET_KEYPOINTS
from boxwright_client.errors import BoxwrightError
from tests.families import exports
from tests.families.altering import restated, rewritten, scaled
from tests.support.graphs import blob_picture
from tests.support.task_exports import SIDE, keypoints_of, pose_export

BOX = np.array([120, 40, 200, 100])
# Twice the network's size, and padded above and below.
PICTURE = blob_picture(SIDE, 2 * SIDE, (BOX, (0, 204, 0)))


def assert_finds_the_box(found, points, columns=3):
    np.testing.assert_allclose(found.boxes, [BOX], atol=1e-3)
    assert found.class_ids.tolist() == [1]
    np.testing.assert_allclose(found.fields[DET_KEYPOINTS], [keypoints_of(BOX, points, columns)], atol=1e-3)


@pytest.mark.parametrize("end_to_end", [False, True])
@pytest.mark.parametrize(("points", "columns"), [(17, 3), (5, 2), (1, 3)])
def test_keypoints_come_in_source_pixels(points, columns, end_to_end, prepare, detect):
    prepared = prepare(pose_export(points, columns, end_to_end))

    found, empty = detect(prepared, [PICTURE, blob_picture(50, 50)])

    assert_finds_the_box(found, points, columns)
    assert empty.fields[DET_KEYPOINTS].shape == (0, points, 3)
    detector = prepared.manifest.detector
    assert (detector.task, detector.nms, detector.network[0].batched) == ("pose", not end_to_end, True)


@pytest.mark.parametrize("end_to_end", [False, True])
def test_an_export_without_metadata_needs_the_flag(end_to_end, prepare, detect):
    export = restated(pose_export(5, 3, end_to_end))

    with pytest.raises(BoxwrightError, match="--keypoints"):
        prepare(export)
    assert_finds_the_box(*detect(prepare(export, keypoints=(5, 3)), [PICTURE]), points=5)


def test_a_transposed_head_keeps_its_keypoints(prepare, detect):
    export = rewritten(pose_export(5), lambda builder, head: builder.transpose(head, 0, 2, 1))

    assert_finds_the_box(*detect(prepare(export), [PICTURE]), points=5)


def test_keypoints_in_fractions_are_scaled_with_their_boxes(prepare, detect):
    export = scaled(pose_export(5), [1 / SIDE] * 4 + [1] * 3 + [1 / SIDE, 1 / SIDE, 1] * 5)

    assert_finds_the_box(*detect(prepare(export), [PICTURE]), points=5)


@pytest.mark.parametrize(
    ("end_to_end", "changes", "message"),
    [
        (
            False,
            {"kpt_shape": "[4, 3]"},
            r"kpt_shape \[4, 3\].*3 class names.*\[B,19,A\].*output0 \[1, 22, 336\]",
        ),
        (True, {"kpt_shape": "[5, 2]"}, r"kpt_shape \[5, 2\].*\[B,K,16\].*output0 \[1, 3, 21\]"),
        (False, {"end2end": "True"}, r"end2end True.*\[B,K,21\].*output0 \[1, 22, 336\]"),
        (False, {"task": "detect"}, r"task detect.*\[B,7,A\].*output0 \[1, 22, 336\]"),
        (True, {"task": "detect"}, r"task detect.*\[B,K,6\].*output0 \[1, 3, 21\]"),
        (False, {"task": "segment"}, r"task segment.*prototypes.*output0 \[1, 22, 336\]"),
        (False, {"kpt_shape": None}, "no kpt_shape; give --keypoints"),
        (False, {"kpt_shape": "[5, 4]"}, r"'\[5, 4\]', not \[points, 2 or 3\]"),
    ],
)
def test_metadata_that_contradicts_the_shapes_is_refused_with_both(end_to_end, changes, message, prepare):
    with pytest.raises(BoxwrightError, match=message):
        prepare(restated(pose_export(5, 3, end_to_end), **changes), labels=None)


def test_the_flag_puts_wrong_metadata_right(prepare, detect):
    prepared = prepare(restated(pose_export(5), kpt_shape="[17, 3]"), keypoints=(5, 3))

    assert_finds_the_box(*detect(prepared, [PICTURE]), points=5)


@pytest.mark.parametrize(
    ("export", "options", "message"),
    [
        (pose_export(6, 2), {"keypoints": (4, 3)}, "confidences run from .* only two columns"),
        (scaled(pose_export(2), [1] * 7 + [9, 9, 1] * 2), {}, "keypoints lie far from their boxes"),
        (exports.yolov8(), {"keypoints": (17, 3)}, r"--keypoints 17x3 means .*\[B,55\+classes,A\]"),
        (exports.end_to_end(), {"keypoints": (1, 2)}, "NMS takes only boxes and scores"),
        (pose_export(), {"keypoints": (17, 3), "tensors": True}, "without --tensors"),
    ],
)
def test_columns_that_are_not_keypoints_are_refused(export, options, message, prepare):
    with pytest.raises(BoxwrightError, match=message):
        prepare(export, **options)


@pytest.mark.parametrize("typed", ["5x3", "5,3", " 5 X 3 ", "[5, 3]"])
def test_inspect_takes_the_flag_as_people_type_it(typed, saved, boxwright):
    ended = boxwright("inspect", saved(restated(pose_export(5))), "--keypoints", typed, "--skip-checks")

    assert "boxes and 5 keypoints, with NMS" in ended.out


@pytest.mark.parametrize("typed", ["17", "17x4", "0x3", ""])
def test_a_flag_that_leaves_the_layout_open_is_refused(typed, boxwright):
    ended = boxwright("build", "pose.onnx", "--keypoints", typed)

    assert (ended.status, "17x3" in ended.err) == (2, True)
