"""A graph or engine served unchanged: tensors in, tensors out."""

import time
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import Manifest, Tensors
from boxwright.refusal import RefusalError
from boxwright.serving.jobs import Job, Reply, Tally

Arrays = dict[str, NDArray[Any]]


class TensorRunner(Protocol):
    def run(self, parts: Sequence[Arrays]) -> Arrays:
        """Join the parts along their first axis and run them. The outputs are valid until the next run."""

    def is_usable(self) -> bool: ...

    def close(self) -> None: ...


def open_runner(manifest: Manifest, folder: Path, gpu_index: int = 0) -> TensorRunner:
    if manifest.serving.device == "gpu":
        from boxwright.cuda.tensors import CudaTensorRunner

        return CudaTensorRunner(manifest, folder, gpu_index)
    from boxwright.cpu.tensors import CpuTensorRunner

    return CpuTensorRunner(manifest, folder)


class TensorsHandler:
    def __init__(self, model: Tensors, runner: TensorRunner) -> None:
        self._model = model
        self._runner = runner
        self._tally = Tally()

    def handle(self, jobs: Sequence[Job]) -> list[Reply]:
        parts = [{name: tensor.as_numpy() for name, tensor in job.inputs.items()} for job in jobs]
        try:
            # Triton batches only requests whose shapes agree.
            return list(self._run_together(parts))
        except RefusalError as refusal:
            return [refusal.detached()] if len(parts) == 1 else [self._run_alone(part) for part in parts]

    def _run_alone(self, part: Arrays) -> Reply:
        try:
            return {name: array.copy() for name, array in self._run_together([part])[0].items()}
        except RefusalError as refusal:
            return refusal.detached()

    def _run_together(self, parts: Sequence[Arrays]) -> list[Arrays]:
        start = time.perf_counter()
        outputs = self._runner.run(parts)
        seconds = self._tally.stage_seconds
        seconds["network"] = seconds.get("network", 0) + time.perf_counter() - start
        if not self._model.network.batched:
            self._tally.batch_sizes.append(1)
            return [{name: np.atleast_1d(array) for name, array in outputs.items()}]
        counts = [len(next(iter(part.values()))) for part in parts]
        self._tally.batch_sizes.append(sum(counts))
        return [
            {name: array[stop - count : stop] for name, array in outputs.items()}
            for count, stop in zip(counts, accumulate(counts), strict=True)
        ]

    def warm_up(self) -> None:
        pass  # Made-up values could be invalid for an arbitrary graph.

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        return tally

    def is_usable(self) -> bool:
        return self._runner.is_usable()

    def close(self) -> None:
        self._runner.close()
