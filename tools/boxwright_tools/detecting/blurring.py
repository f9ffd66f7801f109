"""Hides objects in a picture, and in a video even through a few frames in which the detector misses them."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client import Detections, ModelDescription, oriented
from boxwright_client.class_filter import class_ids, format_classes, parse_classes
from boxwright_client.contract import WHOLE_PICTURE_TASKS, Parameters
from boxwright_client.errors import InvalidInputError
from boxwright_client.overlap import area, shared_area
from boxwright_client.pixel_values import Pixels
from boxwright_client.video.news import VideoFrame
from boxwright_tools.console import UsageError

_Boxes = NDArray[Any]  # [N,4] corners

# A detector's box is often a little tight. These are shares of its sides, and of a mask's shorter side.
_BOX_MARGIN, _MASK_MARGIN = 0.15, 0.05
# What is left of an object: so many colours along its shorter side, and at most so many along the longer.
_CELLS, _MOST_CELLS = 2, 6
# A face's box leaves out the hair, ears and chin. From those, or from any shading, YuNet finds it again.
_FACE, _FACE_MARGIN, _FACE_CELLS = re.compile(r"(?<![a-z])faces?(?![a-z])", re.IGNORECASE), 0.27, 1
_FRAMES_EACH_WAY = 3
# For an object that a frame lacks, the margin grows by this for each frame since it was seen.
_DOUBT = 0.1
_FARTHEST_STEP = 2  # from one frame to the next, in the object's own size
_COVERED = 0.8


def blurred_classes(text: str, model: ModelDescription, parameters: Parameters) -> frozenset[int]:
    """The class ids that `--blur` names. It refuses whatever would leave them to be seen."""
    if model.task in WHOLE_PICTURE_TASKS:
        raise UsageError(f"{model.name} finds no objects to hide", "--blur")
    try:
        scores = parse_classes(text)
        named = {id_ for ids in class_ids(scores, model.labels).values() for id_ in ids}
    except InvalidInputError as error:
        raise UsageError(str(error), "--blur") from error
    if any(score is not None for score in scores.values()):
        raise UsageError("it takes only labels; give their scores with --score or --classes", "--blur")
    if parameters.classes is not None:
        sought = class_ids(parse_classes(parameters.classes), model.labels).values()
        if unsought := named.difference(*sought):
            labels = format_classes([model.labels[id_] for id_ in sorted(unsought)])
            raise UsageError(f"--classes leaves out {labels}, which would then not be hidden", "--blur")
    return frozenset(named)


def blur(pixels: Pixels, found: Detections, classes: Collection[int]) -> None:
    """In place: by an object's mask or oriented box if it has one, and otherwise by its box."""
    hidden = _chosen(found, classes)
    for row, box in enumerate(_grown(_extents(hidden), _BOX_MARGIN)):
        window, left, top = _window(pixels, box)
        if window.size:
            cells = _FACE_CELLS if _FACE.search(hidden.labels[row]) else _CELLS
            _smear(window, cells, _shape(hidden, row, window.shape[:2], left, top))


def _chosen(found: Detections, classes: Collection[int]) -> Detections:
    # While tracking, that includes the weak detections of objects that tracks follow.
    every = found if found.with_weak is None else found.with_weak
    return every[np.isin(every.class_ids, list(classes))]


def _extents(found: Detections) -> _Boxes:
    margins = [_FACE_MARGIN if _FACE.search(label) else 0 for label in found.labels]
    return _grown(found.boxes, np.reshape(margins, (-1, 1)))


def _grown(boxes: _Boxes, margin: float | NDArray[Any]) -> _Boxes:
    reach = (boxes[:, 2:] - boxes[:, :2]) * margin
    return np.hstack([boxes[:, :2] - reach, boxes[:, 2:] + reach])


def _window(pixels: Pixels, box: NDArray[Any]) -> tuple[Pixels, int, int]:
    """The pixels that the box touches, and their left and top."""
    near, far = (np.fmin(np.fmax(corner, 0), pixels.shape[1::-1]) for corner in (box[:2], box[2:]))
    (left, top), (right, bottom) = np.floor(near).astype(int), np.ceil(far).astype(int)
    return pixels[top:bottom, left:right], left, top


def _shape(found: Detections, row: int, size: tuple[int, ...], left: int, top: int) -> NDArray[Any] | None:
    """Which pixels of its window an object has, with a margin. None for all of them."""
    is_outside = np.ones(size, np.uint8)
    if found.masks is not None:
        crop, x, y = found.masks.crop(row)
        part = crop[max(0, top - y) :, max(0, left - x) :]
        place = is_outside[max(0, y - top) :, max(0, x - left) :][: part.shape[0], : part.shape[1]]
        place[...] = ~part[: place.shape[0], : place.shape[1]]
    elif found.oriented_boxes is not None:
        (corners,) = oriented.corners(found.oriented_boxes[row, None]) - (left, top)
        cv2.fillConvexPoly(is_outside, corners.round().astype(np.int32), (0,))
    if is_outside.all():
        return None
    return np.asarray(cv2.distanceTransform(is_outside, cv2.DIST_L2, 3) <= 2 + _MASK_MARGIN * min(size))


