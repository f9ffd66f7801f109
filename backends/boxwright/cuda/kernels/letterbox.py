"""Launches `letterbox.cu`."""

import math
import struct
from collections.abc import Sequence

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import Stream
from boxwright.geometry import Placement
from boxwright.manifest import Recipe

_PICTURE = struct.Struct("Q6i")
# Their table is an argument of the launch, which saves a copy, and CUDA takes 4 kB of arguments.
_PICTURES_A_LAUNCH = 64
_METHODS = ("bilinear", "bicubic", "antialiased")
# Fills its whole slot with padding.
NO_PICTURE = (0, Placement(0, 0, 0, 0, 0, 0))


class Letterbox:
    def __init__(self, stream: Stream, recipe: Recipe, canvases: DeviceArray) -> None:
        self._canvases = canvases
        self._kernel = Kernel(stream, "letterbox", "letterbox", threads=256)
        self._blocks = math.ceil(recipe.height * recipe.width / self._kernel.threads)
        pad = int.from_bytes(bytes(recipe.pad), "little")
        self._settings = (recipe.height, recipe.width, _METHODS.index(recipe.interpolation), pad)

    def run(self, pictures: Sequence[tuple[int, Placement]], first_slot: int = 0) -> None:
        """Each picture is the address of packed RGB on the GPU, and where it goes."""
        for start in range(0, len(pictures), _PICTURES_A_LAUNCH):
            some = pictures[start : start + _PICTURES_A_LAUNCH]
            table = b"".join([_PICTURE.pack(pointer, *placement) for pointer, placement in some])
            table = table.ljust(_PICTURES_A_LAUNCH * _PICTURE.size, b"\0")
            self._kernel.launch(
                (self._blocks, len(some)), table, self._canvases, first_slot + start, *self._settings
            )
