"""Tries one of the GPU's JPEG decoders against OpenCV. It takes milliseconds, so every start does it."""

import io
from collections.abc import Mapping
from functools import cache
from typing import Protocol

import numpy as np
from PIL import ExifTags, Image

from boxwright.cuda.memory import DevicePicture
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Limits
from boxwright.photos import PHOTO_FILES
from boxwright.pictures import Picture, admit, decode
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels

# Mode, chroma, EXIF orientation and size: what cameras and phones write, with sides that end inside a block.
_FORMS = (
    ("RGB", "4:4:4", 1, (192, 128)),
    ("RGB", "4:2:0", 1, (203, 141)),
    ("RGB", "4:2:2", 1, (176, 99)),
    ("RGB", "4:2:0", 6, (160, 112)),
    ("L", "4:4:4", 1, (131, 96)),
    ("RGB", "4:2:0", 3, (144, 96)),
)
# In grey levels. Decoders round differently, and need not interpolate chroma as libjpeg does.
_MEAN_TOLERANCE, _ROW_TOLERANCE = 3, 12


class JpegDecoder(Protocol):
    def decode(self, pictures: Mapping[int, Picture]) -> Mapping[int, DevicePicture]: ...


def check_jpeg_decoder(decoder: JpegDecoder, stream: CudaStream) -> str:
    """Says how well the decoder agrees with OpenCV, or raises. It overwrites its earlier results."""
    pictures, expected = zip(*_samples(), strict=True)
    try:
        decoded = decoder.decode(dict(enumerate(pictures)))
        found = {
            slot: stream.read(each.pointer, (*each.shape, 3), np.uint8) for slot, each in decoded.items()
        }
    except BoxwrightError as error:
        raise BoxwrightError(f"it stops on sound JPEGs ({error})") from error
    if not found:  # it may leave some kinds to the CPU
        raise BoxwrightError("it takes none of the trial JPEGs")
    worst = 0.0
    for slot, pixels in found.items():
        mode, chroma, orientation, _ = _FORMS[slot]
        form = f"a {'grey' if mode == 'L' else chroma} JPEG with orientation {orientation}"
        if pixels.shape != expected[slot].shape:
            raise BoxwrightError(f"it gives {form} the wrong size")
        errors = np.abs(pixels.astype(np.int16) - expected[slot])
        line = max(errors.mean(axis=(1, 2)).max(), errors.mean(axis=(0, 2)).max())
        if errors.mean() > _MEAN_TOLERANCE or line > _ROW_TOLERANCE:
            raise BoxwrightError(
                f"it decodes {form} wrongly, by {errors.mean():.1f} grey levels on average "
                f"and {line:.0f} in one row or column"
            )
        worst = max(worst, float(errors.mean()))
    return (
        f"{len(found)} of {len(pictures)} kinds of JPEG, within {worst:.2f} grey levels of OpenCV on average"
    )


@cache
def _samples() -> list[tuple[Picture, Pixels]]:
    pictures = []
    with Image.open(PHOTO_FILES[0]) as photo:
        photo.draft("RGB", (256, 256))
        for mode, chroma, orientation, size in _FORMS:
            file, exif = io.BytesIO(), Image.Exif()
            exif[ExifTags.Base.Orientation] = orientation
            photo.crop((0, 0, *size)).convert(mode).save(
                file, "JPEG", quality=90, subsampling=chroma, exif=exif
            )
            pictures.append(admit(file.getvalue(), Limits()))
    return [(picture, decode(picture)) for picture in pictures]
