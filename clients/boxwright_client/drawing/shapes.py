"""Outlines, masks and skeletons, painted in place. Colours here are in the picture's own channel order."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright_client.drawing.colours import Colour
from boxwright_client.drawing.label_placement import Box
from boxwright_client.masks import Masks

Pixels = NDArray[np.uint8]
Point = tuple[float, float]

# Pairs of COCO's 17 points, counted from 0: the face, then the arms, the trunk and the legs.
COCO_SKELETON = (
    *((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6)),
    *((5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 6), (5, 11), (6, 12), (11, 12)),
    *((11, 13), (13, 15), (12, 14), (14, 16)),
)
_COCO_POINTS = 17
_LIMBS = np.array(COCO_SKELETON)
_CONFIDENT = 0.5
_FRACTION_BITS = 4  # OpenCV takes coordinates between pixels as fixed-point numbers
_FAR_OUTSIDE = 100_000


def outline_box(pixels: Pixels, box: Box, colour: Colour, width: int) -> None:
    """Draws just inside the box's edge, with square corners, which OpenCV's thick lines lack."""
    left, top, right, bottom = box[0], box[1], max(box[0], box[2] - 1), max(box[1], box[3] - 1)
    for inset in range(min(width, (right - left) // 2 + 1, (bottom - top) // 2 + 1)):
        cv2.rectangle(pixels, (left + inset, top + inset), (right - inset, bottom - inset), colour)


def trace(pixels: Pixels, paths: ArrayLike, colour: Colour, width: int, closed: bool = False) -> None:
    """`paths` is [paths, points, 2]."""
    cv2.polylines(pixels, list(_fixed_point(paths)), closed, colour, width, cv2.LINE_AA, _FRACTION_BITS)


def trace_each(
    pixels: Pixels, paths: Sequence[Sequence[Point]], colours: Sequence[Colour], width: int
) -> None:
    """Open paths of any lengths. Their points are converted together, which takes a tenth of the time."""
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(paths)), float)
    points, end = _fixed_point(flat.reshape(-1, 2)), 0
    for path, colour in zip(paths, colours, strict=True):
        start, end = end, end + len(path)
        cv2.polylines(pixels, [points[start:end]], False, colour, width, cv2.LINE_AA, _FRACTION_BITS)


def mark_keypoints(
    pixels: Pixels, keypoints: NDArray[np.float32], colour: Colour, white: Colour, width: int
) -> None:
    points, is_shown = keypoints[:, :2], (keypoints[:, 2] >= _CONFIDENT) & np.isfinite(keypoints).all(axis=1)
    has_skeleton = len(points) == _COCO_POINTS
    if has_skeleton:
        trace(pixels, points[_LIMBS[is_shown[_LIMBS].all(axis=1)]], colour, width)
    fill, radius = white if has_skeleton else colour, (width + 2) << _FRACTION_BITS
    for centre in _fixed_point(points[is_shown]).tolist():
        cv2.circle(pixels, centre, radius * 2 // 3, fill, cv2.FILLED, cv2.LINE_AA, _FRACTION_BITS)


def tint_masks(pixels: Pixels, masks: Masks, colours: Sequence[Colour]) -> None:
    """Where masks overlap, the best one's colour shows."""
    is_tinted = np.zeros(pixels.shape[:2], np.uint8)
    for row, colour in enumerate(colours):
        crop, left, top = masks.crop(row)
        if crop.size:
            window = np.s_[top : top + crop.shape[0], left : left + crop.shape[1]]
            # A crop is stored by columns, and OpenCV turns it several times faster than NumPy.
            own: NDArray[Any] = cv2.subtract(cv2.transpose(crop.T.view(np.uint8)), is_tinted[window])
            is_tinted[window] |= own
            tinted = pixels[window] >> 1
            tinted += np.tile(np.array(colour, np.uint8) >> 1, (crop.shape[1], 1))
            cv2.copyTo(tinted, own, pixels[window])


def _fixed_point(points: ArrayLike) -> NDArray[Any]:
    # A pixel's centre is at a half in detections, and at a whole number in OpenCV.
    near = np.fmin(np.fmax(np.asarray(points, float) - 0.5, -_FAR_OUTSIDE), _FAR_OUTSIDE)
    return np.asarray(np.rint(near * (1 << _FRACTION_BITS)), np.int32, order="C")
