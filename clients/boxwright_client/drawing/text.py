"""Text as pixels. Pillow writes it, since OpenCV 4 knows only ASCII."""

from collections.abc import Sequence
from functools import lru_cache
from os import PathLike, fspath
from typing import cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from boxwright_client.errors import InvalidInputError

FontFile = str | PathLike[str] | None
Coverage = NDArray[np.uint8]  # [H,W]: 255 where there is ink

_NEVER_A_CHARACTER = "\uffff"
_MOST_CHARACTERS = 80


def write_row(phrases: Sequence[str], font: str | None, size: int, most_width: int) -> Coverage:
    """Phrases side by side. The first is cut short if the row would be too wide.

    Each is rendered once: a video's labels come back in every frame, but with other scores.
    """
    first, *rest = phrases
    tail = [_write(phrase, font, size) for phrase in rest]
    room = most_width - sum(part.shape[1] for part in tail)
    kept = first[:_MOST_CHARACTERS]
    while (head := _write(kept if kept == first else f"{kept}...", font, size)).shape[1] > room and kept[1:]:
        kept = kept[: max(1, len(kept) * room // head.shape[1])]
    return np.concatenate([head, *tail], axis=1)


def missing_characters(text: str, font: FontFile) -> str:
    """The characters of `text` that `font` would draw as an empty box."""
    path = font_path(font)
    empty_box = _write(_NEVER_A_CHARACTER, path, 16)
    distinct = dict.fromkeys(character for character in text if not character.isspace())
    return "".join(each for each in distinct if np.array_equal(_write(each, path, 16), empty_box))


def font_path(font: FontFile) -> str | None:
    """The font's path. It loads the font, so that a bad one is refused even if nothing is written."""
    path = None if font is None else fspath(font)
    _load_font(path, 16)
    return path


@lru_cache(64)
def _load_font(font: str | None, size: int) -> ImageFont.FreeTypeFont:
    if font is None:
        return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
    try:
        return ImageFont.truetype(font, size)
    except OSError as error:
        raise InvalidInputError(f"cannot use {font} as a TrueType or OpenType font: {error}") from error


@lru_cache(2048)
def _write(text: str, font: str | None, size: int) -> Coverage:
    """Renders text on one line, with a small gap on each side."""
    typeface, words, gap = _load_font(font, size), " ".join(text.split()), round(size / 5)
    ascent, descent = typeface.getmetrics()
    image = Image.new("L", (2 * gap + round(typeface.getbbox(words)[2]), ascent + descent))
    ImageDraw.Draw(image).text((gap, 0), words, font=typeface, fill=255)
    return np.asarray(image)
