"""Runs a graph on made-up inputs, to learn whether it can batch and which sizes it takes."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from boxwright.cpu.network import Arrays, open_session
from boxwright.manifest import TensorSpec
from boxwright_tools.building.graphs.shape_trace import FATAL_ONLY

_TRIAL_SIDE = 64  # for a side that varies: a multiple of every usual stride


class GraphProbe:
    """Each method takes the graph's inputs, with whole shapes as far as they are known."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = FATAL_ONLY
        try:
            self._session = open_session(model.SerializeToString())
        except Exception:  # ONNX Runtime's errors share no base. TensorRT may still take the graph.
            self._session = None

    def keeps_rows_apart(self, inputs: list[TensorSpec]) -> bool:
        """Whether the first axis is a batch axis: a row's answer must not depend on its neighbours.

        A side that varies may as well count time steps or detections, and batching those would hand one
        client another's data. What cannot be tried is taken to have no batch axis, which is always safe.
        """
        rows = {spec.name: _five_rows(spec) for spec in inputs}
        alone, among_some, among_others = (
            self._run({name: values[picked] for name, values in rows.items()})
            for picked in ([0], [1, 0, 2], [3, 0, 4])
        )
        if not (alone and among_some and among_others):
            return False
        return all(map(_same_middle_row, alone, among_some, among_others))

    def accepts(self, inputs: list[TensorSpec]) -> bool:
        """Whether the graph runs on inputs of these shapes. An open first side is tried at 1."""
        return bool(self._run({spec.name: np.zeros(_one_row(spec.shape), spec.dtype) for spec in inputs}))

    def _run(self, feed: Arrays) -> list[NDArray[Any]]:
        """No outputs if the graph refuses."""
        try:
            return list(self._session.run(None, feed, self._quiet)) if self._session else []
        except Exception:
            return []


def _same_middle_row(alone: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> bool:
    if alone.shape[:1] != (1,) or not first.shape == second.shape == (3, *alone.shape[1:]):
        return False
    return np.array_equal(first[1], second[1], equal_nan=first.dtype.kind == "f")


def _one_row(shape: tuple[int, ...]) -> list[int]:
    return [side if side != -1 else _TRIAL_SIDE if axis else 1 for axis, side in enumerate(shape)]


def _five_rows(spec: TensorSpec) -> NDArray[Any]:
    """Rows 1 and 2 differ from 3 and 4 whatever the type. Integers are 0 or 1, which are valid indices."""
    rows: NDArray[Any] = np.random.default_rng(0).random((5, *_one_row(spec.shape)[1:]), np.float32)
    rows[1:3] /= 2
    rows[3:] = 1 - rows[1:3]
    if not spec.dtype.startswith("float"):
        rows = rows.round().astype(int)
    return rows.astype(str).astype(object) if spec.dtype == "bytes" else rows.astype(spec.dtype)
