"""Queries on an ONNX graph, and edits that change it in place."""

import graphlib
import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from boxwright_client.errors import BoxwrightError

BATCH = "batch"
# Operators that rearrange values and change none.
MOVERS = {
    "Cast",
    "Concat",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}
QUANTISERS = {"QuantizeLinear", "DequantizeLinear"}
SHAPE_READERS = ("Shape", "Size")
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """`graph`, then the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def nodes_of(model: onnx.ModelProto, *op_types: str) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type in op_types]


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must feed. Older exports list their weights as inputs too."""
    weights = {weight.name for weight in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def reads(node: onnx.NodeProto) -> set[str]:
    """The tensors that a node uses, counting those that its bodies take from outside."""
    inner = (name for body in subgraphs(node) for child in body.node for name in reads(child))
    return {*node.input, *inner} - {""}


def producers(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in model.graph.node for name in node.output}


def descendants(model: onnx.ModelProto, sources: Iterable[str], stop_at: Sequence[str] = ()) -> set[str]:
    """`sources` and every tensor computed from them, not looking past the operators in `stop_at`."""
    found = set(sources)
    for node in model.graph.node:
        if node.op_type not in stop_at and not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output))
    return found


def after(model: onnx.ModelProto, *op_types: str) -> set[str]:
    """The results of these operators, and every tensor computed from them."""
    return descendants(model, (node.output[0] for node in nodes_of(model, *op_types)))


def activations(model: onnx.ModelProto) -> set[str]:
    """The tensors that depend on the inputs' values, and not only on shapes or constants."""
    return descendants(model, (value.name for value in model.graph.input), stop_at=SHAPE_READERS)


def preprocessing_operators(model: onnx.ModelProto, picture: str) -> set[str]:
    """The operators that the input `picture` passes through before the first convolution."""
    stem = descendants(model, [picture], stop_at=("Conv", "QLinearConv", "Shape"))
    return {node.op_type for node in model.graph.node if not stem.isdisjoint(node.output)}


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def constant_value(model: onnx.ModelProto, name: str) -> NDArray[Any] | None:
    return next((numpy_helper.to_array(c) for c in model.graph.initializer if c.name == name), None)


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """-1 is a side that varies."""
    return tuple(side.dim_value if side.dim_value > 0 else -1 for side in value.type.tensor_type.shape.dim)


def declare(name: str, dtype: str, shape: Sequence[int], batch: int | str = BATCH) -> onnx.ValueInfoProto:
    """A graph input or output. `shape` leaves out the batch axis."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, [batch, *shape])


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Assign to a repeated protobuf field; `items` may come from that field."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def keep_named(field: Any, names: Collection[str]) -> None:
    """Delete the entries of a repeated protobuf field whose names are not in `names`."""
    for index in reversed(range(len(field))):
        if field[index].name not in names:
            del field[index]


def rename(model: onnx.ModelProto, names: Mapping[str, str]) -> None:
    for graph in all_graphs(model.graph):
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for field in (graph.input, graph.output, graph.initializer, graph.value_info):
            for value in field:
                value.name = names.get(value.name, value.name)


def keep_outputs(model: onnx.ModelProto, names: Iterable[str]) -> None:
    """Make `names` the outputs, with their types left open, and drop whatever they do not need."""
    replace_all(model.graph.output, [onnx.ValueInfoProto(name=name) for name in names])
    prune(model)


def prune(model: onnx.ModelProto) -> None:
    """Drop the nodes, weights, inputs and operator sets that no output needs."""
    graph = model.graph
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed |= reads(graph.node[index])
    for field in (graph.initializer, graph.input, graph.value_info):
        keep_named(field, needed)
    domains = {"", "ai.onnx"} | {node.domain for node in all_nodes(graph)}
    replace_all(model.opset_import, [entry for entry in model.opset_import if entry.domain in domains])


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Sorts nodes into running order, moving as few as it can, since families look for the last of a kind."""
    for node in graph.node:
        for body in subgraphs(node):
            sort_nodes(body)
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [makers[name] for name in reads(node) if name in makers]
        for index, node in enumerate(graph.node)
    }
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        output = graph.node[error.args[1][0]].output[0]
        raise BoxwrightError(f"the graph is damaged: {output!r} is computed from itself") from error
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    if order != sorted(order):
        replace_all(graph.node, [graph.node[index] for index in order])
