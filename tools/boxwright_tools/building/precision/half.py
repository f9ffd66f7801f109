"""Rewrites chosen nodes of a graph to FP16, with casts wherever the two types meet."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import opset_of
from boxwright_tools.building.graphs.onnx_file import widen
from boxwright_tools.building.precision.half_policy import half_inputs

_LARGEST = float(np.finfo(np.float16).max)
_AS_GOOD_AS_MINUS_INFINITY = -1e30
_MASKED_LOGIT = -4096.0  # still nothing after a softmax, and well within FP16's range
_ON_THE_WAY_TO_SOFTMAX = {"Add", "Cast", "Expand", "Identity", "Mul", "Reshape", "Shape", "Slice", "Softmax"}
_ON_THE_WAY_TO_SOFTMAX |= {"Tile", "Transpose", "Unsqueeze", "Where"}


def to_half(
    model: onnx.ModelProto,
    types: Mapping[str, int],
    chosen: Collection[str],
    half_ports: Collection[str] = (),
) -> onnx.ModelProto:
    """A copy in which the `chosen` nodes are FP16. Of its ports, only `half_ports` change type."""
    result = surgery.copy_of(model)
    graph, opset = result.graph, opset_of(model)
    del graph.node[:], graph.value_info[:]
    twins = _Twins(graph, half_ports)
    for original in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if node.name in chosen:
            for index, allowed in enumerate(half_inputs(node, opset)):
                if types.get(node.input[index]) == TensorProto.FLOAT:
                    node.input[index] = twins.get(node.input[index], half=allowed)
            floats = {name for name in node.output if types.get(name) == TensorProto.FLOAT}
            node.output[:] = [twins.made_in_half(name) if name in floats else name for name in node.output]
            _retype_cast(node)
        else:
            for name in sorted(surgery.reads(node)):
                twins.get(name, half=False)
        graph.node.append(node)
    for output in graph.output:
        twins.get(output.name, half=output.name in half_ports)
    _retype_ports(result, half_ports)
    _drop_unread_weights(graph)
    return result


def constants_for(converted: onnx.ModelProto, shape: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of a `Shape`'s file, with its constants in the types in which a converted graph reads them."""
    result = surgery.copy_of(shape)
    read = {weight.name for weight in converted.graph.initializer}
    result.graph.initializer.extend(
        _half_weight(weight) for weight in shape.graph.initializer if _twin(weight.name) in read
    )
    surgery.keep_named(result.graph.initializer, read)
    return result


def soften_attention_masks(model: onnx.ModelProto) -> None:
    """Replaces FP32's lowest value in attention masks with one that fits FP16, so attention can use FP16."""
    outputs = {output.name for output in model.graph.output}
    for weight in model.graph.initializer:
        if weight.data_type != TensorProto.FLOAT:
            continue
        values = numpy_helper.to_array(weight)
        if (masked := values < _AS_GOOD_AS_MINUS_INFINITY).any():
            reached = surgery.descendants(model, [weight.name], stop_at=("Shape", "Softmax"))
            readers = {node.op_type for node in model.graph.node if reached & surgery.reads(node)}
            if readers <= _ON_THE_WAY_TO_SOFTMAX and reached.isdisjoint(outputs):
                softened = np.where(masked, _MASKED_LOGIT, values).astype(np.float32)
                weight.CopyFrom(numpy_helper.from_array(softened, weight.name))


def emulated(model: onnx.ModelProto, types: Mapping[str, int]) -> onnx.ModelProto:
    """An FP32 copy that rounds every FP16 tensor as FP16 would.

    On a CPU, ONNX Runtime computes runs of FP16 nodes in FP32, which hides both rounding and overflow.
    """
    result = surgery.copy_of(model)
    graph = result.graph
    widen(graph)
    widened = list(graph.node)
    del graph.node[:]
    for original in widened:
        graph.node.append(original)
        node = graph.node[-1]
        for index, name in enumerate(original.output):
            if types.get(name) == TensorProto.FLOAT16:
                node.output[index] = f"{name}/exact"
                graph.node.append(_cast(f"{name}/exact", f"{name}/rounded", TensorProto.FLOAT16))
                graph.node.append(_cast(f"{name}/rounded", name, TensorProto.FLOAT))
    return result


class _Twins:
    """Each FP32 tensor keeps its name and may have an FP16 twin. One is cast from the other on demand."""

    def __init__(self, graph: onnx.GraphProto, half_ports: Collection[str]) -> None:
        self._graph = graph
        self._weights = {weight.name: weight for weight in graph.initializer}
        self._have_twin = {value.name for value in graph.input if value.name in half_ports}
        self._twin_only = set(self._have_twin)

    def made_in_half(self, name: str) -> str:
        self._have_twin.add(name)
        self._twin_only.add(name)
        return _twin(name)

    def get(self, name: str, half: bool) -> str:
        if half and name not in self._have_twin:
            self._have_twin.add(name)
            if name in self._weights:
                self._graph.initializer.append(_half_weight(self._weights[name]))
            else:
                self._graph.node.append(_cast(name, _twin(name), TensorProto.FLOAT16))
        elif not half and name in self._twin_only:
            self._twin_only.remove(name)
            self._graph.node.append(_cast(_twin(name), name, TensorProto.FLOAT))
        return _twin(name) if half else name


def _twin(name: str) -> str:
    return f"{name}/as_fp16"


def _half_weight(weight: TensorProto) -> TensorProto:
    values = np.clip(numpy_helper.to_array(weight), -_LARGEST, _LARGEST)
    return numpy_helper.from_array(np.asarray(values, "f2"), _twin(weight.name))


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [result], f"boxwright/cast/{source}>{result}", to=to)


def _retype_cast(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.FLOAT16


def _retype_ports(model: onnx.ModelProto, half_ports: Collection[str]) -> None:
    """Makes the FP16 twins the graph's inputs and outputs, under the original names."""
    ports = {
        value.name: value for value in (*model.graph.input, *model.graph.output) if value.name in half_ports
    }
    surgery.rename(model, {name: f"{name}/as_fp32" for name in ports} | {_twin(name): name for name in ports})
    for name, value in ports.items():
        value.name = name
        value.type.tensor_type.elem_type = TensorProto.FLOAT16


def _drop_unread_weights(graph: onnx.GraphProto) -> None:
    """Unlike `surgery.prune`, this keeps unread inputs, which clients may still send."""
    read = {name for node in graph.node for name in surgery.reads(node)} | {out.name for out in graph.output}
    surgery.keep_named(graph.initializer, read)
