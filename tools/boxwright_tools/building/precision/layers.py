"""Which tensors and nodes of a graph matter to its precision."""

import math
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import onnx
from onnx import TensorProto

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import HEAD

# The operators that do a network's work, called its layers here.
LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# Some exports turn centres into corners with a 4x4 product, which is box decoding and no layer.
_BOX_MATRIX_SIZE = 16


class TensorSummary(NamedTuple):
    """An FP32 tensor as it was on some sample inputs."""

    peak: float  # its largest magnitude
    shape: tuple[int, ...]


Survey = Mapping[str, TensorSummary]


def name_nodes(model: onnx.ModelProto, stem: str, taken: set[str]) -> None:
    """Renames each node whose name is empty or in `taken`, and adds all names to `taken`."""
    for index, node in enumerate(model.graph.node):
        while not node.name or node.name in taken:
            node.name = f"{stem}/{node.name or node.op_type}_{index}"
        taken.add(node.name)


def element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Tensors whose type cannot be inferred are left out."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    return {name: element for name, element in types.items() if element != TensorProto.UNDEFINED}


def layers_of(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    varying = surgery.activations(model)
    small = {weight.name for weight in model.graph.initializer if math.prod(weight.dims) <= _BOX_MATRIX_SIZE}
    return [
        node
        for node in model.graph.node
        if node.op_type in LAYER_OPERATORS
        and not varying.isdisjoint(node.input)
        and not node.name.startswith(HEAD)
        and not (node.op_type == "MatMul" and node.input[1] in small)
    ]


def multiplications(layer: onnx.NodeProto, survey: Survey) -> int:
    source, weight, result = (survey[name].shape for name in (*layer.input[:2], layer.output[0]))
    if layer.op_type == "Conv":
        return math.prod(result) * math.prod(weight[1:])
    if layer.op_type == "ConvTranspose":
        return math.prod(source) * math.prod(weight[1:])
    return math.prod(result) * source[0 if surgery.attribute(layer, "transA") else -1]


def names_like(pattern: str, graphs: Iterable[onnx.ModelProto]) -> set[str]:
    names = (node.name for graph in graphs for node in graph.graph.node)
    return {name for name in names if name == pattern or fnmatchcase(name, pattern)}


def matching(patterns: Iterable[str], graphs: Collection[onnx.ModelProto], flag: str) -> frozenset[str]:
    """The names of the nodes that match the patterns of `flag`. Raises for a pattern that matches none."""
    nodes = [node for graph in graphs for node in graph.graph.node]
    found: set[str] = set()
    for pattern in patterns:
        if not (names := names_like(pattern, graphs)):
            example = next((node.name for node in nodes if node.op_type in LAYER_OPERATORS), nodes[0].name)
            raise BoxwrightError(f"{flag} {pattern!r} matches no layer; their names are like {example!r}")
        found |= names
    return frozenset(found)