def _smear(window: Pixels, across: int, shape: NDArray[Any] | None = None) -> None:
    """Keeps only a few mean colours. A Gaussian blur keeps far more, and can be partly undone."""
    sides = window.shape[1::-1]
    cells = [min(_MOST_CELLS, across * side // min(sides), -(-side // 4)) for side in sides]
    smeared = cv2.resize(cv2.resize(window, cells, interpolation=cv2.INTER_AREA), sides)
    np.copyto(window, smeared, where=True if shape is None else shape[..., None])


class _Sightings(NamedTuple):
    """Objects as they were last seen."""

    boxes: _Boxes
    steps: NDArray[Any]  # [N,2]: how far each moved in a frame
    ages: NDArray[Any]  # [N,1], in frames

    def expected(self) -> _Boxes:
        return np.asarray(self.boxes + np.tile(self.steps * self.ages, 2))


class FrameBlur(NamedTuple):
    """What to hide in one frame."""

    found: Detections
    classes: Collection[int]
    missed: _Boxes  # where objects may be that only the frames around it have

    def hide(self, pixels: Pixels, to_channels: object = None) -> None:
        """It only mixes the picture's own colours, so any three channels will do."""
        blur(pixels, self.found, self.classes)
        for box in self.missed:
            if (window := _window(pixels, box)[0]).size:
                _smear(window, _FACE_CELLS)


class VideoBlur:
    """Holds a few frames back, so that each is blurred also by what comes before and after it."""

    def __init__(self, classes: Collection[int]) -> None:
        self._classes = classes
        self._before: deque[_Boxes] = deque(maxlen=_FRAMES_EACH_WAY)
        self._held: deque[tuple[VideoFrame, _Boxes]] = deque()

    def add(self, frame: VideoFrame) -> Iterator[tuple[VideoFrame, FrameBlur]]:
        """Gives any frame that can now be blurred."""
        self._held.append((frame, _extents(_chosen(frame.detections, self._classes))))
        return iter([self._oldest()] if len(self._held) > _FRAMES_EACH_WAY else [])

    def finish(self) -> Iterator[tuple[VideoFrame, FrameBlur]]:
        while self._held:
            yield self._oldest()

    def _oldest(self) -> tuple[VideoFrame, FrameBlur]:
        frame, boxes = self._held.popleft()
        after = [each for _, each in reversed(self._held)]
        missed = np.vstack([_lacking([*self._before, boxes]), _lacking([*after, boxes])])
        self._before.append(boxes)
        return frame, FrameBlur(frame.detections, self._classes, missed)


def _lacking(frames: Sequence[_Boxes]) -> _Boxes:
    """Where the objects may be that other frames have, and the last does not. Time may run either way."""
    known = _Sightings(np.empty((0, 4)), np.empty((0, 2)), np.empty((0, 1)))
    for boxes in frames:
        known = known._replace(ages=known.ages + 1)
        seen = _Sightings(boxes, _steps(boxes, known), np.zeros((len(boxes), 1)))
        expected = known.expected()
        shared = shared_area(expected[:, None], _grown(boxes, _BOX_MARGIN)).max(axis=1, initial=0)
        is_lacking = shared < _COVERED * area(expected)
        known = _Sightings._make(
            np.concatenate([old[is_lacking], new]) for old, new in zip(known, seen, strict=True)
        )
    missed = _Sightings._make(column[known.ages[:, 0] > 0] for column in known)
    # It may have kept moving, or have stopped.
    both = np.stack([missed.boxes, missed.expected()])
    swept = np.hstack([both[..., :2].min(axis=0), both[..., 2:].max(axis=0)])
    return _grown(swept, _BOX_MARGIN + _DOUBT * missed.ages)


def _steps(boxes: _Boxes, known: _Sightings) -> NDArray[Any]:
    """How far each box has moved in a frame, if it is the nearest known object. 0 if none is near."""
    if not (len(boxes) and len(known.boxes)):
        return np.zeros((len(boxes), 2))
    moves = (boxes[:, None] - known.boxes).reshape(len(boxes), -1, 2, 2).mean(axis=2)
    nearest = np.abs(boxes[:, None] - known.expected()).sum(axis=2).argmin(axis=1)
    steps = moves[np.arange(len(boxes)), nearest] / known.ages[nearest]
    is_near = (np.abs(steps) <= _FARTHEST_STEP * (boxes[:, 2:] - boxes[:, :2])).all(axis=1, keepdims=True)
    return np.asarray(steps * is_near)
