"""Puts Q/DQ pairs in front of layers, in the form that TensorRT takes: symmetric, with weights by channel."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import opset_of
from boxwright_tools.building.graphs.onnx_file import with_opset
from boxwright_tools.building.precision.layers import LAYER_OPERATORS, layers_of

# The first versions that have FP16 scales and FP8.
_OPSET, _IR_VERSION = 19, 9
_INT8_LARGEST, _FP8_LARGEST = 127, 448
# A scale has to survive its conversion to FP16.
_SMALLEST_SCALE = float(np.finfo(np.float16).smallest_subnormal)
# Narrower layers gain nothing on tensor cores, and include the sensitive first layer and box decoding.
_FEWEST_CHANNELS = 16

_QUANTISER_OPTIONS = {
    "ActivationSymmetric": True,
    "WeightSymmetric": True,
    "AddQDQPairToWeight": True,
    "QuantizeBias": False,
    "OpTypesToExcludeOutputQuantization": list(LAYER_OPERATORS),
    "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
}


def with_recent_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if opset_of(model) >= _OPSET:
        return model
    refusal = f"quantising needs opset {_OPSET}, and this graph does not convert ({{}})"
    model = with_opset(model, _OPSET, f"{refusal}: export it with that opset")
    model.ir_version = max(model.ir_version, _IR_VERSION)
    return model


def quantisable(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The layers with constant weights and enough channels. Attention's products stay in FP16."""
    shapes = {w.name: w.dims for w in model.graph.initializer if w.data_type == TensorProto.FLOAT}
    return [
        layer
        for layer in layers_of(model)
        if len(shape := shapes.get(layer.input[1], ())) in (2, 4) and min(shape[:2]) >= _FEWEST_CHANNELS
        if layer.op_type != "MatMul" or len(shape) == 2
    ]


def quantised(
    model: onnx.ModelProto, layers: Collection[str], limits: Mapping[str, float], fp8: bool
) -> onnx.ModelProto:
    """A copy with the named layers quantised. `limits` holds the largest magnitude of each one's input."""
    isolated, sources = _with_own_inputs(model, layers)
    if not sources:
        return model
    bounds = {alias: np.array(limits[source], np.float32) for alias, source in sources.items()}
    ranges = TensorsData(CalibrationMethod.MinMax, {name: (-np.array(b), b) for name, b in bounds.items()})
    quantiser = QDQQuantizer(
        model=isolated,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=ranges,
        nodes_to_quantize=list(layers),
        nodes_to_exclude=[],
        op_types_to_quantize=list(LAYER_OPERATORS),
        extra_options=dict(_QUANTISER_OPTIONS),
    )
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    result: onnx.ModelProto = quantiser.model.model
    surgery.replace_all(result.graph.node, [n for n in result.graph.node if n.output[0] not in sources])
    del result.graph.value_info[:]
    surgery.rename(result, sources)
    _finish_scales(result, fp8)
    return result


def _with_own_inputs(
    model: onnx.ModelProto, layers: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy where `layers` read aliases, and each alias's source. Other readers then stay unquantised."""
    copy = surgery.copy_of(model)
    sources = {}
    for node in copy.graph.node:
        if node.name in layers:
            alias = f"{node.input[0]}/for_layers"
            sources[alias], node.input[0] = node.input[0], alias
    for alias, source in sources.items():
        copy.graph.node.append(helper.make_node("Identity", [source], [alias], alias))
        copy.graph.value_info.append(helper.make_tensor_value_info(alias, TensorProto.FLOAT, None))
    return copy, sources


def _finish_scales(model: onnx.ModelProto, fp8: bool) -> None:
    """Keeps scales large enough for FP16. For FP8, also rescales the INT8 pairs and retypes their zeros."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    pairs = {tuple(node.input[1:]) for node in model.graph.node if node.op_type == "QuantizeLinear"}
    for scale_name, zero_name in pairs:
        scale = numpy_helper.to_array(weights[scale_name]) * (_INT8_LARGEST / _FP8_LARGEST if fp8 else 1)
        scale = np.asarray(np.maximum(scale, _SMALLEST_SCALE), np.float32)
        weights[scale_name].CopyFrom(numpy_helper.from_array(scale, scale_name))
        if fp8:
            zero = helper.make_tensor(
                zero_name, TensorProto.FLOAT8E4M3FN, scale.shape, bytes(scale.size), True
            )
            weights[zero_name].CopyFrom(zero)
