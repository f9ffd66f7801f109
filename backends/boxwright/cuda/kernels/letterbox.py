"""Launches `letterbox.cu`."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray, DevicePicture
from boxwright.cuda.stream import Stream
from boxwright.geometry import Placement, place
from boxwright.manifest import Recipe
from boxwright.workspace import Region

_PICTURE = struct.Struct("Q7i4x")
# Their table is an argument of the launch, which saves a copy, and CUDA takes 4 kB of arguments.
_PICTURES_A_LAUNCH = 64
_METHODS = ("bilinear", "bicubic", "antialiased", "antialiased_bicubic")


class Source(NamedTuple):
    """RGB on the GPU, and where it goes."""

    pointer: int
    row_pixels: int  # from one row to the next, which for a region is more than its width
    placement: Placement


# Fills its whole slot with padding.
NO_PICTURE = Source(0, 0, Placement(0, 0, 0, 0, 0, 0))


def source_of(region: Region, recipe: Recipe) -> Source:
    picture, (left, top, width, height) = region
    assert isinstance(picture, DevicePicture)
    return Source(
        picture.pointer + 3 * (top * picture.width + left), picture.width, place(recipe, height, width)
    )


class Letterbox:
    def __init__(self, stream: Stream, recipe: Recipe, canvases: DeviceArray) -> None:
        self._canvases = canvases
        self._kernel = Kernel(stream, "letterbox", "letterbox", threads=256)
        self._blocks = math.ceil(recipe.height * recipe.width / self._kernel.threads)
        pad = int.from_bytes(bytes(recipe.pad), "little")
        self._settings = (recipe.height, recipe.width, _METHODS.index(recipe.interpolation), pad)

    def run(self, pictures: Sequence[Source], first_slot: int = 0) -> None:
        for start in range(0, len(pictures), _PICTURES_A_LAUNCH):
            some = pictures[start : start + _PICTURES_A_LAUNCH]
            table = b"".join([_PICTURE.pack(pointer, row, *placement) for pointer, row, placement in some])
            table = table.ljust(_PICTURES_A_LAUNCH * _PICTURE.size, b"\0")
            self._kernel.launch(
                (self._blocks, len(some)), table, self._canvases, first_slot + start, *self._settings
            )
