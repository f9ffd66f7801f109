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
from boxwright_client.picture_inputs import ChannelOrder, Frame, Picture, read_picture

__all__ = ["COCO_SKELETON", "Canvas", "Colour", "TrackColours", "draw", "missing_characters"]


def draw(
    picture: Picture, found: Detections, *, font: FontFile = None, channel_order: ChannelOrder = "rgb"
) -> NDArray[np.uint8]:
    """A new, upright uint8 [H,W,3] picture in `channel_order`. `Canvas` draws in place.

    A file looks as it did to the model.
    `font` is a TrueType or OpenType file. The built-in font has little more than ASCII.
    """
    content = read_picture(picture, channel_order)
    pixels = (
        _as_served(content, found, channel_order)
        if isinstance(content, bytes)
        else content.copy(channel_order)
    )
    Canvas(pixels, font=font, channel_order=channel_order).detections(found)
    return pixels


def _as_served(file: bytes, found: Detections, channel_order: ChannelOrder) -> NDArray[np.uint8]:
    pixels = decode_file(file, found.value_range)
    if pixels is None:
        raise InvalidInputError(
            "cannot draw on this file: it is not a picture that a server takes, or is damaged"
        )
    return pixels if channel_order == "rgb" else Frame(pixels).copy(channel_order)
