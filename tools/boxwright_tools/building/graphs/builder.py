"""Writes ONNX nodes in the form that a given opset wants."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

# Nodes under these two prefixes stay in FP32 when the precision is reduced.
FRONT = "boxwright/front/"
HEAD = "boxwright/head/"
# Nodes that only pick or move values, and so follow the precision of the network.
PICK = "boxwright/pick/"

OLDEST_OPSET = 11
_NEW_GRAPH_OPSET, _NEW_GRAPH_IR_VERSION = 17, 8
_REDUCE_AXES_BECOME_INPUT = 18

Operand = str | np.ndarray[Any, Any] | float


class GraphBuilder:
    """Appends nodes to a model. Tensors are passed around by name; arrays and floats become constants."""

    def __init__(self, model: onnx.ModelProto, prefix: str) -> None:
        self.model = model
        self.prefix = prefix
        self._numbers = itertools.count()
        self._taken = {node.name for node in model.graph.node} | {c.name for c in model.graph.initializer}

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self._fresh("constant")
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def op(self, op_type: str, *operands: Operand, output: str | None = None, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        inputs = [self._tensor(operand) for operand in operands]
        name = self._fresh(op_type)
        self.model.graph.node.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def cast(self, tensor: str, to: int = onnx.TensorProto.FLOAT) -> str:
        return self.op("Cast", tensor, to=to)

    def concat(self, tensors: Sequence[str], axis: int) -> str:
        return tensors[0] if len(tensors) == 1 else self.op("Concat", *tensors, axis=axis)

    def reshape(self, tensor: str, *shape: int) -> str:
        """A side of 0 keeps the input's, which is how the batch axis stays dynamic."""
        return self.op("Reshape", tensor, self.integers(*shape))

    def slice(self, tensor: str, axis: int, start: int, stop: int) -> str:
        return self.op("Slice", tensor, self.integers(start), self.integers(stop), self.integers(axis))

    def transpose(self, tensor: str, *order: int) -> str:
        return self.op("Transpose", tensor, perm=order)

    def top_k(self, tensor: str, count: int, axis: int) -> tuple[str, str]:
        """The largest values, largest first, and their places."""
        values = self.op("TopK", tensor, self.integers(count), axis=axis)
        self.model.graph.node[-1].output.append(f"{values}/places")
        return values, f"{values}/places"

    def reduce_max(self, tensor: str, axis: int) -> str:
        return self.reduce("ReduceMax", tensor, axis)

    def reduce(self, op_type: str, tensor: str, axis: int) -> str:
        """The axis is kept, with a side of 1."""
        if opset_of(self.model) >= _REDUCE_AXES_BECOME_INPUT:
            return self.op(op_type, tensor, self.integers(axis))
        return self.op(op_type, tensor, axes=[axis])

    def _tensor(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        return self.constant(operand, operand.dtype if isinstance(operand, np.ndarray) else np.float32)

    def _fresh(self, stem: str) -> str:
        names = (f"{self.prefix}{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)


def opset_of(model: onnx.ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def empty_model(
    name: str, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto] = ()
) -> onnx.ModelProto:
    graph, opset = helper.make_graph([], name, inputs, outputs), helper.make_opsetid("", _NEW_GRAPH_OPSET)
    return helper.make_model(graph, opset_imports=[opset], ir_version=_NEW_GRAPH_IR_VERSION)
