"""The pixels to draw on, as the server saw them."""

import io

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from boxwright_client.errors import InvalidInputError
from boxwright_client.heif import decode_heif, is_heif
from boxwright_client.wire import ChannelOrder, Picture, load_payload, rgb_pixels


def upright_copy(picture: Picture, channel_order: ChannelOrder) -> NDArray[np.uint8]:
    if isinstance(picture, np.ndarray):
        return picture.copy()
    # Swapping red and blue is its own inverse.
    return rgb_pixels(_decode(load_payload(picture, channel_order).data), channel_order)


def _decode(data: bytes) -> NDArray[np.uint8]:
    if is_heif(data) and (decoded := decode_heif(data)) is not None:
        return decoded
    try:
        # OpenCV decodes as the server does, but only some of its versions turn a WebP upright.
        if data[8:12] == b"WEBP":
            return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except (OSError, cv2.error):
        pixels = None
    if pixels is None:
        raise InvalidInputError("cannot draw on this file: it is not a picture, or is damaged")
    return rgb_pixels(pixels, "bgr")
