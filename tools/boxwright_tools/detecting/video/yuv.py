"""Paints a frame in the YUV that decoders give and encoders take. A trip through RGB takes twice as long.

Painting only mixes colours, so it looks the same in either. Each pixel gets its own U and V meanwhile.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright_client.drawing.colours import BLACK, Colour, ToChannels
from boxwright_client.pixel_values import Pixels

# One RGB picture of any size, or else the Y, U and V planes of a frame that is already in the right format.
Planes = Sequence[Pixels]
Paint = Callable[[Pixels, ToChannels], object]  # changes a picture of three channels in place


class YuvColours(NamedTuple):
    red_in_luma: float
    blue_in_luma: float
    is_full_range: bool = False

    def of(self, colour: Colour) -> Colour:
        return _converted(self, colour)


BT709, BT601 = YuvColours(0.2126, 0.0722), YuvColours(0.299, 0.114)
JPEG = BT601._replace(is_full_range=True)


class YuvFormat(NamedTuple):
    """4:2:0, so its sides are even."""

    height: int
    width: int
    colours: YuvColours

    @property
    def shape(self) -> tuple[int, int]:
        """Of its three planes, one after another."""
        return self.height * 3 // 2, self.width


class YuvPainter:
    """For one thread at a time. It keeps its working memory, since new pages would triple its time."""

    def __init__(self, target: YuvFormat) -> None:
        self._target = target
        self._picture = np.empty((target.height, target.width, 3), np.uint8)
        self._colour_planes = np.empty((2, target.height, target.width), np.uint8)

    def painted(self, frame: Planes, paint: Paint | None, result: Pixels | None = None) -> Pixels:
        """`result` may be the memory of `frame`."""
        height, width, colours = self._target
        if len(frame) == 1:
            # FFmpeg takes twice as long over this, and OpenCV's own conversion knows only BT.601.
            picture: NDArray[Any] = cv2.transform(frame[0], _matrix(colours), self._picture)
        else:
            picture = self._interleaved(*frame)
        if paint:
            paint(picture, colours.of)
        result = np.empty(self._target.shape, np.uint8) if result is None else result
        cv2.split(_fitted(picture, self._target), [result[:height], *self._colour_planes])
        halves = result[height:].reshape(2, height // 2, width // 2)
        for plane, half in zip(self._colour_planes, halves, strict=True):
            cv2.resize(plane, half.shape[::-1], half, interpolation=cv2.INTER_AREA)
        return result

    def _interleaved(self, luma: Pixels, *halves: Pixels) -> Pixels:
        """Each U and V is repeated across, and then down. `cv2.resize` takes three times as long."""
        widened = self._colour_planes[:, : len(luma) // 2]
        for half, wide in zip(halves, widened, strict=True):
            cv2.merge([half, half], wide.reshape(*half.shape, 2))
        for row in (0, 1):
            cv2.merge([luma[row::2], *widened], self._picture[row::2])
        return self._picture


@lru_cache
def _matrix(colours: YuvColours) -> NDArray[np.float64]:
    """From RGB. The last column is added."""
    red, blue, is_full_range = colours
    luma = np.array([red, 1 - red - blue, blue])
    rows = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
    black, spans = (0, [[255]] * 3) if is_full_range else (16, [[219], [224], [224]])
    return np.column_stack([rows * spans / 255, (black, 128, 128)])


@lru_cache(1024)
def _converted(colours: YuvColours, colour: Colour) -> Colour:
    y, u, v = cv2.transform(np.array([[colour]], np.uint8), _matrix(colours)).ravel().tolist()
    return y, u, v


def _fitted(picture: NDArray[Any], target: YuvFormat) -> NDArray[Any]:
    """A camera may come back with another size."""
    height, width, colours = target
    down, across = height - picture.shape[0], width - picture.shape[1]
    if not (down or across):
        return picture
    if down in (0, 1) and across in (0, 1):
        return cv2.copyMakeBorder(picture, 0, down, 0, across, cv2.BORDER_REPLICATE)
    scale = min(height / picture.shape[0], width / picture.shape[1])
    size = max(1, round(picture.shape[1] * scale)), max(1, round(picture.shape[0] * scale))
    left, top = (width - size[0]) // 2, (height - size[1]) // 2
    scaled = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    margins = top, height - size[1] - top, left, width - size[0] - left
    return cv2.copyMakeBorder(scaled, *margins, cv2.BORDER_CONSTANT, value=colours.of(BLACK))
