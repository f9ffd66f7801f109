"""Checks a picture against the limits before any decoding, and decodes it on the CPU."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from boxwright import jpeg
from boxwright.manifest import Limits
from boxwright.refusal import RefusalError
from boxwright_client import heif
from boxwright_client.errors import InvalidInputError

Pixels = NDArray[np.uint8]

# Pillow only reads headers here, and `Limits` takes the place of its own size guard.
Image.MAX_IMAGE_PIXELS = None

SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap height and width
_OTHER_FORMATS = ("PNG", "WEBP", "BMP", "TIFF")
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's, for each orientation once it is transposed
_DAMAGED = "it is truncated, corrupt or a rare variant of its format"
_DEFAULT_LIMITS = Limits()


@dataclass(eq=False)
class DeviceFrame:
    """A video's frame in a GPU's memory, as NV12 or P010 with no padding. That memory is freed with it."""

    pointer: int
    stored_height: int
    stored_width: int
    sample_bytes: int
    matrix: int  # its number in ITU-T H.273
    full_range: bool
    rotation: int = 0  # that makes it upright, in degrees anticlockwise
    written: Any = None  # the event after which it may be read, until a reader has waited for that

    @property
    def shape(self) -> tuple[int, int]:
        sides = self.stored_height, self.stored_width
        return sides[::-1] if self.rotation % 180 else sides

    @property
    def nbytes(self) -> int:
        return self.stored_height * self.stored_width * 3 // 2 * self.sample_bytes


_FRAMES = (np.ndarray, DeviceFrame)


class Picture(NamedTuple):
    """An encoded file or a frame that is within the limits."""

    content: bytes | memoryview | Pixels | DeviceFrame
    pixel_count: int  # 0 for a `DeviceFrame`, which takes no memory to decode
    is_plain_jpeg: bool = False
    # Set for JPEG and WebP, whose EXIF orientation OpenCV finds in some versions and files only.
    orientation: int | None = None
    jpeg_layout: jpeg.JpegLayout | None = None

    @property
    def host_content(self) -> bytes | memoryview | Pixels:
        assert not isinstance(self.content, DeviceFrame)
        return self.content

    @property
    def size(self) -> tuple[int, int] | None:
        """The upright height and width, where they are known without decoding."""
        if isinstance(self.content, _FRAMES):
            return self.content.shape[0], self.content.shape[1]
        if self.jpeg_layout is None or self.orientation is None:
            return None
        height, width = self.jpeg_layout[:2]
        return (width, height) if self.orientation in SIDEWAYS else (height, width)


def admit(content: bytes | Pixels, limits: Limits) -> Picture:
    if not isinstance(content, bytes):
        if content.dtype != np.uint8 or content.ndim != 3 or content.shape[2] != 3 or not content.size:
            found = f"{content.dtype} {list(content.shape)}"
            raise RefusalError(
                "tensor", f"a frame must be uint8 [height, width, 3] and not empty: got {found}"
            )
        return Picture(content, _count_pixels(content.shape[0], content.shape[1], limits))
    if not content:
        raise RefusalError("empty", "the image is empty: it has 0 bytes")
    if len(content) > limits.max_image_bytes:
        limit = limits.max_image_bytes
        raise RefusalError("too_large", f"the image has {len(content):,} bytes, and the limit is {limit:,}")
    if content.startswith(jpeg.SIGNATURE):
        header, layout = jpeg.read_header_and_layout(content)
        pixel_count = _count_pixels(header.height, header.width, limits)
        return Picture(content, pixel_count, header.is_plain, layout.orientation or None, layout)
    return _admit_other_format(content, limits)


def _admit_other_format(data: bytes, limits: Limits) -> Picture:
    try:
        with _open_other_format(data) as image:
            picture = Picture(data, _count_pixels(image.height, image.width, limits))
            if image.format == "WEBP":
                return picture._replace(orientation=image.getexif().get(ExifTags.Base.Orientation, 1))
            # OpenCV would allocate whatever length a damaged PNG chunk claims, up to 4 GB.
            image.verify()
            return picture
    except RefusalError:
        raise
    except InvalidInputError as error:
        raise RefusalError("format", str(error)) from error
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        message = f"the image is not a JPEG, PNG, WebP, AVIF, HEIC, BMP or TIFF file, or {_DAMAGED}"
        raise RefusalError("format", message) from error


def _open_other_format(data: bytes) -> Image.Image:
    return heif.open_heif(data) if heif.is_heif(data) else Image.open(io.BytesIO(data), "r", _OTHER_FORMATS)


def stored_size(picture: Picture) -> tuple[int, int]:
    """The height and width in its header, which its orientation may yet swap."""
    if isinstance(picture.content, _FRAMES):
        return picture.content.shape[0], picture.content.shape[1]
    if picture.jpeg_layout:
        return picture.jpeg_layout[:2]
    with _open_other_format(bytes(picture.content)) as image:
        return image.height, image.width


def _count_pixels(height: int, width: int, limits: Limits) -> int:
    if height * width > limits.max_image_pixels:
        limit = f"{limits.max_image_pixels / 1e6:g} megapixels"
        raise RefusalError("too_large", f"the image is {width}x{height} pixels, and the limit is {limit}")
    return height * width


def decode(picture: Picture) -> Pixels:
    """Upright RGB [H,W,3]. Alpha is dropped, and an animation gives its first frame."""
    if isinstance(picture.content, np.ndarray):
        return picture.content
    assert not isinstance(picture.content, DeviceFrame)
    if heif.is_heif(picture.content):
        if (pixels := heif.decode_heif(picture.content)) is None:
            raise RefusalError("corrupt", f"the image cannot be decoded: {_DAMAGED}")
        return pixels
    import cv2  # here, because Triton's models only admit pictures, and should stay small

    flags = cv2.IMREAD_COLOR | (0 if picture.orientation is None else cv2.IMREAD_IGNORE_ORIENTATION)
    try:
        bgr = cv2.imdecode(np.frombuffer(picture.content, np.uint8), flags)
    except cv2.error:
        bgr = None
    if bgr is None:
        raise RefusalError("corrupt", f"the image cannot be decoded: {_DAMAGED}")
    rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=bgr)
    if picture.orientation in SIDEWAYS:
        rgb = cv2.transpose(rgb)
    if picture.orientation in _FLIP_CODES:
        rgb = cv2.flip(rgb, _FLIP_CODES[picture.orientation])
    if picture.size not in (None, rgb.shape[:2]):  # which a client may have been told
        raise RefusalError("corrupt", "the image does not decode to the size in its header")
    return np.asarray(rgb, np.uint8)


def decode_or_refuse(picture: Picture) -> Pixels | RefusalError:
    try:
        return decode(picture)
    except RefusalError as refusal:
        return refusal.detached()


def decode_picture(data: bytes, limits: Limits = _DEFAULT_LIMITS) -> Pixels:
    return decode(admit(data, limits))


def within_budget(
    pictures: Sequence[Picture], budget_bytes: int, enough_bytes: float = math.inf, multiple: int = 1
) -> Iterator[slice]:
    """Split a batch into runs whose decoded pixels fit the budget. A larger picture is a run of its own.

    A run that holds `enough_bytes` ends early, as soon as its length is a `multiple`.
    """
    start = used = 0
    for index, picture in enumerate(pictures):
        nbytes, length = 3 * picture.pixel_count, index - start
        if length and (used + nbytes > budget_bytes or (used >= enough_bytes and length % multiple == 0)):
            yield slice(start, index)
            start, used = index, 0
        used += nbytes
    if start < len(pictures):
        yield slice(start, len(pictures))
