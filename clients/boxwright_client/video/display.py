"""How a stored frame is to be shown: stretched to square pixels, then turned, then mirrored."""

import math
import struct
from typing import NamedTuple

# A pixel that is said to be further than this from square is taken for a mistake.
WIDEST_PIXEL = 10
# Scaling to an even width leaves ratios such as 1280:1281, which are not worth resampling for.
_NEARLY_SQUARE = 0.01
_MATRIX = struct.Struct("=2i4x2i")


class Display(NamedTuple):
    rotation: int = 0  # degrees, anticlockwise
    mirrored: bool = False  # left to right
    pixel_aspect: float = 1.0  # a stored pixel's width over its height

    def stretched_width(self, stored_width: int) -> int:
        """As in FFmpeg, the stored height stays."""
        return max(1, round(stored_width * self.pixel_aspect))

    def shape(self, stored_height: int, stored_width: int) -> tuple[int, int]:
        width = stored_width if self.pixel_aspect == 1 else self.stretched_width(stored_width)
        return (width, stored_height) if self.rotation % 180 else (stored_height, width)


def orientation_in(matrix: bytes) -> Display:
    """From FFmpeg's display matrix, to the nearest quarter turn."""
    # Where a step right and a step down in the stored frame lead in the shown one.
    right_x, right_y, down_x, down_y = _MATRIX.unpack_from(matrix)
    mirrored = right_x * down_y < right_y * down_x
    angle = math.degrees(math.atan2(-right_y, -right_x if mirrored else right_x))
    return Display(round(angle / 90) % 4 * 90, mirrored)


def usable_aspect(stated: float) -> float:
    """A file states 0 where it does not know."""
    is_usable = 1 / WIDEST_PIXEL <= stated <= WIDEST_PIXEL and abs(stated - 1) > _NEARLY_SQUARE
    return stated if is_usable else 1.0
