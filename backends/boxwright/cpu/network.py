"""Runs networks in ONNX Runtime: a detector's steps, or a graph that is served unchanged."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from boxwright.cpu.roi_align import roi_align
from boxwright.cpu.select import select
from boxwright.graph_files import GraphFiles
from boxwright.manifest import PIXELS, PROMPTS, WINDOW, Detector, Graph, Manifest, Plan, RoiAlign, Select
from boxwright.prompts import prompts_tensor
from boxwright.refusal import RefusalError
from boxwright.selection import for_step
from boxwright.sizing import cores
from boxwright_client.contract import Parameters
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels

THREADS_VARIABLE = "BOXWRIGHT_CPU_THREADS"
# Version 1.23, the last for Python 3.10, has an optimizer that crashes on an FP16 weight listed as an input.
_IS_1_23 = onnxruntime.__version__.startswith("1.23.")
_UNSAFE_OPTIMIZERS = ["FuseFp16InitializerToFp32NodeTransformer"] if _IS_1_23 else []
Arrays = dict[str, NDArray[Any]]
_NEEDS_A_GPU = "a TensorRT engine cannot run on the CPU: build with --device gpu"
_CAUSED_BY_INPUT = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)


def open_session(graph: Path | bytes, instances: int = 1, threads: int = 0) -> onnxruntime.InferenceSession:
    """`instances` is how many such sessions share the machine's cores, unless it has so many `threads`."""
    options = onnxruntime.SessionOptions()
    share = max(1, cores() // instances)
    options.intra_op_num_threads = threads or int(os.environ.get(THREADS_VARIABLE, share))
    # Threads that spin on after a run take the cores that decoding and Triton need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    source = graph if isinstance(graph, bytes) else str(graph)
    return onnxruntime.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], disabled_optimizers=_UNSAFE_OPTIMIZERS
    )


def run_session(session: onnxruntime.InferenceSession, tensors: Arrays) -> Arrays:
    """All of the graph's outputs, by name. It takes the inputs that it needs from `tensors`."""
    names = [port.name for port in session.get_outputs()]
    values = session.run(names, {port.name: tensors[port.name] for port in session.get_inputs()})
    return dict(zip(names, values, strict=True))


class CpuNetwork:
    """Runs a detector's steps with ONNX Runtime and NumPy. Threads may share one."""

    def __init__(self, detector: Detector, folder: Path) -> None:
        if any(isinstance(step, Plan) for step in detector.network):
            raise BoxwrightError(_NEEDS_A_GPU)
        self._steps, self._prompting = detector.network, detector.prompting
        self._trial_vectors = (
            (folder / self._prompting.trial_vectors).read_bytes() if self._prompting else b""
        )
        self._sessions = {
            step.file: open_session(GraphFiles.of(folder, step).read())
            for step in detector.network
            if isinstance(step, Graph)
        }

    def run_one(
        self, pixels: Pixels, window: Sequence[float] | NDArray[Any], parameters: Parameters
    ) -> Arrays:
        """Every tensor between the steps, by name, for one [H,W,3] image. On a CPU, batches run slower."""
        tensors: Arrays = {PIXELS: pixels[None], WINDOW: np.array([window], np.float32)}
        if self._prompting:
            tensors[PROMPTS] = prompts_tensor(
                self._prompting, parameters.prompt_vectors or self._trial_vectors
            )
        for step in self._steps:
            if isinstance(step, Select):
                tensors[step.output] = _select(step, tensors[step.candidates][0], parameters)[None]
            elif isinstance(step, RoiAlign):
                features = [tensors[name][0] for name in step.features]
                tensors[step.output] = roi_align(step, features, tensors[step.boxes][0])[None]
            else:
                tensors.update(run_session(self._sessions[step.file], tensors))
        return tensors


def _select(step: Select, candidates: NDArray[np.float32], request: Parameters) -> NDArray[np.float32]:
    rows = select(candidates, for_step(step, request))
    kept = np.zeros((step.count, 6), np.float32)
    kept[: len(rows)] = candidates[rows]
    return kept


class CpuTensorModel:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        (step,) = manifest.steps
        if not isinstance(step, Graph):
            raise BoxwrightError(_NEEDS_A_GPU)
        self._session = open_session(folder / step.file, manifest.serving.instances.get("tensors", 1))
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._scalars = {port.name for port in self._session.get_inputs() if port.shape == []}

    def run(self, parts: Sequence[Arrays]) -> Arrays:
        feed = {name: _as_text(np.concatenate([part[name] for part in parts])) for name in parts[0]}
        # Triton has no scalars, so they travel with shape [1].
        feed.update({name: feed[name].reshape(()) for name in self._scalars})
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True))
        except _CAUSED_BY_INPUT as error:
            raise RefusalError("tensor", f"the graph cannot run on these inputs: {error}") from None

    def is_usable(self) -> bool:
        return True

    def close(self) -> None:
        pass


def _as_text(values: NDArray[Any]) -> NDArray[Any]:
    """Triton's BYTES are ONNX's strings, and ONNX Runtime would call `str` on a bytes object."""
    if values.dtype != object:
        return values
    try:
        return np.array([value.decode() for value in values.flat], object).reshape(values.shape)
    except UnicodeDecodeError as error:
        raise RefusalError("tensor", f"a BYTES input is not UTF-8 text: {error}") from None
