"""Runs a detector's network steps with ONNX Runtime and NumPy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cpu.onnx_session import open_session
from boxwright.cpu.roi_align import roi_align
from boxwright.cpu.select import select
from boxwright.manifest import PIXELS, WINDOW, Detector, Graph, Plan, RoiAlign, Select
from boxwright.pictures import Pixels
from boxwright.selection import Selection, for_step
from boxwright_client.errors import BoxwrightError

Arrays = dict[str, NDArray[Any]]


class CpuNetwork:
    """Threads may share it."""

    def __init__(self, detector: Detector, folder: Path) -> None:
        if any(isinstance(step, Plan) for step in detector.network):
            raise BoxwrightError("a TensorRT engine cannot run on the CPU: build with --device gpu")
        self._steps = detector.network
        self._sessions = {
            step.file: open_session(folder / step.file)
            for step in detector.network
            if isinstance(step, Graph)
        }

    def run(self, pixels: Pixels, windows: NDArray[np.float32], thresholds: Sequence[Selection]) -> Arrays:
        """Every tensor that passes between the steps, by name, with a batch axis."""
        # Image by image, because a batch outgrows the caches and runs slower on a CPU.
        singles = [
            self.run_one(pixels[index], windows[index], thresholds[index]) for index in range(len(pixels))
        ]
        return {name: np.concatenate([single[name] for single in singles]) for name in singles[0]}

    def run_one(
        self, pixels: Pixels, window: Sequence[float] | NDArray[Any], thresholds: Selection
    ) -> Arrays:
        """The same for one [H,W,3] image. The tensors have a batch axis of one."""
        tensors: Arrays = {PIXELS: pixels[None], WINDOW: np.array([window], np.float32)}
        for step in self._steps:
            if isinstance(step, Select):
                tensors[step.output] = _select(step, tensors[step.candidates][0], thresholds)[None]
            elif isinstance(step, RoiAlign):
                features = [tensors[name][0] for name in step.features]
                tensors[step.output] = roi_align(step, features, tensors[step.boxes][0])[None]
            else:
                session = self._sessions[step.file]
                names = [output.name for output in session.get_outputs()]
                values = session.run(names, {port.name: tensors[port.name] for port in session.get_inputs()})
                tensors.update(zip(names, values, strict=True))
        return tensors


def _select(step: Select, candidates: NDArray[np.float32], request: Selection) -> NDArray[np.float32]:
    rows = select(candidates, for_step(step, request))
    kept = np.zeros((step.count, 6), np.float32)
    kept[: len(rows)] = candidates[rows]
    return kept
