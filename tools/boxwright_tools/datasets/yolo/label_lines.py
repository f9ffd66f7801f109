"""A label file: one object a line, as a class and then fractions of the picture's width and height.

The line's length and `kpt_shape` decide its form. Four corners are a polygon like any other: an oriented
box is the smallest rectangle around it, so nothing hangs on telling the two apart.
"""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.label_files import read_text
from boxwright_tools.datasets.yolo.data_yaml import DataYaml

# Objects reach past the edge, as a rotated box's corners do, but not by half a picture.
_LOWEST, _HIGHEST = -0.5, 1.5
_KEYPOINTS_HINT = "if these are keypoints, give kpt_shape in data.yaml, such as [17, 3]"
_Points = NDArray[np.float64]


class Label(NamedTuple):
    place: str  # its file and line
    class_id: int
    box: tuple[float, float, float, float]  # left, top, width, height
    polygon: _Points | None = None  # [K,2]
    keypoints: _Points | None = None  # [P,3], with a visibility of 0 where there is no point
    track_id: int | None = None


def read_label_file(path: Path, data: DataYaml) -> tuple[list[Label], int]:
    """The file's objects, and how many lines repeat an earlier one. Repeats are left out, as in training."""
    labels, count = {}, 0
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if words := line.split():
            place = f"{path}, line {number}"
            try:
                numbers = tuple(map(_number, words))
                labels[numbers] = _label(place, numbers, words[-1], data)
            except ValueError as error:
                raise BoxwrightError(f"{place}: {error}") from None
            count += 1
    return list(labels.values()), count - len(labels)


def could_be_keypoints(polygon: _Points) -> bool:
    """Whether a polygon's numbers make more sense as a box's centre and size, then points inside the box."""
    import cv2  # here, so that other datasets do not wait for it

    centre, size = polygon[:2]
    inside = (np.abs(polygon - centre) <= 0.55 * size).all(axis=1)
    labelled = (polygon[2:] > 0).all(axis=1)
    if inside[1] or not labelled.any() or inside[2:][labelled].mean() < 0.75:
        return False
    return not cv2.isContourConvex(polygon.astype(np.float32))


def _number(word: str) -> float:
    try:
        if math.isfinite(number := float(word)):
            return number
    except ValueError:
        pass
    hint = "; part the numbers with spaces, and write decimals with a point" if set(word) & set(",;") else ""
    raise ValueError(f"{word!r:.40} is not a number{hint}")


def _label(place: str, numbers: tuple[float, ...], last_word: str, data: DataYaml) -> Label:
    class_id, values = int(numbers[0]), np.array(numbers[1:])
    if numbers[0] not in range(len(data.names)):
        raise ValueError(
            f"it starts with {numbers[0]:g}, but {data.file} names classes 0 to {len(data.names) - 1}"
        )
    if len(values) == 4:
        return Label(place, class_id, _box(values))
    if data.keypoint_shape:
        points, columns = data.keypoint_shape
        if len(values) != 4 + points * columns:
            raise ValueError(
                f"it has {len(numbers)} numbers, but with kpt_shape [{points}, {columns}] a line has "
                f"{5 + points * columns}: a class, a box and the keypoints"
            )
        return Label(place, class_id, _box(values[:4]), keypoints=_keypoints(values[4:].reshape(-1, columns)))
    if len(values) == 5:
        if not last_word.isdecimal():
            raise ValueError(
                f"it has a sixth number, {last_word:.20}, which could be a score or an angle; "
                "a box has five, and an oriented box is a class and four corners"
            )
        return Label(place, class_id, _box(values[:4]), track_id=int(last_word))
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"it has {len(numbers)} numbers, but a box has a class and 4, and a polygon a class and "
            f"3 or more pairs; {_KEYPOINTS_HINT}"
        )
    polygon = _fractions(values, f"; {_KEYPOINTS_HINT}").reshape(-1, 2)
    # Served boxes end at the picture's edge.
    (left, top), (right, bottom) = polygon.min(axis=0).clip(0, 1), polygon.max(axis=0).clip(0, 1)
    return Label(place, class_id, (left, top, right - left, bottom - top), polygon)


def _box(values: _Points) -> tuple[float, float, float, float]:
    x, y, width, height = _fractions(values).tolist()
    if min(width, height) < 0:
        raise ValueError(f"its box has a width of {width:g} and a height of {height:g}")
    return x - width / 2, y - height / 2, width, height


def _keypoints(points: _Points) -> _Points:
    if points.shape[1] == 2:
        # With no visibility, converters mark a missing point by -1, or by 0 0.
        points = np.column_stack([points, (points >= 0).all(axis=1) & points.any(axis=1)])
    elif odd := [value for value in points[:, 2] if not 0 <= value <= 2]:
        raise ValueError(f"a keypoint's visibility is {odd[0]:g}, rather than 0, 1 or 2")
    points[points[:, 2] == 0] = 0
    _fractions(points[:, :2])
    return points


def _fractions(values: _Points, hint: str = "") -> _Points:
    if len(outside := values[(values < _LOWEST) | (values > _HIGHEST)]):
        raise ValueError(
            f"{outside[0]:g} is not a fraction of the picture's width or height, from 0 to 1{hint}"
        )
    return values
