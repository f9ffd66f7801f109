"""ONNX Runtime sessions, and a detector's network steps run with them and NumPy."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from boxwright.cpu.roi_align import roi_align
from boxwright.cpu.select import select
from boxwright.manifest import PIXELS, WINDOW, Detector, Graph, Plan, RoiAlign, Select
from boxwright.selection import Selection, for_step
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels

THREADS_VARIABLE = "BOXWRIGHT_CPU_THREADS"
# Version 1.23, the last for Python 3.10, has an optimizer that crashes on an FP16 weight listed as an input.
_IS_1_23 = onnxruntime.__version__.startswith("1.23.")
_UNSAFE_OPTIMIZERS = ["FuseFp16InitializerToFp32NodeTransformer"] if _IS_1_23 else []
Arrays = dict[str, NDArray[Any]]


def open_session(graph: Path | bytes, instances: int = 1) -> onnxruntime.InferenceSession:
    """`instances` is how many such sessions share the machine's cores."""
    options = onnxruntime.SessionOptions()
    share = max(1, len(os.sched_getaffinity(0)) // instances)
    options.intra_op_num_threads = int(os.environ.get(THREADS_VARIABLE, share))
    # Threads that spin on after a run take the cores that decoding and Triton need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    source = graph if isinstance(graph, bytes) else str(graph)
    return onnxruntime.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], disabled_optimizers=_UNSAFE_OPTIMIZERS
    )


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
