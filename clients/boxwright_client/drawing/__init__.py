"""Detections drawn on a picture."""

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.drawing.canvas import Canvas
from boxwright_client.drawing.colours import Colour, TrackColours
from boxwright_client.drawing.pictures import upright_copy
from boxwright_client.drawing.shapes import COCO_SKELETON
from boxwright_client.drawing.text import FontFile, missing_characters
from boxwright_client.wire import ChannelOrder, Picture

__all__ = ["COCO_SKELETON", "Canvas", "Colour", "FontFile", "TrackColours", "draw", "missing_characters"]


def draw(
    picture: Picture, found: Detections, *, font: FontFile = None, channel_order: ChannelOrder = "rgb"
) -> NDArray[np.uint8]:
    """A new, upright uint8 [H,W,3] picture in `channel_order`. `Canvas` draws in place.

    `font` is a TrueType or OpenType file. The built-in font has little more than ASCII.
    """
    pixels = upright_copy(picture, channel_order)
    Canvas(pixels, font=font, channel_order=channel_order).detections(found)
    return pixels
