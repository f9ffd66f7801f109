"""Where a graph's outputs come from: straight from its layers, or through quantisation."""

from collections.abc import Collection, Iterator

import onnx

from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import PICK, GraphBuilder

_LAYER_ENDS = {"Conv", "Sigmoid", "Softmax"}


def is_undecoded(model: onnx.ModelProto) -> bool:
    """Whether the outputs come straight from the last layers, so that no grid or anchors were applied."""
    origins = last_operators(model)
    return bool(origins) and origins <= _LAYER_ENDS


def last_operators(model: onnx.ModelProto, only: str | None = None) -> set[str]:
    """The operators that compute the outputs, not counting those that only move or quantise values."""
    outputs = [only] if only else [output.name for output in model.graph.output]
    return {node.op_type for node in _origins(model, outputs, surgery.MOVERS | surgery.QUANTISERS)}


def quantisation_step(model: onnx.ModelProto, output: str) -> float:
    """The gap between the values that an output can hold; 0 if any of it is not quantised."""
    steps = []
    for node in _origins(model, [output], surgery.MOVERS):
        scale = surgery.constant_value(model, node.input[1]) if node.op_type == "DequantizeLinear" else None
        steps.append(0.0 if scale is None else float(scale.max()))
    return min(steps, default=0.0)


def dequantise_outputs(model: onnx.ModelProto) -> None:
    """Make the outputs that are quantised integers give the values that they stand for."""
    producers, builder = surgery.producers(model), GraphBuilder(model, PICK)
    for output in model.graph.output:
        node = producers.get(output.name)
        if node is not None and node.op_type == "QuantizeLinear":
            node.output[0] = f"{output.name}/quantised"
            axis = {entry.name: entry.i for entry in node.attribute if entry.name == "axis"}
            builder.op("DequantizeLinear", node.output[0], *node.input[1:], output=output.name, **axis)
            output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT


def _origins(model: onnx.ModelProto, tensors: list[str], past: Collection[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that compute `tensors`, looking back past the operators in `past`."""
    producers, waiting, seen = surgery.producers(model), list(tensors), set()
    while waiting:
        name = waiting.pop()
        node = None if name in seen else producers.get(name)
        seen.add(name)
        if node is None:
            continue
        if node.op_type in past:
            waiting += node.input if node.op_type == "Concat" else node.input[:1]
        else:
            yield node
