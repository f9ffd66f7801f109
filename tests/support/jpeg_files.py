"""Small JPEGs in every form that encoders write, and ways to damage them."""

import io
import random
from functools import cache

import cv2
import numpy as np
from PIL import ExifTags, Image

from boxwright.photos import PHOTO_FILES

SAMPLINGS = ("444", "422", "420", "440", "411", "grey")
START_OF_SCAN = b"\xff\xda"


@cache
def photo():
    return cv2.imread(str(PHOTO_FILES[2]))


def encoded(pixels, sampling="420", quality=90, restart_mcus=0, optimize=False):
    options = [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_RST_INTERVAL, restart_mcus]
    options += [cv2.IMWRITE_JPEG_OPTIMIZE, int(optimize)]
    if sampling == "grey":
        pixels = pixels[..., 1]
    else:
        options += [
            cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
            getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}"),
        ]
    return cv2.imencode(".jpg", pixels, options)[1].tobytes()


def with_segment(file, marker, content):
    return file[:2] + bytes([0xFF, marker]) + (2 + len(content)).to_bytes(2, "big") + content + file[2:]


def turned(file, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return with_segment(file, 0xE1, exif.tobytes())


def with_wide_quantisers(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", qtables=[list(range(8, 328, 5))] * 2)
    return file.getvalue()


def any_form(chance: random.Random, longest_side):
    """A piece of a photo, or noise, of any size, sampling, quality and orientation."""
    height, width = chance.randint(1, longest_side), chance.randint(1, longest_side)
    if chance.random() < 0.2:
        pixels = np.frombuffer(chance.randbytes(3 * height * width), np.uint8).reshape(height, width, 3)
    else:
        pixels = cv2.resize(photo()[chance.randrange(200) :, chance.randrange(200) :], (width, height))
    quality, restart_mcus = chance.choice([5, 50, 75, 90, 98]), chance.choice([0, 0, 0, 1, 3, 20])
    file = encoded(pixels, chance.choice(SAMPLINGS), quality, restart_mcus, chance.random() < 0.5)
    return turned(file, chance.randint(1, 8))


def damaged(file, chance: random.Random):
    """With a few bytes changed, lost or added, in its header or its scan. It keeps its end marker."""
    data, scan = bytearray(file), file.index(START_OF_SCAN) + 10
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at = chance.randrange(2, scan) if chance.random() < 0.4 else chance.randrange(scan, len(file) - 2)
        at = min(at, len(data) - 3)
        marker = bytes([0xFF, chance.choice([0, 0xC4, 0xD0, 0xD1, 0xD7, 0xD8, 0xD9, 0xDA, 0xFF])])
        lost, added = chance.choice(
            [
                (1, bytes([data[at] ^ 1 << chance.randrange(8)])),
                (1, chance.randbytes(1)),
                (1, chance.choice([b"\0", b"\xff"])),
                (chance.choice([0, 2]), marker),
                (chance.choice([1, 2, 40, len(data)]), b""),
                (0, chance.choice([bytes(30), chance.randbytes(30), data[at : at + 200]])),
            ]
        )
        data[at : min(at + lost, len(data) - 2)] = added
    return bytes(data)


def damaged_files(count, seed=0, longest_side=96):
    chance = random.Random(seed)
    sound = [any_form(chance, longest_side) for _ in range(count // 20 + 1)]
    return (damaged(chance.choice(sound), chance) for _ in range(count))
