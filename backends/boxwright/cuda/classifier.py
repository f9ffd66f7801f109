"""A second stage's network, on its detector's stream."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.engines.network import CudaNetwork, Engines
from boxwright.cuda.kernels.letterbox import Letterbox, source_of
from boxwright.cuda.kernels.select import BestRow
from boxwright.cuda.memory import Address, GrowingBuffers
from boxwright.cuda.stream import Stream
from boxwright.manifest import CANDIDATE_COLUMNS, CANDIDATES, PIXELS, Detector
from boxwright.workspace import Region

_ROW_BYTES = 4 * CANDIDATE_COLUMNS


class CudaClassifier:
    def __init__(self, stream: Stream, classifier: Detector, engines: Engines, sizes: Sequence[int]) -> None:
        self._recipe, self._slots = classifier.recipe, sizes[-1]
        tensors = {PIXELS: stream.zeros((self._slots, *classifier.pixels.shape), classifier.pixels.dtype)}
        self._network = CudaNetwork(stream, classifier, engines, sizes, tensors)
        self._letterbox = Letterbox(stream, classifier.recipe, tensors[PIXELS])
        self._best = BestRow(stream, tensors[CANDIDATES])
        self._buffers = GrowingBuffers()

    def queue(self, regions: Sequence[Region]) -> NDArray[np.float32]:
        """Once the stream is idle, the array has each region's best candidate."""
        best = self._buffers.pinned("best", len(regions) * _ROW_BYTES)
        for start in range(0, len(regions), self._slots):
            some = regions[start : start + self._slots]
            self._letterbox.run([source_of(region, self._recipe) for region in some])
            self._network.replay(len(some))
            self._best.run(len(some), Address(best.pointer + start * _ROW_BYTES))
        return np.ndarray((len(regions), CANDIDATE_COLUMNS), np.float32, best.array.data)
