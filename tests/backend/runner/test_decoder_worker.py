"""The quick decoders give the usual decoder's pixels, or leave the file to it."""

import io
import random

import numpy as np
import pytest
from PIL import Image

from boxwright.manifest import Limits
from boxwright.pictures import admit, decode
from boxwright.refusal import RefusalError
from boxwright.runner.decoder_worker import decode_quickly

COMMON = [("JPEG", "RGB"), ("JPEG", "L"), ("WEBP", "RGB"), ("PNG", "RGB"), ("PNG", "L"), ("PNG", "RGBA")]
TURNED = Image.Exif()
TURNED[0x112] = 3


def saved(image_format, mode, **options):
    values = np.random.default_rng(0).integers(0, 256, (21, 35, 4), np.uint8)
    values[:, :9, 3], values[:, 11:, 3] = 0, 255
    Image.fromarray(values).convert(mode).save(
        file := io.BytesIO(), image_format, progressive=True, **options
    )
    return file.getvalue()


def quickly(picture):
    memory = np.zeros(3 * picture.pixel_count + 64, np.uint8)
    pixels = decode_quickly(picture.content, picture, memory[:-64])
    assert not memory[-64:].any()
    return pixels


@pytest.mark.parametrize(("image_format", "mode"), COMMON)
def test_a_common_file_has_the_usual_pixels(image_format, mode):
    picture = admit(saved(image_format, mode), Limits())
    assert np.array_equal(quickly(picture), decode(picture))


def test_rare_files_are_left_to_the_usual_decoder():
    files = [saved(name, "RGB", exif=TURNED) for name in ("JPEG", "WEBP", "PNG")]
    files += [saved("JPEG", "CMYK"), saved("WEBP", "RGBA"), saved("PNG", "L", transparency=0)]
    whole = saved("JPEG", "RGB")
    last_scan = whole.rindex(b"\xff\xda")
    files.append(
        whole[:last_scan] + b"\xff\xfe\xff\xff" + whole[last_scan:]
    )  # a comment that runs past the end
    assert [quickly(admit(file, Limits())) for file in files] == [None] * len(files)


@pytest.mark.parametrize(("image_format", "mode"), COMMON)
def test_a_damaged_file_has_the_usual_pixels_or_none(image_format, mode):
    whole, draw, left = saved(image_format, mode), random.Random(0), 0
    for _ in range(300):
        file = bytearray(whole)
        file[draw.randrange(len(file))] = draw.randrange(256)
        try:
            picture = admit(bytes(file), Limits(max_image_pixels=10_000))
        except RefusalError:
            continue
        pixels = quickly(picture)
        left += pixels is None
        # A PNG's checksums leave only the pixels of the whole file.
        usual = admit(whole, Limits()) if image_format == "PNG" else picture
        assert pixels is None or np.array_equal(pixels, decode(usual))
    assert left
