"""Reads an ONNX file, and brings it into the one form that the rewrites expect."""

from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from boxwright.manifest import Precision
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import OLDEST_OPSET, opset_of
from boxwright_tools.console import log

GRAPH_FILE = "model.onnx"  # the name in a repository of a model's only graph
# From this version on, weights need not be listed among the inputs.
_WEIGHTS_APART_IR = 4
_INTEGER_OPERATORS = {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}
_FP8_TYPES = {TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2}


def load_onnx(path: Path) -> onnx.ModelProto:
    """The graph as it was saved, with any external weights read in and its nodes in running order."""
    damaged = f"{path} is not an ONNX file, or is cut short; export or copy it again"
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise BoxwrightError(damaged) from error
    if not (model.graph.output and model.opset_import):
        raise BoxwrightError(damaged)
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise BoxwrightError(
            f"{path} needs its weight file, whole and in the same folder: {cause}"
        ) from error
    if sum(len(weight.raw_data) for weight in model.graph.initializer) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise BoxwrightError(f"{path} has more than 2 GiB of weights, which is the most that can be served")
    surgery.sort_nodes(model.graph)
    return model


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def stored_precision(model: onnx.ModelProto) -> Precision:
    types = {weight.data_type for weight in model.graph.initializer}
    if types & _FP8_TYPES:
        return "fp8"
    if any(node.op_type in _INTEGER_OPERATORS for node in surgery.all_nodes(model.graph)):
        return "int8"
    return "fp16" if TensorProto.FLOAT16 in types else "fp32"


def normalised(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with no functions, constants as weights, FP16 widened to FP32, and no recorded inner shapes.

    Recorded shapes go because they hold the export's batch size, and are often wrong besides.
    """
    model = onnx.inliner.inline_local_functions(model) if model.functions else surgery.copy_of(model)
    if (opset := opset_of(model)) < OLDEST_OPSET:
        refusal = f"opset {opset} is too old to convert; export again with opset {OLDEST_OPSET} or later"
        model = with_opset(model, OLDEST_OPSET, refusal)
    model.ir_version = max(model.ir_version, _WEIGHTS_APART_IR)
    graph = model.graph
    _hoist_constants(graph)
    surgery.replace_all(graph.input, surgery.fed_inputs(model))
    for inner in surgery.all_graphs(graph):
        del inner.value_info[:]
        widen(inner)
    return model


def report_widening(model: onnx.ModelProto) -> None:
    if stored_precision(model) == "fp16":
        log.print("Widened the FP16 export to FP32; --precision decides how it is served.")


def with_opset(model: onnx.ModelProto, opset: int, refusal: str) -> onnx.ModelProto:
    """`refusal` is the error's message if the graph does not convert. {} in it stands for the cause."""
    try:
        return onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise BoxwrightError(refusal.format(error)) from error


def _hoist_constants(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and not node.output:  # as ONNX GraphSurgeon leaves behind
            del graph.node[index]
        elif node.op_type == "Constant" and (value := surgery.attribute(node, "value")) is not None:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def widen(graph: onnx.GraphProto) -> None:
    attributes = [entry for node in graph.node for entry in node.attribute]
    for tensor in (*graph.initializer, *(entry.t for entry in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            widened = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(widened, tensor.name))
    for entry in attributes:
        if entry.name in ("to", "dtype", "output_dtype") and entry.i == TensorProto.FLOAT16:
            entry.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
