"""Launches `letterbox.cu`."""

import math
from collections.abc import Sequence

import numpy as np

from boxwright.cuda.compiler import Kernel
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import Stream
from boxwright.geometry import Placement
from boxwright.manifest import Recipe

_PICTURE = np.dtype([("pixels", np.uint64), ("placement", np.int32, 6)])
_METHODS = ("bilinear", "bicubic", "antialiased")
# Fills its whole slot with padding.
NO_PICTURE = (0, Placement(0, 0, 0, 0, 0, 0))


class Letterbox:
    def __init__(self, stream: Stream, recipe: Recipe, canvases: DeviceArray) -> None:
        self._stream = stream
        self._canvases = canvases
        self._kernel = Kernel(stream, "letterbox", "letterbox", threads=256)
        self._table = DeviceArray(canvases.shape[:1], _PICTURE)
        self._blocks = math.ceil(recipe.height * recipe.width / self._kernel.threads)
        pad = int.from_bytes(bytes(recipe.pad), "little")
        self._settings = (recipe.height, recipe.width, _METHODS.index(recipe.interpolation), pad)

    def run(self, pictures: Sequence[tuple[int, Placement]], first_slot: int = 0) -> None:
        """Each picture is the address of packed RGB on the GPU, and where it goes."""
        self._stream.upload(self._table.pointer, np.array(pictures, _PICTURE))
        self._kernel.launch(
            (self._blocks, len(pictures)), self._table, self._canvases, first_slot, *self._settings
        )
