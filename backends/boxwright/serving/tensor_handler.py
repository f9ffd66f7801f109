"""A graph or engine served unchanged: tensors in, tensors out."""

import time
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Protocol

import numpy as np

from boxwright.manifest import Manifest, Tensors
from boxwright.refusal import RefusalError
from boxwright.serving.requests import Arrays, Reply, Request
from boxwright.usage import Usage


class TensorModel(Protocol):
    def run(self, parts: Sequence[Arrays]) -> Arrays:
        """Join the parts along their first axis and run them. The outputs are valid until the next run."""

    def is_usable(self) -> bool: ...

    def close(self) -> None: ...


def open_tensor_model(manifest: Manifest, folder: Path, gpu_index: int = 0) -> TensorModel:
    if manifest.serving.device == "gpu":
        from boxwright.cuda.loading import CudaTensorModel

        return CudaTensorModel(manifest, folder, gpu_index)
    from boxwright.cpu.network import CpuTensorModel

    return CpuTensorModel(manifest, folder)


class TensorsHandler:
    replies_early = False

    def __init__(self, model: Tensors, graph: TensorModel) -> None:
        self._model = model
        self._graph = graph
        self.usage = Usage()

    def handle(self, requests: Sequence[Request], is_wanted: Callable[[], bool] | None = None) -> list[Reply]:
        parts = [dict(request.inputs) for request in requests]
        try:
            return list(self._run_together(parts))
        except RefusalError as refusal:
            return [refusal.detached()] if len(parts) == 1 else [self._run_alone(part) for part in parts]

    def unfinished(self) -> tuple[int, float]:
        return 0, 0

    def slowness(self, request: Request) -> None:
        return None

    def batch_key(self, request: Request) -> Hashable:
        """As in Triton's own batches, the shapes must agree."""
        return frozenset((name, values.shape[1:]) for name, values in request.inputs.items())

    def _run_alone(self, part: Arrays) -> Reply:
        try:
            return {name: array.copy() for name, array in self._run_together([part])[0].items()}
        except RefusalError as refusal:
            return refusal.detached()

    def _run_together(self, parts: Sequence[Arrays]) -> list[Arrays]:
        start = time.perf_counter()
        outputs = self._graph.run(parts)
        self.usage.spend("network", time.perf_counter() - start)
        if not self._model.network.batched:
            self.usage.batch_sizes.append(1)
            return [{name: np.atleast_1d(array) for name, array in outputs.items()}]
        counts = [len(next(iter(part.values()))) for part in parts]
        self.usage.batch_sizes.append(sum(counts))
        return [
            {name: array[stop - count : stop] for name, array in outputs.items()}
            for count, stop in zip(counts, accumulate(counts), strict=True)
        ]

    def release_spare_memory(self) -> None:
        pass  # the same shapes usually come again

    def is_usable(self) -> bool:
        return self._graph.is_usable()

    def close(self) -> None:
        self._graph.close()
