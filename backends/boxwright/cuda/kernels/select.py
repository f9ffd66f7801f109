"""Launches `select.cu`."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import Address, DeviceArray, GrowingBuffers, PinnedArray
from boxwright.cuda.stream import CudaStream
from boxwright.manifest import CANDIDATE_COLUMNS, Select
from boxwright.selection import MOST_ROUNDS, for_step
from boxwright.workspace import Kept
from boxwright_client.contract import MOST_DETECTIONS, Parameters

_THRESHOLDS = struct.Struct("2f2i")
_KEY_BYTES = 8

_Memory = DeviceArray | PinnedArray | Address


class KeptRows(NamedTuple):
    """Where a later kernel finds each image's kept rows."""

    rows: PinnedArray  # FP32 [images, most, columns]
    most: int
    columns: int
    counts: PinnedArray  # INT32, one for each image, `count_stride` apart
    count_stride: int


class _Launcher:
    """Launches the kernel. It reads its thresholds from host memory, so never set them during a launch."""

    def __init__(self, stream: CudaStream, slots: int, nms: bool, oriented_column: int, classes: int) -> None:
        self._kernel = Kernel(stream, "select", "select_detections", threads=512)
        self._thresholds = PinnedArray((slots * _THRESHOLDS.size,), np.uint8)
        self._class_scores = PinnedArray((slots, classes), np.float32)
        self._summaries = PinnedArray((slots, 3), np.int32)
        self._thresholds.array[:] = self._summaries.array[:] = 0
        self._rules = (self._thresholds, self._class_scores, classes, int(nms), oriented_column, MOST_ROUNDS)

    def met_non_finite(self, images: int) -> list[int]:
        """Once the stream is idle: for each image, whether a row was left out for a NaN or an infinity."""
        flags: list[int] = self._summaries.array[:images, 1].tolist()
        return flags

    def _set(self, parameters: Sequence[Parameters]) -> None:
        thresholds = self._thresholds.array.data
        for slot, each in enumerate(parameters):
            values = each.score_threshold, each.iou_threshold, each.max_detections, bool(each.class_scores)
            _THRESHOLDS.pack_into(thresholds, slot * _THRESHOLDS.size, *values)
            if each.class_scores:
                scores = np.frombuffer(each.class_scores, np.float32)  # a request's prompts may be fewer
                self._class_scores.array[slot, : len(scores)] = scores

    def _launch(
        self, images: int, rows: tuple[_Memory, int, int], keys: _Memory, kept: tuple[_Memory, int, int]
    ) -> None:
        """`rows` and `kept` are each an array, with its rows an image and its columns."""
        self._kernel.launch((images,), *rows, *self._rules, keys, *kept, self._summaries)


class _Selector(_Launcher):
    """Selects among the candidates in one of a network's tensors."""

    def __init__(
        self, stream: CudaStream, rows: DeviceArray, nms: bool, oriented_column: int, classes: int
    ) -> None:
        slots, count, width = rows.shape
        super().__init__(stream, slots, nms, oriented_column, classes)
        self._rows = (rows, count, width)
        self._keys = DeviceArray((slots, count), np.uint64)


class FinalSelect(_Selector):
    """Selects a batch's detections. It writes straight to host memory, so only kept rows are copied."""

    def __init__(
        self,
        stream: CudaStream,
        candidates: DeviceArray,
        nms: bool,
        oriented_column: int = 0,
        classes: int = 0,
    ) -> None:
        super().__init__(stream, candidates, nms, oriented_column, classes)
        slots, count, width = candidates.shape
        most = min(count, MOST_DETECTIONS)
        self._kept = PinnedArray((slots, most, width + 1), np.float32)
        self._target = (self._kept, most, width + 1)
        self.kept_rows = KeptRows(*self._target, self._summaries, self._summaries.array.shape[1])

    def run(self, parameters: Sequence[Parameters]) -> None:
        self._set(parameters)
        self._launch(len(parameters), self._rows, self._keys, self._target)

    def results(self, images: int) -> list[Kept]:
        """Each image's kept rows, once the stream is idle. They are valid until the next run."""
        counts = self._summaries.array[:images, 0].tolist()
        return [self._kept.array[slot, :count] for slot, count in enumerate(counts)]

    def ran_out_of_rows(self, images: int) -> list[bool]:
        """Once the stream is idle: `selection.ran_out_of_rows` for each image."""
        return list(map(bool, self._summaries.array[:images, 2].tolist()))


class SelectStep(_Selector):
    def __init__(
        self, stream: CudaStream, step: Select, tensors: dict[str, DeviceArray], classes: int = 0
    ) -> None:
        candidates = tensors[step.candidates]
        super().__init__(stream, candidates, nms=True, oriented_column=0, classes=classes)
        self._step = step
        self._kept = stream.zeros((candidates.shape[0], step.count, CANDIDATE_COLUMNS), np.float32)
        tensors[step.output] = self._kept

    def set_thresholds(self, requests: Sequence[Parameters]) -> None:
        self._set([for_step(self._step, request) for request in requests])

    def enqueue(self, batch: int) -> None:
        self._launch(batch, self._rows, self._keys, (self._kept, self._step.count, CANDIDATE_COLUMNS))


class Suppressor(_Launcher):
    """NMS of any number of rows from the host."""

    def __init__(self, stream: CudaStream, is_oriented: bool) -> None:
        super().__init__(stream, 1, True, CANDIDATE_COLUMNS if is_oriented else 0, classes=0)
        self._stream = stream
        self._buffers = GrowingBuffers()

    def rows_to_keep(self, candidates: NDArray[np.float32], parameters: Parameters) -> NDArray[np.intp]:
        count, width = candidates.shape
        most = min(parameters.max_detections, count)
        rows = self._buffers.device("rows", candidates.nbytes)
        kept = self._buffers.pinned("kept", nbytes := most * (width + 1) * candidates.itemsize)
        keys = self._buffers.device("keys", _KEY_BYTES * count)
        self._stream.upload(rows.pointer, candidates)
        self._set([parameters])
        self._launch(1, (rows, count, width), keys, (kept, most, width + 1))
        self._stream.synchronize()
        found = kept.array[:nbytes].view(np.float32).reshape(most, width + 1)
        return np.array(found[: self._summaries.array[0, 0], CANDIDATE_COLUMNS], np.intp)


class ColumnCopier:
    """Brings only what a stage's answers need to the host. For a classifier, that is a sixth of its rows."""

    def __init__(self, stream: CudaStream) -> None:
        self._kernel = Kernel(stream, "select", "copy_columns", threads=256)

    def copy(self, candidates: DeviceArray, slots: int, columns: range, target: Address) -> None:
        _, rows, width = candidates.shape
        count = slots * rows * len(columns)
        blocks = math.ceil(count / self._kernel.threads)
        self._kernel.launch((blocks,), candidates, width, columns.start, len(columns), count, target)
