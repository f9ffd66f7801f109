"""Launches `select.cu`."""

from collections.abc import Sequence

import numpy as np

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.stream import Stream
from boxwright.manifest import Select
from boxwright.selection import Selection, for_step
from boxwright.workspace import Kept
from boxwright_client.contract import MOST_DETECTIONS

_THRESHOLDS = np.dtype([("score", np.float32), ("iou", np.float32), ("max_detections", np.int32)])


class _Selector:
    """The kernel reads its thresholds from host memory, so set them only once its last launch is over."""

    def __init__(self, stream: Stream, candidates: DeviceArray, nms: bool) -> None:
        slots, count, _ = candidates.shape
        self._kernel = Kernel(stream, "select", "select_detections", threads=512)
        self._thresholds = PinnedArray((slots,), _THRESHOLDS)
        self._summaries = PinnedArray((slots, 2), np.int32)
        self._thresholds.array[:] = self._summaries.array[:] = 0
        self._inputs = (candidates, count, self._thresholds, int(nms), DeviceArray((slots, count), np.uint64))

    def met_non_finite(self, images: int) -> list[int]:
        """Once the stream is idle: for each image, whether a row was left out for a NaN or an infinity."""
        flags: list[int] = self._summaries.array[:images, 1].tolist()
        return flags

    def _set(self, thresholds: Sequence[Selection]) -> None:
        self._thresholds.array[: len(thresholds)] = list(thresholds)


class FinalSelect(_Selector):
    """Writes straight to host memory, so that only the rows kept cross the bus."""

    def __init__(self, stream: Stream, candidates: DeviceArray, nms: bool) -> None:
        super().__init__(stream, candidates, nms)
        self._kept = PinnedArray((candidates.shape[0], MOST_DETECTIONS, 7), np.float32)

    def run(self, thresholds: Sequence[Selection]) -> None:
        self._set(thresholds)
        self._kernel.launch(
            (len(thresholds),), *self._inputs, self._kept, MOST_DETECTIONS, 7, self._summaries
        )

    def results(self, images: int) -> list[Kept]:
        """Once the stream is idle. The arrays are valid until the next run."""
        return [
            self._kept.array[slot, :count]
            for slot, count in enumerate(self._summaries.array[:images, 0].tolist())
        ]


class SelectStep(_Selector):
    def __init__(self, stream: Stream, step: Select, tensors: dict[str, DeviceArray]) -> None:
        candidates = tensors[step.candidates]
        super().__init__(stream, candidates, nms=True)
        self._step = step
        self._kept = tensors[step.output] = stream.zeros((candidates.shape[0], step.count, 6), np.float32)

    def set_thresholds(self, requests: Sequence[Selection]) -> None:
        self._set([for_step(self._step, request) for request in requests])

    def enqueue(self, batch: int) -> None:
        self._kernel.launch((batch,), *self._inputs, self._kept, self._step.count, 6, self._summaries)
