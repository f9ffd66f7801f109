"""A file's values as the 8-bit RGB that networks take: the range of deep values, and transparency."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright_client.errors import InvalidInputError

Pixels = NDArray[np.uint8]
# The values that become black and white. "auto" takes each picture's own.
ValueRange = Literal["auto"] | tuple[float, float]

# Values that span no more of their type's range than this, as 14 bits do of 16, give a dim or flat picture.
_NARROW_SHARE = 1 / 4
# "auto" leaves a picture alone whose values span this much.
_FULL_SHARE = 1 / 2
# At each end, this share of the values is taken for dead and hot pixels.
_OUTLYING_SHARE = 0.001
# What marks a pixel as unmeasured, besides NaN and its type's extremes.
_USUAL_FILLS = (0, -9999, -32767, -32768)
# Enough to judge a picture by, and to bound the memory that its floats take.
_PIXELS_AT_ONCE = 1 << 20
# A cut-out is wholly clear in at least this share of its pixels. A measured band may have less by chance.
_LEAST_CLEAR_SHARE = 0.01
_LIGHT_INK = 200


class Bands(NamedTuple):
    """A picture's values as its file holds them."""

    colour: NDArray[Any]  # [H,W,1] of grey, or [H,W,3] of RGB
    alpha: NDArray[Any] | None = None  # [H,W]: whatever the file calls so
    bits: int = 8  # of each value; its type may have more
    is_premultiplied: bool = False
    zero_is_white: bool = False
    fill: float = 0  # the file's own mark for unmeasured pixels


def parse_value_range(text: str) -> ValueRange:
    if text.strip().lower() == "auto":
        return "auto"
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise InvalidInputError(f"give auto, or LOW:HIGH with LOW below HIGH, as in 0:4095, not {text!r}")
    return low, high


def to_rgb(bands: Bands, value_range: ValueRange | None) -> Pixels:
    """The picture as [H,W,3]. Values that need a range, and are given none, raise InvalidInputError."""
    pixels = _eight_bit_colour(bands, value_range)
    pixels = ~pixels if bands.zero_is_white else pixels
    if bands.alpha is not None:
        pixels = _laid_on_background(
            pixels, _eight_bit_alpha(bands.alpha, bands.bits), bands.is_premultiplied
        )
    return np.ascontiguousarray(pixels) if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def _eight_bit_colour(bands: Bands, value_range: ValueRange | None) -> Pixels:
    colour = bands.colour
    if colour.dtype == np.uint8:
        return colour
    if isinstance(value_range, tuple):
        return _stretched(colour, *value_range)
    values = _spread_over(colour).ravel()
    low, high = _own_range(values, bands.fill)
    if colour.dtype == np.uint16:
        share = (high - low) / (1 << bands.bits)
        is_narrow = 0 < share <= _NARROW_SHARE and not _was_8_bit(values)
        if share >= _FULL_SHARE or not (is_narrow or value_range):
            return np.asarray(colour >> (bands.bits - 8), np.uint8)
    if value_range:
        return _stretched(colour, low, high if high > low else low + 1)
    kind = {"f": "floating-point", "i": "signed"}.get(colour.dtype.kind, f"{bands.bits}-bit")
    raise InvalidInputError(
        f"the image has {kind} values from {low:g} to {high:g}, and the model does not know which are "
        "black and white: build it with --value-range auto, or with --value-range LOW:HIGH"
    )


def _spread_over(picture: NDArray[Any]) -> NDArray[Any]:
    step = math.ceil(math.sqrt(picture.shape[0] * picture.shape[1] / _PIXELS_AT_ONCE))
    return picture[::step, ::step]


def _own_range(values: NDArray[Any], fill: float) -> tuple[float, float]:
    """The lowest and highest values, leaving out outliers and far-off marks for unmeasured pixels."""
    extremes = np.finfo(values.dtype) if values.dtype.kind == "f" else np.iinfo(values.dtype)
    values = values[np.isfinite(values)].astype(np.float64)
    low, high = _without_outliers(values)
    is_fill = np.isin(values, [fill, float(extremes.min), float(extremes.max), *_USUAL_FILLS])
    inner_low, inner_high = _without_outliers(values[~is_fill])
    return (
        (inner_low, inner_high) if 0 < inner_high - inner_low < _NARROW_SHARE * (high - low) else (low, high)
    )


def _without_outliers(values: NDArray[np.float64]) -> tuple[float, float]:
    if not values.size:
        return 0, 0
    low, high = np.quantile(values, [_OUTLYING_SHARE, 1 - _OUTLYING_SHARE], method="nearest").tolist()
    # On an even background, the outliers are all that there is to see.
    return (low, high) if low < high else (float(values.min()), float(values.max()))


def _was_8_bit(values: NDArray[np.uint16]) -> bool:
    """Whether an editor widened 8-bit values, by repeating or shifting. Narrowing them then loses nothing."""
    return not (values % 257).any() or not (values % 256).any()


def _stretched(values: NDArray[Any], low: float, high: float) -> Pixels:
    pixels = np.empty(values.shape, np.uint8)
    rows = max(1, _PIXELS_AT_ONCE // values.shape[1])
    for top in range(0, len(values), rows):
        part = np.nan_to_num(values[top : top + rows].astype(np.float64), nan=low).clip(low, high)
        pixels[top : top + rows] = np.rint((part - low) / (high - low) * 255)
    return pixels


def _eight_bit_alpha(alpha: NDArray[Any], bits: int) -> Pixels:
    if alpha.dtype == np.uint8:
        return alpha
    opaque = {"f": 1, "i": (1 << (bits - 1)) - 1}.get(alpha.dtype.kind, (1 << bits) - 1)
    return _stretched(alpha, 0, opaque)


def _laid_on_background(colour: Pixels, alpha: Pixels, is_premultiplied: bool) -> Pixels:
    """Lays the picture on white, or on black if it is light ink. A band misnamed alpha is ignored."""
    import cv2  # here, because Triton's models import this module, and should stay small

    some_colour, some_alpha = _spread_over(colour), _spread_over(alpha)
    if alpha.min() == 255 or not some_alpha.any():
        return colour
    visible = some_colour[some_alpha > 0]
    is_one_ink = visible.std(axis=0).max() < 1
    if not is_one_ink and not _is_cut_out(some_alpha):
        return colour
    opacity = alpha[..., None].repeat(colour.shape[2], axis=2)
    if not is_premultiplied:
        colour = np.asarray(cv2.multiply(colour, opacity, scale=1 / 255), np.uint8).reshape(colour.shape)
    if is_one_ink and visible.mean(axis=0).min() >= _LIGHT_INK:
        return colour
    return np.asarray(cv2.add(colour, ~opacity), np.uint8).reshape(colour.shape)


def _is_cut_out(alpha: Pixels) -> bool:
    """A cut-out is partly clear only at its edges, unlike the infrared or depth that files may call alpha."""
    import cv2

    visible = np.count_nonzero(alpha)
    partly_clear = ((alpha > 0) & (alpha < 255)).astype(np.uint8)
    away_from_edges = np.count_nonzero(cv2.erode(partly_clear, np.ones((5, 5), np.uint8)))
    return visible <= (1 - _LEAST_CLEAR_SHARE) * alpha.size and away_from_edges < visible / 2
