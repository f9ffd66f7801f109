"""Decides which nodes of a graph compute in FP16.

FP16 starts at the uint8 pixels and at every layer, and spreads to the nodes that read their results. It stops
at nodes that could overflow. It also stops after the last layers, where boxes and angles are decoded, because
FP16 rounds a coordinate above 1024 to whole pixels. Only scores and lossless nodes stay FP16 there.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import opset_of
from boxwright_tools.building.precision.layers import LAYER_OPERATORS, Survey, layers_of

# Well under FP16's limit, because other pictures will give larger values than the few that were tried.
LARGEST_SAFE = float(np.finfo(np.float16).max) / 8
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
# A sigmoid with at least this many values holds class scores. One that holds box coordinates is smaller.
_MANY_SCORES = 16_384

# Their results grow fast with their inputs, so samples say little about their range.
_EXPLOSIVE = {"CumSum", "Exp", "Pow", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum"}
_EXPLOSIVE |= {"ReduceLogSumExp", "ReduceSumSquare"}
_LOSSLESS = {"ArgMax", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
_LOSSLESS |= {"MaxPool", "ReduceMax", "Relu", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "TopK"}
_LOSSLESS |= {"Equal", "Transpose", "Unsqueeze"}
# To these, a huge constant only means "no limit", so it can be clamped.
_BOUNDING = {"Clip", "Max", "Min", "Where"}
_INDEX_TYPES = (TensorProto.BOOL, *surgery.INDEX_TYPES)


def half_inputs(node: onnx.NodeProto, opset: int) -> list[bool]:
    """Which inputs may be FP16. Some, such as Resize's scales, are FP32 whatever the node computes in."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(node.input))]
    fixed = 1 if node.op_type == "Resize" else len(formal)  # TensorRT wants its region in FP32 too
    return [index < fixed and "tensor(float16)" in parameter.types for index, parameter in enumerate(formal)]


def out_of_range(model: onnx.ModelProto, survey: Survey) -> list[str]:
    """The names of the nodes that met values too large or too small for FP16."""
    varying = surgery.activations(model)

    def unsafe(node: onnx.NodeProto, name: str) -> bool:
        peak = survey[name].peak if name in survey else 0.0
        if name in varying:
            return not peak <= LARGEST_SAFE or (
                node.op_type in LAYER_OPERATORS and 0 < peak < _SMALLEST_NORMAL
            )
        # A bias that vanishes does no harm. An epsilon, which is a single number, does.
        is_added = node.op_type == "Add" and name in survey and math.prod(survey[name].shape) > 1
        is_bias = is_added or (node.op_type in LAYER_OPERATORS and name in node.input[2:])
        vanishes = 0 < peak < _SMALLEST_NORMAL and not is_bias
        return vanishes or (peak > LARGEST_SAFE and node.op_type not in _BOUNDING)

    nodes = (node for node in model.graph.node if not varying.isdisjoint(node.output))
    return [node.name for node in nodes if any(unsafe(node, name) for name in (*node.input, *node.output))]


def choose_half(
    model: onnx.ModelProto,
    types: Mapping[str, int],
    survey: Survey,
    keep_fp32: Collection[str],
    half_ports: Collection[str] = (),
) -> set[str]:
    """The names of the nodes to convert. `half_ports` are inputs and outputs that become FP16."""
    varying, opset = surgery.activations(model), opset_of(model)
    layers = {layer.name for layer in layers_of(model)}
    feeding_layers = _feeding_layers(model, types, layers, half_ports)
    half_tensors = {value.name for value in model.graph.input if value.name in half_ports}
    angles = _feeding_angles(model)
    chosen = set()
    for node in model.graph.node:
        if node.name in keep_fp32 or varying.isdisjoint(node.input) or not _convertible(node, types, opset):
            continue
        floats = [name for name in node.input if types.get(name) == TensorProto.FLOAT]
        if node.name in layers:
            half = bool(floats)
        elif node.op_type == "Cast" and not floats:
            half = types[node.input[0]] == TensorProto.UINT8 and node.output[0] in feeding_layers
        elif not feeding_layers.isdisjoint(node.output):
            # A divisor that was computed in FP32 may hold an epsilon, which FP16 would round to zero.
            guarded = node.op_type == "Div" and node.input[1] in varying and node.input[1] not in half_tensors
            half = not guarded and not half_tensors.isdisjoint(floats)
        else:
            half = bool(floats) and half_tensors.issuperset(floats) and _spares_boxes(node, survey, angles)
        if half:
            chosen.add(node.name)
            half_tensors.update(node.output)
    return chosen | _quantisers_of(model, chosen)


def _feeding_layers(
    model: onnx.ModelProto, types: Mapping[str, int], layers: Collection[str], half_ports: Collection[str]
) -> set[str]:
    """The tensors from which a layer's input is computed, in this graph or, past a port, in the next."""
    needed = set(half_ports)
    for node in reversed(model.graph.node):
        if node.name in layers or not needed.isdisjoint(node.output):
            # Boxes and indices only say where to look.
            values = node.input[:1] if node.op_type == "RoiAlign" else node.input
            needed.update(name for name in values if name and types.get(name) not in _INDEX_TYPES)
    return needed


def _convertible(node: onnx.NodeProto, types: Mapping[str, int], opset: int) -> bool:
    if node.domain not in ("", "ai.onnx") or surgery.subgraphs(node) or node.op_type in surgery.QUANTISERS:
        return False
    if node.op_type in {*_EXPLOSIVE, "RoiAlign"} or (
        node.op_type == "Mul" and node.input[0] == node.input[1]
    ):
        return False
    if not all(name in types for name in (*node.input, *node.output) if name):
        return False
    allowed = half_inputs(node, opset)
    operands = [
        ok for name, ok in zip(node.input, allowed, strict=True) if types.get(name) == TensorProto.FLOAT
    ]
    return node.op_type == "Cast" or (bool(operands) and operands[0] and not surgery.attribute(node, "dtype"))


def _feeding_angles(model: onnx.ModelProto) -> set[str]:
    """The tensors behind the last layers from which a sine or a cosine is computed."""
    needed: set[str] = set()
    for node in reversed(model.graph.node):
        feeds = node.op_type not in (*LAYER_OPERATORS, "Shape") and not needed.isdisjoint(node.output)
        if feeds or node.op_type in ("Sin", "Cos"):
            needed.update(node.input)
    return needed


def _spares_boxes(node: onnx.NodeProto, survey: Survey, angles: Collection[str]) -> bool:
    """Whether a node after the last layers can use FP16 without moving a box."""
    if node.op_type in ("Sigmoid", "Mul"):  # the product is that of objectness and class scores
        seen = None if node.output[0] in angles else survey.get(node.output[0])
        return seen is not None and seen.peak <= 1 and math.prod(seen.shape) >= _MANY_SCORES
    return node.op_type in _LOSSLESS


def _quantisers_of(model: onnx.ModelProto, layers: Collection[str]) -> set[str]:
    """The Q/DQ nodes in front of `layers`. They need their layer's type, or TensorRT does not fuse them."""
    read = {name for node in model.graph.node if node.name in layers for name in node.input}
    found = set()
    for node in reversed(model.graph.node):
        if node.op_type in surgery.QUANTISERS and node.output[0] in read:
            found.add(node.name)
            read.add(node.input[0])
    return found
