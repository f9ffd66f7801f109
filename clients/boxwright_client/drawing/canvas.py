"""One picture being drawn on, which remembers where its labels are."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright_client import oriented
from boxwright_client.detections import Detections
from boxwright_client.drawing import shapes
from boxwright_client.drawing.colours import WHITE, Colour, ToChannels, ink_for, object_colours
from boxwright_client.drawing.label_placement import Box, LabelPlaces, SparedObjects
from boxwright_client.drawing.shapes import Pixels, Point
from boxwright_client.drawing.text import Coverage, FontFile, font_path, write_row
from boxwright_client.errors import InvalidInputError
from boxwright_client.picture_inputs import ChannelOrder, check_channel_order

Rows = tuple[tuple[str, ...], ...]  # a label's rows, each made of phrases

_DARK = (32, 32, 32)
_BAR = (30, 105, 200)
_MOST_CAPTIONS = 5
_TOP_CLASSES = 5
_KEPT_LABELS = 512  # a video's come back, each with a few scores
_SMALLEST_TEXT = 12
# Lines and text grow with the picture up to these sizes, which suit 1080p. Only large objects get more.
_ORDINARY_LINE, _ORDINARY_TEXT = 3, 20
# More than this many objects are a crowd, where seeing them matters more than labelling each.
_FEW_OBJECTS = 30
# In a crowd, small objects of one kind that are near each other share a label. Both are in text sizes.
_SMALL_SIDE, _SHARING_DISTANCE = 3, 10


class Canvas:
    """Draws on `pixels`, uint8 [H,W,3], in place. Colours are red, green, blue in either channel order.

    `to_channels` is for pixels in another colour space, such as a video's YUV.
    """

    def __init__(
        self,
        pixels: Pixels,
        *,
        font: FontFile = None,
        channel_order: ChannelOrder = "rgb",
        to_channels: ToChannels | None = None,
    ) -> None:
        check_channel_order(channel_order)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise InvalidInputError(
                f"a canvas must be uint8 [H,W,3], not {pixels.dtype} {list(pixels.shape)}"
            )
        if not (pixels.flags.writeable and pixels[0].flags.c_contiguous and pixels.strides[0] >= 0):
            raise InvalidInputError("cannot draw in place on a read-only or strided array: pass a copy")
        self._pixels, self._font = pixels, font_path(font)
        self._to_channels = to_channels or (_to_bgr if channel_order == "bgr" else lambda colour: colour)
        self._white, self._dark = self._ordered(WHITE), self._ordered(_DARK)
        self._height, self._width = pixels.shape[:2]
        self._places = LabelPlaces(self._height, self._width)
        self._panels_bottom = 0
        self.line_width = max(2, round((self._height + self._width) / 1000))
        self._text_size = max(_SMALLEST_TEXT, round(5 + (self._height + self._width) / 200))

    def detections(self, found: Detections, colours: Sequence[Colour] | None = None) -> None:
        """Draws boxes, labels, and any masks or keypoints. `colours` has one colour for each object."""
        if (self._height, self._width) != found.image_size:
            raise InvalidInputError(
                f"the detections are of a picture of size {found.image_size}, not {self._pixels.shape[:2]}"
            )
        if found.from_classifier:
            self._top_classes(found[:_TOP_CLASSES])
            return
        colours = object_colours(found) if colours is None else colours
        if len(colours) != len(found):
            raise InvalidInputError(f"{len(found)} objects need as many colours, not {len(colours)}")
        boxes = self._inside(found.boxes)
        extents = boxes[:, 2:] - boxes[:, :2]
        if found.oriented_boxes is not None:
            extents = np.fmin(extents.max(axis=1, keepdims=True), np.abs(found.oriented_boxes[:, 2:4]))
        sides = np.sqrt(np.abs(extents.prod(axis=1))).tolist()
        self._shapes(found, boxes.tolist(), sides, [self._ordered(colour) for colour in colours])
        self._labels(found, boxes, sides, colours)

    def line(self, points: ArrayLike, colour: Colour, *, closed: bool = False, width: int = 0) -> None:
        """Draws a line through `points`, which are [K,2] of x and y. By default it is `line_width` wide."""
        path = np.reshape(points, (1, -1, 2))
        shapes.trace(self._pixels, path, self._ordered(colour), width or self.line_width, closed)

    def lines(self, paths: Sequence[Sequence[Point]], colours: Sequence[Colour]) -> None:
        """As `line` for each path and its colour, but quicker."""
        shapes.trace_each(self._pixels, paths, list(map(self._ordered, colours)), self.line_width)

    def label(self, text: str, at: tuple[float, float], colour: Colour = WHITE) -> None:
        """Writes text beside the point x, y, on a side that is free. With no room, it is left out."""
        (point,) = self._inside(np.array([[*at, *at]])).tolist()
        self._place_label(((text,),), point, colour, self._text_size)

    def panel(self, lines: Sequence[str]) -> None:
        """Writes lines in the top left corner, under any earlier panel. Later labels keep clear of them."""
        self._panel(tuple((line,) for line in lines), [0.0] * len(lines))

    def _shapes(
        self, found: Detections, boxes: list[Box], sides: list[float], colours: Sequence[Colour]
    ) -> None:
        if found.masks is not None:
            shapes.tint_masks(self._pixels, found.masks, colours)
        corners = None if found.oriented_boxes is None else oriented.corners(found.oriented_boxes)
        for row in reversed(range(len(found))):  # the best last, so that it lies on top
            ordinary = min(_ORDINARY_LINE, 1 + int(sides[row] / 12))
            width = min(self.line_width, max(ordinary, int(sides[row] / 50)))
            smooth_width = width - (width > 2)  # OpenCV's smooth lines come out wider than asked
            if corners is None:
                shapes.outline_box(self._pixels, boxes[row], colours[row], width)
            else:
                shapes.trace(self._pixels, corners[row, None], colours[row], smooth_width, closed=True)
            if found.keypoints is not None:
                shapes.mark_keypoints(
                    self._pixels, found.keypoints[row], colours[row], self._white, smooth_width
                )

    def _labels(
        self, found: Detections, boxes: NDArray[Any], sides: list[float], colours: Sequence[Colour]
    ) -> None:
        objects = SparedObjects(anchors := boxes.tolist())
        if found.oriented_boxes is not None:
            anchors = self._inside(_upright_spans(found.oriented_boxes)).tolist()
        is_crowd, shared, wordings = len(found) > _FEW_OBJECTS, set(), _wordings(found)
        for row in _by_precedence(found):
            size = min(self._text_size, max(_ORDINARY_TEXT, 4 * int(sides[row] / 32)))
            whole, brief = wordings[row]
            box, distance = anchors[row], _SHARING_DISTANCE * size
            kin = (brief, box[0] // distance, box[1] // distance)
            attempts: list[tuple[Rows, SparedObjects | None]]
            if not is_crowd:
                attempts = [(whole, objects), (whole, None), (brief, None)]
            elif sides[row] >= _SMALL_SIDE * size:
                attempts = [(whole, objects), (brief, objects)]
            else:
                attempts = [] if kin in shared else [(brief, objects)]
            if any(self._place_label(rows, box, colours[row], size, spared) for rows, spared in attempts):
                shared.add(kin)

    def _place_label(
        self, rows: Rows, box: Box, colour: Colour, size: int, spared: SparedObjects | None = None
    ) -> bool:
        """Draws a label where it hides none of the boxes `spared`. False if there is no such place."""
        written = _write(rows, self._font, size, self._width)
        place = self._places.find(box, len(written) * written[0].shape[0], written[0].shape[1], spared)
        if place:
            inks = [(self._ordered(ink_for(colour)), self._ordered(colour))]
            inks += [(self._white, self._dark)] * (len(written) - 1)
            self._paste([_inked(row, *ink) for row, ink in zip(written, inks, strict=True)], *place[:2])
        return place is not None

    def _top_classes(self, found: Detections) -> None:
        captions = found.whole_picture_captions()
        rows = tuple((words, f"{score:.2f}") for words, score in captions)
        self._panel(rows, [score for _, score in captions])

    def _panel(self, rows: Rows, shares: Sequence[float]) -> None:
        """Behind each row is a bar, for its share of the panel's width."""
        if not rows:
            return
        margin, patches = self._text_size // 3, []
        written = _write(rows, self._font, round(1.2 * self._text_size), self._width - 3 * margin)
        for row, share in zip(written, shares, strict=True):
            padded = np.pad(row, margin // 2)
            filled = round(padded.shape[1] * min(1.0, max(0.0, share)))
            patch = _inked(padded, self._white, self._dark)
            patch[:, :filled] = _inked(padded, self._white, self._ordered(_BAR))[:, :filled]
            patches.append(patch)
        self._panels_bottom = self._paste(patches, margin, self._panels_bottom + margin)

    def _paste(self, rows: Sequence[Pixels], left: int, top: int) -> int:
        """One under another, and all of one width. Gives their bottom."""
        right, bottom = left + rows[0].shape[1], top
        for row in rows:
            window = self._pixels[bottom : bottom + len(row), left:right]
            window[...] = row[: window.shape[0], : window.shape[1]]
            bottom += len(row)
        self._places.take((left, top, right, bottom))
        return bottom

    def _inside(self, boxes: NDArray[Any]) -> NDArray[np.int64]:
        """The boxes in whole pixels, clipped to the picture. A NaN becomes 0."""
        return np.asarray(np.fmin(np.fmax(boxes, 0), (self._width, self._height) * 2).round(), np.int64)

    def _ordered(self, colour: Colour) -> Colour:
        red, green, blue = map(int, colour)
        return self._to_channels((red, green, blue))


def _to_bgr(colour: Colour) -> Colour:
    return colour[2], colour[1], colour[0]


def _by_precedence(found: Detections) -> Sequence[int]:
    """The order of labelling: best first, or oldest track first, so that a video's labels keep still."""
    if found.track_ids is None:
        return range(len(found))
    tracks = found.track_ids.tolist()
    return sorted(range(len(found)), key=lambda row: tracks[row] or math.inf)


def _wordings(found: Detections) -> list[tuple[Rows, Rows]]:
    """Each object's whole label, and what is left of it where there is little room."""
    tracks = [0] * len(found) if found.track_ids is None else found.track_ids.tolist()
    wordings = []
    for row, (label, track, score) in enumerate(
        zip(found.labels, tracks, found.scores.tolist(), strict=True)
    ):
        names = (label, f"#{track}") if track else (label,)
        whole: Rows = ((*names, f"{score:.2f}"),)
        brief: Rows = (names[-1:],)
        if found.stages and (captions := found.captions(row)[:_MOST_CAPTIONS]):
            whole += tuple((words, f"{share:.2f}") for words, share in captions)
            brief += ((captions[0][0],),)
        wordings.append((whole, brief))
    return wordings


def _upright_spans(oriented_boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Where to label oriented boxes: the span from each one's highest corner to its lowest."""
    corners = oriented.corners(oriented_boxes)
    rows = np.arange(len(corners))
    highest = corners[rows, corners[..., 1].argmin(axis=1)]
    lowest = corners[rows, corners[..., 1].argmax(axis=1)]
    return np.hstack([np.minimum(highest, lowest), np.maximum(highest, lowest)])


@lru_cache(_KEPT_LABELS)
def _write(rows: Rows, font: str | None, size: int, most_width: int) -> list[Coverage]:
    """Renders each row, padded to the width of the widest."""
    written = [write_row(phrases, font, size, most_width) for phrases in rows]
    width = max(row.shape[1] for row in written)
    return [
        row if row.shape[1] == width else np.pad(row, ((0, 0), (0, width - row.shape[1]))) for row in written
    ]


def _inked(coverage: Coverage, ink: Colour, background: Colour) -> NDArray[Any]:
    return cv2.applyColorMap(coverage, _ramp(background, ink))


@lru_cache(1024)
def _ramp(background: Colour, ink: Colour) -> Pixels:
    return np.asarray(np.linspace(background, ink, 256).round(), np.uint8)[:, None]
