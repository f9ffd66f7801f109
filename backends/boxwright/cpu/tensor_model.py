"""Runs an unchanged graph in ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from boxwright.cpu.network import open_session
from boxwright.manifest import Graph, Manifest
from boxwright.refusal import RefusalError
from boxwright_client.errors import BoxwrightError

_CAUSED_BY_INPUT = (runtime_errors.Fail, runtime_errors.InvalidArgument, runtime_errors.RuntimeException)


class CpuTensorModel:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        (step,) = manifest.steps
        if not isinstance(step, Graph):
            raise BoxwrightError("a TensorRT engine cannot run on the CPU: build with --device gpu")
        self._session = open_session(folder / step.file, manifest.serving.instances.get("tensors", 1))
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._scalars = {port.name for port in self._session.get_inputs() if port.shape == []}

    def run(self, parts: Sequence[dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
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
