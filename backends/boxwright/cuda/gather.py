"""Launches `gather.cu`."""

from collections.abc import Iterable

import numpy as np

from boxwright.cuda.compiler import Kernel
from boxwright.cuda.dlpack import Borrowed
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import Stream
from boxwright_client.errors import BoxwrightError

_BLOCKS_A_SLOT = 32


class Gather:
    def __init__(self, stream: Stream, slots: int) -> None:
        self._stream = stream
        self._kernel = Kernel(stream, "gather", "gather", threads=256)
        self._sources = DeviceArray((slots,), np.uint64)

    def run(self, target: DeviceArray, parts: Iterable[Borrowed]) -> None:
        """Fill the target's first slots from parts that each have a batch axis."""
        sources: list[int] = []
        for part in parts:
            count = part.shape[0]
            if part.shape[1:] != target.shape[1:] or len(sources) + count > target.shape[0]:
                raise BoxwrightError(
                    f"a tensor of shape {list(part.shape)} does not fit {list(target.shape)}"
                )
            if part.gpu_index == self._stream.gpu.index:
                sources += range(part.pointer, part.pointer + count * target.slot_bytes, target.slot_bytes)
            else:  # on another GPU, or on the host because Triton's CUDA pool ran out
                self._stream.copy(target.slot(len(sources)), part.pointer, count * target.slot_bytes)
                sources += [0] * count
        if any(sources):
            self._stream.upload(self._sources.pointer, np.array(sources, np.uint64))
            self._kernel.launch((_BLOCKS_A_SLOT, len(sources)), self._sources, target, target.slot_bytes)
