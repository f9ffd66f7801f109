"""Detections drawn on a picture."""

import numpy as np
from numpy.typing import NDArray

from boxwright_client.detections import Detections
from boxwright_client.drawing.canvas import Canvas
from boxwright_client.drawing.colours import Colour, TrackColours
from boxwright_client.drawing.shapes import COCO_SKELETON
from boxwright_client.drawing.text import FontFile, missing_characters
from boxwright_client.errors import InvalidInputError
from boxwright_client.picture_files import decode_file
from boxwright_client.wire import ChannelOrder, Picture, load_payload, rgb_pixels

__all__ = ["COCO_SKELETON", "Canvas", "Colour", "TrackColours", "draw", "missing_characters"]


def draw(
    picture: Picture, found: Detections, *, font: FontFile = None, channel_order: ChannelOrder = "rgb"
) -> NDArray[np.uint8]:
    """A new, upright uint8 [H,W,3] picture in `channel_order`. `Canvas` draws in place.

    A file looks as it did to the model.
    `font` is a TrueType or OpenType file. The built-in font has little more than ASCII.
    """
    pixels = picture.copy() if isinstance(picture, np.ndarray) else _as_served(picture, found, channel_order)
    Canvas(pixels, font=font, channel_order=channel_order).detections(found)
    return pixels


def _as_served(file: Picture, found: Detections, channel_order: ChannelOrder) -> NDArray[np.uint8]:
    pixels = decode_file(load_payload(file, channel_order).data, found.value_range)
    if pixels is None:
        raise InvalidInputError(
            "cannot draw on this file: it is not a picture that a server takes, or is damaged"
        )
    # Swapping red and blue is its own inverse.
    return rgb_pixels(pixels, channel_order)
