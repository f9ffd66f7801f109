"""Launches `upright.cu`."""

import math

import numpy as np

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.kernels.letterbox import Letterbox, address_of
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
        turn, width, height = region.turn, region.width, region.height
        assert turn is not None
        if self._scratch.nbytes < (nbytes := 3 * (height * width + turn.height * turn.width)):
            self._stream.synchronize()  # queued work may still read the old one
            self._scratch = DeviceArray((1, nbytes + nbytes // 2), np.uint8)
        if isinstance(picture := region.picture, DevicePicture):
            pixels = Address(address_of(picture, region)), picture.width
        else:
            unchanged = Recipe(height=height, width=width, resize="stretch")
            Letterbox(self._stream, unchanged, self._scratch).run([region])
            pixels = Address(self._scratch.pointer), width
        target = Address(self._scratch.pointer + 3 * height * width)
        blocks = math.ceil(turn.height * turn.width / self._kernel.threads)
        self._kernel.launch((blocks,), *pixels, height, width, *turn, target)
        return whole(DevicePicture(target.pointer, turn.height, turn.width))
