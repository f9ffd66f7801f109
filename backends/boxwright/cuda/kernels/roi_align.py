"""Launches `roi_align.cu`."""

import numpy as np

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import RoiAlign

_LEVEL = np.dtype(
    [("features", np.uint64), ("size", np.int32, 2), ("stride", np.float32), ("side", np.float32)]
)


class RoiAlignStep:
    def __init__(self, stream: CudaStream, step: RoiAlign, tensors: dict[str, DeviceArray]) -> None:
        self._features = [tensors[name] for name in step.features]
        boxes, finest = tensors[step.boxes], self._features[0]
        levels = [
            (level.pointer, level.shape[1:3], stride, stride / step.canonical_stride * step.canonical_side)
            for level, stride in zip(self._features, step.strides, strict=True)
        ]
        table = DeviceArray((len(levels),), _LEVEL)
        stream.upload(table.pointer, np.array(levels, _LEVEL))
        channels = finest.shape[-1]
        pooled = tensors[step.output] = stream.zeros(
            (*boxes.shape[:2], step.size, step.size, channels), finest.dtype
        )
        self._kernel = Kernel(stream, "roi_align", f"roi_align_{finest.dtype.name}", threads=64)
        self._grid = (step.size * step.size, boxes.shape[1])
        self._arguments = (table, len(levels), boxes, pooled, channels, step.size, step.sampling_ratio)

    def enqueue(self, batch: int) -> None:
        self._kernel.launch((*self._grid, batch), *self._arguments)
