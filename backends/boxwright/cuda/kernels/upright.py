"""Launches `upright.cu`."""

import math

import numpy as np

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.kernels.letterbox import FrameSource, Letterbox, LetterboxSource, source_of
from boxwright.cuda.memory import Address, DeviceArray, DevicePicture
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import Recipe
from boxwright.workspace import Region, whole


class UprightCutter:
    def __init__(self, stream: CudaStream) -> None:
        self._stream = stream
        self._kernel = Kernel(stream, "upright", "cut_upright", threads=256)
        self._scratch = DeviceArray((1,), np.uint8)

    def cut(self, region: Region) -> Region:
        """The region's oriented box, as a picture that lasts for work that is queued before the next call."""
        turn, (_, _, width, height) = region.turn, region.area
        assert turn is not None
        if self._scratch.nbytes < (nbytes := 3 * (height * width + turn.height * turn.width)):
            self._stream.synchronize()  # queued work may still read the old one
            self._scratch = DeviceArray((1, nbytes + nbytes // 2), np.uint8)
        unchanged = Recipe(height=height, width=width, resize="stretch")
        source = source_of(region, unchanged)
        if isinstance(source, FrameSource):
            Letterbox(self._stream, unchanged, self._scratch).run([source])
            source = LetterboxSource(self._scratch.pointer, width, source.placement)
        target = Address(self._scratch.pointer + 3 * height * width)
        blocks = math.ceil(turn.height * turn.width / self._kernel.threads)
        pixels = Address(source.pointer), source.row_pixels, height, width
        self._kernel.launch((blocks,), *pixels, *turn, target)
        return whole(DevicePicture(target.pointer, turn.height, turn.width))
