"""Boxes, masks and labels drawn on a picture. Pillow writes the text, since OpenCV 4 knows only ASCII."""

import colorsys
import io
from os import PathLike, fspath

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from boxwright_client.detections import Detections
from boxwright_client.errors import InvalidInputError
from boxwright_client.heif import decode_heif, is_heif
from boxwright_client.masks import Masks
from boxwright_client.wire import ChannelOrder, Picture, load_payload, rgb_pixels

FontFile = str | PathLike[str] | None
_Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_Colour = tuple[int, int, int]

# Stepping the hue by the golden ratio keeps neighbouring classes far apart in colour.
_HUE_STEP = 0.618034
_NEVER_A_CHARACTER = "\uffff"


def draw(
    picture: Picture, found: Detections, *, font: FontFile = None, channel_order: ChannelOrder = "rgb"
) -> NDArray[np.uint8]:
    """A new, upright uint8 [H,W,3] picture in `channel_order`.

    `font` is a TrueType or OpenType file. The built-in font has little more than ASCII.
    """
    pixels = _upright_rgb(picture, channel_order)
    if pixels.shape[:2] != found.image_size:
        raise InvalidInputError(
            f"the detections are of a picture of size {found.image_size}, not {pixels.shape[:2]}"
        )
    colours = [_class_colour(class_id) for class_id in found.class_ids.tolist()]
    if found.masks is not None:
        pixels = _tinted(pixels, found.masks, colours)
    canvas = Image.fromarray(pixels)
    line_width = max(2, round(sum(found.image_size) / 700))
    pen, typeface = ImageDraw.Draw(canvas), _load_font(font, 4 + 5 * line_width)
    boxes = found.boxes.round().astype(int).tolist()
    for (left, top, right, bottom), colour in zip(boxes, colours, strict=True):
        pen.rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), outline=colour, width=line_width
        )
    for row in reversed(range(len(found))):  # the best last, so that it lies on top
        text = f"{' '.join(found.labels[row].split())} {found.scores[row]:.2f}"
        _write_label(pen, typeface, text, boxes[row], colours[row], canvas.width)
    # Swapping red and blue is its own inverse.
    return rgb_pixels(np.array(canvas), channel_order)


def missing_characters(text: str, font: FontFile) -> str:
    """The characters of `text` that `font` would draw as an empty box."""
    typeface = _load_font(font, 16)
    empty_box = _render(_NEVER_A_CHARACTER, typeface)
    distinct = dict.fromkeys(character for character in text if not character.isspace())
    return "".join(character for character in distinct if _render(character, typeface) == empty_box)


def _upright_rgb(picture: Picture, channel_order: ChannelOrder) -> NDArray[np.uint8]:
    if isinstance(picture, np.ndarray):
        return rgb_pixels(picture, channel_order)
    data = load_payload(picture, channel_order).data
    if is_heif(data) and (decoded := decode_heif(data)) is not None:
        return decoded
    try:
        # OpenCV decodes as the server does, but only some of its versions turn a WebP upright.
        if data[8:12] == b"WEBP":
            return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except (OSError, cv2.error):
        pixels = None
    if pixels is None:
        raise InvalidInputError("cannot draw on this file: it is not a picture, or is damaged")
    return rgb_pixels(pixels, "bgr")


def _class_colour(class_id: int) -> _Colour:
    red, green, blue = colorsys.hsv_to_rgb((0.08 + class_id * _HUE_STEP) % 1, 0.65, 255)
    return round(red), round(green), round(blue)


def _tinted(pixels: NDArray[np.uint8], masks: Masks, colours: list[_Colour]) -> NDArray[np.uint8]:
    tinted = pixels.copy()
    for row in reversed(range(len(masks))):
        crop, left, top = masks.crop(row)
        window = np.s_[top : top + crop.shape[0], left : left + crop.shape[1]]
        blend = pixels[window] // 2 + np.array(colours[row], dtype=np.uint8) // 2
        np.copyto(tinted[window], blend, where=crop[..., None])
    return tinted


def _write_label(
    pen: ImageDraw.ImageDraw, typeface: _Font, text: str, box: list[int], colour: _Colour, picture_width: int
) -> None:
    """Above the box's top left corner, moved as needed to stay inside the picture."""
    margin = 2
    left, top, right, bottom = typeface.getbbox(text)
    width, height = right - left + 2 * margin, bottom - top + 2 * margin
    x, y = max(0, min(box[0], picture_width - width)), max(0, box[1] - height)
    pen.rectangle((x, y, x + width, y + height), fill=colour)
    pen.text((x + margin - left, y + margin - top), text, font=typeface, fill="black")


def _load_font(font: FontFile, size: int) -> _Font:
    if font is None:
        return ImageFont.load_default(size)
    try:
        return ImageFont.truetype(fspath(font), size)
    except OSError as error:
        raise InvalidInputError(f"cannot use {font} as a TrueType or OpenType font: {error}") from error


def _render(character: str, typeface: _Font) -> bytes:
    canvas = Image.new("L", (48, 48))
    ImageDraw.Draw(canvas).text((16, 16), character, font=typeface, fill=255)
    return canvas.tobytes()
