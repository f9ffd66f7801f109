"""Picture files as upright RGB. The server and `draw` both decode here, so they see the same picture.

The decoders are imported where they are used, so that Triton's models stay small.
"""

import io
import math
import struct
from collections.abc import Callable
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
    WebPImagePlugin,
)
from PIL.TiffImagePlugin import TiffImageFile

from boxwright_client.errors import InvalidInputError
from boxwright_client.pixel_values import Bands, Pixels, ValueRange, to_rgb

Encoded = bytes | memoryview

JPEG_SIGNATURE = b"\xff\xd8\xff"
EXIF_PREFIX = b"Exif\0\0"
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations that swap height and width

# OpenCV's flip for each orientation, applied after a sideways picture has been transposed.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_ORIENTATION_TAG = ExifTags.Base.Orientation.value
_SHORT = 3
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Not `Image.open`, whose limit on a picture's size is not the server's.
_READERS: dict[bytes, Callable[[IO[bytes]], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    **dict.fromkeys(_TIFF_SIGNATURES, TiffImageFile),
}
_SIGNATURE_BYTES = 32
_HEVC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_PNG_CHUNKS_AT, _PNG_SIZE_AT, _PNG_BITS_AT = 8, 16, 24
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_CHANNELS = {b"\x08\x00": 1, b"\x08\x02": 3, b"\x08\x06": 4}  # by depth and colour type
_PNG_EXTRAS = (b"tRNS", b"eXIf", b"acTL", b"fcTL")  # a transparent colour, an orientation, an animation
_WEBP_SIZE_AT, _WEBP_SIDE = 26, 0x3FFF
_PLAIN_WEBP = b"WEBPVP8 "
# A TIFF has fewer reduced copies of its first page than this, each of about half its width or less.
_MOST_COPIES, _LARGEST_MINIATURE = 64, 0.51
# TIFF's photometric interpretations, and its kinds of extra sample.
_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = range(3)
_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA = 1, 2
# None, LZW, deflate twice, PackBits, LZMA and Zstandard. Others state a size of their own, past our limits.
_PLAIN_COMPRESSIONS = (1, 5, 8, 32946, 32773, 34925, 50000)


class Header(NamedTuple):
    """The size is as stored, before any EXIF rotation."""

    height: int
    width: int
    band_bytes: int = 0  # what a TIFF's values take once decoded, since it may have any number of bands
    is_plain: bool = False  # it is known to have one page, of 8-bit colours


def read_header(data: bytes) -> Header | None:
    """The header of any format but JPEG. None if the file is not a picture, or is damaged."""
    try:
        if size := plain_png_shape(data) or plain_webp_size(data):  # Pillow would take far longer
            return Header(size[0], size[1], is_plain=True) if all(size) else None
        if page := _banded_tiff_page(data):
            tile_bytes = math.prod(page.chunks) * page.dtype.itemsize
            return Header(int(page.imagelength), int(page.imagewidth), max(page.nbytes, tile_bytes))
        with _open(io.BytesIO(data)) as image:
            # OpenCV would allocate whatever length a damaged PNG chunk claims, up to 4 GB.
            image.verify()
            return Header(image.height, image.width)
    except InvalidInputError:
        raise
    except Exception:  # The parsers raise many types on damaged files.
        return None


def count_pages(path: Path) -> int:
    """How many pages or frames a file has, of which only the first is decoded. 1 if it cannot be read."""
    try:
        with path.open("rb") as file:
            return _count_pages(file, None)
    except OSError:
        return 1


def has_more_pages(data: bytes) -> bool:
    return _count_pages(io.BytesIO(data), _MOST_COPIES) > 1


def _count_pages(file: IO[bytes], most_looked_at: int | None) -> int:
    try:
        if not _signature(file).startswith(_TIFF_SIGNATURES):
            return int(getattr(_open(file), "n_frames", 1))
        import tifffile

        first, *others = islice(tifffile.TiffFile(file).pages, most_looked_at)
        return 1 + sum(not _is_copy(page, first) for page in others)
    except Exception:
        return 1


def _is_copy(page: Any, first: Any) -> bool:
    """Whether a TIFF's page is a mask, a thumbnail or a level of a pyramid. Not every writer tags those."""
    scale = page.imagewidth / first.imagewidth
    is_miniature = scale <= _LARGEST_MINIATURE and abs(page.imagelength - scale * first.imagelength) <= 2
    return bool(page.is_reduced or page.is_mask or is_miniature)


def decode_file(
    data: Encoded, value_range: ValueRange | None = None, jpeg_orientation: int | None = None
) -> Pixels | None:
    """The first page as upright RGB [H,W,3], or None if the file is damaged.

    `jpeg_orientation` spares reading a header again. Values that need a range raise InvalidInputError.
    """
    try:
        if data[:3] == JPEG_SIGNATURE:
            return _decode_with_opencv(data, jpeg_orientation or _jpeg_orientation(data))
        if page := _banded_tiff_page(data):
            orientation = page.tags.valueof(_ORIENTATION_TAG, 1)
            return _upright(to_rgb(_tiff_bands(page), value_range), orientation)
        with _open(io.BytesIO(data)) as image:
            if bands := _bands(image, data):
                return _upright(to_rgb(bands, value_range), _orientation(image))
            return _decode_with_opencv(data, _orientation(image) if image.format == "WEBP" else None)
    except InvalidInputError:
        raise
    except Exception:
        return None


def exif_orientation(exif: bytes) -> int:
    """The orientation, from 1 to 8, in the data that follows EXIF_PREFIX. 0 if the data is damaged."""
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}4xI", exif)
        (count,) = struct.unpack_from(f"{order}H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind, value = struct.unpack_from(f"{order}HH4xH", exif, entry)
            if tag == _ORIENTATION_TAG:
                return int(value) if kind == _SHORT and value <= 8 else 0
    except struct.error:
        return 0
    return 1


def plain_png_shape(data: Encoded) -> tuple[int, int, int] | None:
    """The height, width and channels of a whole PNG that holds only 8-bit values. None for any other file."""
    channels = _PNG_CHANNELS.get(bytes(data[_PNG_BITS_AT : _PNG_BITS_AT + 2]))
    if data[:_PNG_SIZE_AT] != _PNG_START or not channels:
        return None
    at = _PNG_CHUNKS_AT
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in _PNG_EXTRAS:
            return None
        at += length + 12
    width, height = struct.unpack_from(">II", data, _PNG_SIZE_AT)
    return (height, width, channels) if at == len(data) else None


def plain_webp_size(data: Encoded) -> tuple[int, int] | None:
    """The height and width of a whole WebP in the simple lossy format, which has no alpha or orientation."""
    is_whole = data[:4] == b"RIFF" and int.from_bytes(data[4:8], "little") + 8 == len(data)
    if not is_whole or data[8:16] != _PLAIN_WEBP:
        return None
    width, height = struct.unpack_from("<HH", data, _WEBP_SIZE_AT)
    return height & _WEBP_SIDE, width & _WEBP_SIDE


def _signature(file: IO[bytes]) -> bytes:
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    return signature


def _open(file: IO[bytes]) -> Image.Image:
    """Reads the header alone."""
    signature = _signature(file)
    for start, reader in _READERS.items():
        if signature.startswith(start):
            return reader(file)
    if signature[4:8] != b"ftyp":
        raise UnidentifiedImageError
    if not any(brand in signature[8:] for brand in _HEVC_BRANDS):
        return Image.open(file, formats=["AVIF"])
    if find_spec("pillow_heif") is None:
        raise InvalidInputError(
            "the image is HEIC, which needs the 'heic' extra where it is decoded: pip install pillow-heif"
        )
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return Image.open(file, formats=["HEIF"])


def _orientation(image: Image.Image) -> int:
    return int(image.getexif().get(_ORIENTATION_TAG, 1))


def _jpeg_orientation(data: Encoded) -> int | None:
    try:
        exif = JpegImagePlugin.JpegImageFile(io.BytesIO(data)).info.get("exif")
    except (OSError, SyntaxError):  # OpenCV reads some that Pillow does not
        return None
    return (exif_orientation(exif.removeprefix(EXIF_PREFIX)) or None) if exif else 1


def _decode_with_opencv(data: Encoded, orientation: int | None) -> Pixels | None:
    """None leaves the orientation to OpenCV, which misses a JPEG's or a WebP's in some versions and files."""
    import cv2

    flags = cv2.IMREAD_COLOR_RGB | (0 if orientation is None else cv2.IMREAD_IGNORE_ORIENTATION)
    if (rgb := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        return None
    return _upright(np.asarray(rgb, np.uint8), orientation or 1)


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    import cv2

    turned = cv2.transpose(pixels) if orientation in SIDEWAYS else pixels
    flipped = cv2.flip(turned, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else turned
    return np.asarray(flipped, np.uint8)


def _bands(image: Image.Image, data: Encoded) -> Bands | None:
    """The file's values, or None if OpenCV can read it: 8-bit colours alone, in a format that it knows."""
    if image.format == "PNG" and data[_PNG_BITS_AT] == 16:
        return _deep_png_bands(data)
    if image.has_transparency_data:
        return _with_alpha(image.convert("RGBA"))
    if image.format in ("AVIF", "HEIF"):
        return Bands(np.array(image.convert("RGB")))
    if isinstance(image, BmpImagePlugin.BmpImageFile):
        return _bmp_drawing(image, data)
    return None


def _with_alpha(image: Image.Image) -> Bands:
    return Bands(np.array(image.convert("RGB")), np.array(image.getchannel("A")))


def _deep_png_bands(data: Encoded) -> Bands:
    """Reads a 16-bit PNG with OpenCV, because Pillow would keep only 8 bits of each colour."""
    import cv2

    values = np.atleast_3d(np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)))
    return Bands(values[..., 2::-1], values[..., 3] if values.shape[2] == 4 else None, bits=16)


def _bmp_drawing(image: BmpImagePlugin.BmpImageFile, data: Encoded) -> Bands | None:
    """A 32-bit BMP's spare byte may be alpha or rubbish. It is taken for alpha if all else is one colour."""
    _, _, offset, layout = image.tile[0]
    if not isinstance(layout, tuple) or layout[0] != "BGRX":
        return None
    pixels = Image.frombytes("RGBA", image.size, bytes(data[offset:]), "raw", "BGRA", *layout[1:])
    return _with_alpha(pixels) if pixels.convert("RGB").getcolors(1) else None


def _banded_tiff_page(data: Encoded) -> Any:
    """tifffile's first page, if it has deep values or further bands, both of which OpenCV gets wrong."""
    if data[:4] not in _TIFF_SIGNATURES:
        return None
    import tifffile

    page = tifffile.TiffFile(io.BytesIO(data)).pages.first
    colours = {_ZERO_IS_WHITE: 1, _ZERO_IS_BLACK: 1, _RGB: 3}.get(page.photometric)
    if colours is None or page.bitspersample < 8 or page.compression not in _PLAIN_COMPRESSIONS:
        return None
    if page.dtype == np.uint8 and page.samplesperpixel == colours:
        return None
    if colours == 1 and page.samplesperpixel > 3:
        raise InvalidInputError(
            f"the TIFF has {page.samplesperpixel} bands, and does not say which are red, green and blue: "
            "save those three as RGB"
        )
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if page.dtype.kind not in "uif" or not page.size or max(ends) > len(data):
        raise tifffile.TiffFileError
    return page


def _tiff_bands(page: Any) -> Bands:
    planes, _, height, width, interleaved = page.shaped
    stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    values = np.moveaxis(stored, 0, -1).reshape(height, width, planes * interleaved)
    # GDAL calls the first of three bands grey, unless they have 8 bits.
    colours = 3 if values.shape[2] >= 3 else 1
    extras = page.extrasamples[: values.shape[2] - colours]
    alpha = next((at for at, kind in enumerate(extras) if kind in (_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA)), None)
    return Bands(
        values[..., :colours],
        None if alpha is None else values[..., colours + alpha],
        page.bitspersample,
        is_premultiplied=_PREMULTIPLIED_ALPHA in extras,
        zero_is_white=page.photometric == _ZERO_IS_WHITE,
        fill=page.nodata,
    )
