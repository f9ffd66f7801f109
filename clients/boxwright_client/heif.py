"""AVIF and HEIC, which phones save and OpenCV cannot read. The server and `draw` decode them alike."""

import io
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from boxwright_client.errors import InvalidInputError

_HEVC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


def is_heif(data: bytes | memoryview) -> bool:
    """Whether this is the container that both formats use. MP4 uses it too, and then fails to open."""
    return data[4:8] == b"ftyp"


def open_heif(data: bytes | memoryview) -> Image.Image:
    """Reads the header alone. Pillow's parsers raise many types on damaged files."""
    formats = ["AVIF"]
    if any(brand in bytes(data[8:32]) for brand in _HEVC_BRANDS):
        if find_spec("pillow_heif") is None:
            raise InvalidInputError(
                "the image is HEIC, which needs the 'heic' extra where it is decoded: pip install pillow-heif"
            )
        import pillow_heif

        pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
        formats = ["HEIF"]
    return Image.open(io.BytesIO(data), formats=formats)


def decode_heif(data: bytes | memoryview) -> NDArray[np.uint8] | None:
    """Upright RGB [H,W,3], or None if the file is damaged."""
    try:
        with open_heif(data) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return np.array(image.convert("RGB"))
    except InvalidInputError:
        raise
    except Exception:
        return None
