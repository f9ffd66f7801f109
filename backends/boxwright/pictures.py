"""Checks a picture against the limits before any decoding, and decodes it on the CPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from boxwright import jpeg
from boxwright.manifest import Limits
from boxwright.refusal import RefusalError
from boxwright_client import picture_files
from boxwright_client.errors import InvalidInputError
from boxwright_client.picture_files import SIDEWAYS
from boxwright_client.pixel_values import Pixels, ValueRange
from boxwright_client.video.display import Display
from boxwright_client.video.protocol import UNSPECIFIED

# `Limits` takes the place of Pillow's own size guard.
Image.MAX_IMAGE_PIXELS = None

# The pixel limit allows for four bands of 16 bits. A file with more bands must have fewer pixels.
_BAND_BYTES_A_PIXEL = 8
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
    transfer: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    display: Display = Display()  # noqa: RUF009 (it is a tuple)
    written: Any = None  # a CUDA event that the first reader must wait for; None after that

    @property
    def shape(self) -> tuple[int, int]:
        return self.display.shape(self.stored_height, self.stored_width)

    @property
    def nbytes(self) -> int:
        return self.stored_height * self.stored_width * 3 // 2 * self.sample_bytes


_FRAMES = (np.ndarray, DeviceFrame)


class Picture(NamedTuple):
    """An encoded file or a frame that is within the limits."""

    content: bytes | memoryview | Pixels | DeviceFrame
    pixel_count: int  # 0 for a `DeviceFrame`, which takes no memory to decode
    is_plain_jpeg: bool = False
    orientation: int | None = None  # a JPEG's, unless its EXIF data is damaged
    jpeg_layout: jpeg.JpegLayout | None = None
    value_range: ValueRange | None = None
    has_more_pages: bool = False  # or frames, which are not looked at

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
    if content.startswith(picture_files.JPEG_SIGNATURE):
        layout, is_plain = jpeg.read_jpeg_header(content)
        pixel_count = _count_pixels(layout.height, layout.width, limits)
        return Picture(content, pixel_count, is_plain, layout.orientation or None, layout)
    return _admit_other_format(content, limits)


def _admit_other_format(data: bytes, limits: Limits) -> Picture:
    height, width, band_bytes, is_plain = _read_header(data)
    pixel_count = _count_pixels(height, width, limits)
    if band_bytes > (limit := _BAND_BYTES_A_PIXEL * limits.max_image_pixels):
        raise RefusalError(
            "too_large", f"the image decodes to {band_bytes:,} bytes, and the limit is {limit:,}"
        )
    has_more = not is_plain and picture_files.has_more_pages(data)
    return Picture(data, pixel_count, value_range=limits.value_range, has_more_pages=has_more)


def _read_header(data: bytes) -> picture_files.Header:
    try:
        header = picture_files.read_header(data)
    except InvalidInputError as error:
        raise RefusalError("format", str(error)) from error
    if header is None:
        message = f"the image is not a JPEG, PNG, WebP, AVIF, HEIC, BMP or TIFF file, or {_DAMAGED}"
        raise RefusalError("format", message)
    return header


def stored_size(picture: Picture) -> tuple[int, int]:
    """The height and width in the file's header, before any EXIF rotation."""
    if isinstance(picture.content, _FRAMES):
        return picture.content.shape[0], picture.content.shape[1]
    if picture.jpeg_layout:
        return picture.jpeg_layout[:2]
    return _read_header(bytes(picture.content))[:2]


def _count_pixels(height: int, width: int, limits: Limits) -> int:
    if height * width > limits.max_image_pixels:
        limit = f"{limits.max_image_pixels / 1e6:g} megapixels"
        raise RefusalError("too_large", f"the image is {width}x{height} pixels, and the limit is {limit}")
    return height * width


def decode(picture: Picture) -> Pixels:
    """Upright RGB [H,W,3]. A file of several pages or frames gives its first."""
    if isinstance(picture.content, np.ndarray):
        return picture.content
    assert not isinstance(picture.content, DeviceFrame)
    try:
        rgb = picture_files.decode_file(picture.content, picture.value_range, picture.orientation)
    except InvalidInputError as error:
        raise RefusalError("format", str(error)) from error
    if rgb is None:
        raise RefusalError("corrupt", f"the image cannot be decoded: {_DAMAGED}")
    if picture.size not in (None, rgb.shape[:2]):  # a client may already have been told that size
        raise RefusalError("corrupt", "the image does not decode to the size in its header")
    return rgb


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
