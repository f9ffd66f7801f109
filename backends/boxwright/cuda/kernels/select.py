"""Launches `select.cu`."""

from collections.abc import Sequence

import numpy as np

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.stream import Stream
from boxwright.manifest import Select
from boxwright.workspace import Kept
from boxwright_client.contract import MOST_DETECTIONS, Thresholds

_THRESHOLDS = np.dtype([("score", np.float32), ("iou", np.float32), ("max_detections", np.int32)])


class _Selector:
    def __init__(self, stream: Stream, candidates: DeviceArray, nms: bool) -> None:
        slots, count, _ = candidates.shape
        self._stream = stream
        self._kernel = Kernel(stream, "select", "select_detections", threads=512)
        self._thresholds = stream.zeros((slots,), _THRESHOLDS)
        self._inputs = (candidates, count, self._thresholds, int(nms), DeviceArray((slots, count), np.uint64))

    def _set(self, thresholds: Sequence[Thresholds]) -> None:
        self._stream.upload(self._thresholds.pointer, np.array(thresholds, _THRESHOLDS))


class FinalSelect(_Selector):
    """Writes straight to host memory, so that only the rows kept cross the bus."""

    def __init__(self, stream: Stream, candidates: DeviceArray, nms: bool) -> None:
        super().__init__(stream, candidates, nms)
        self._kept = PinnedArray((candidates.shape[0], MOST_DETECTIONS, 7), np.float32)
        self._counts = PinnedArray(candidates.shape[:1], np.int32)

    def run(self, thresholds: Sequence[Thresholds]) -> None:
        self._set(thresholds)
        self._kernel.launch((len(thresholds),), *self._inputs, self._kept, MOST_DETECTIONS, 7, self._counts)

    def results(self, images: int) -> list[Kept]:
        """Once the stream is idle. The arrays are valid until the next run."""
        return [
            self._kept.array[slot, :count] for slot, count in enumerate(self._counts.array[:images].tolist())
        ]


class SelectStep(_Selector):
    def __init__(self, stream: Stream, step: Select, tensors: dict[str, DeviceArray]) -> None:
        candidates = tensors[step.candidates]
        super().__init__(stream, candidates, nms=True)
        self._step = step
        self._kept = tensors[step.output] = stream.zeros((candidates.shape[0], step.count, 6), np.float32)
        self._counts = DeviceArray(candidates.shape[:1], np.int32)

    def set_thresholds(self, requests: Sequence[Thresholds]) -> None:
        self._set([self._step.thresholds(request) for request in requests])

    def enqueue(self, batch: int) -> None:
        self._kernel.launch((batch,), *self._inputs, self._kept, self._step.count, 6, self._counts)
