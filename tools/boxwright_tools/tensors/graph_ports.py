"""What an ONNX graph takes and gives."""

import onnx

from boxwright.manifest import TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.graphs.editing import all_nodes, copy_of, declared_shape
from boxwright_tools.tensors.signature import Signature

_SIZED_BY_VALUES = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


def read_signature(model: onnx.ModelProto, source: str) -> Signature:
    weights = {weight.name for weight in model.graph.initializer}
    outputs = list(model.graph.output)
    # Exporters leave shapes out, or record the number of rows that their example happened to give.
    if is_sized_by_values(model) or not all(map(_has_shape, outputs)):
        outputs = _inferred_outputs(model)
    signature = Signature(
        tuple(_spec(value, source) for value in model.graph.input if value.name not in weights),
        tuple(_spec(value, source) for value in outputs),
    )
    signature.check_servable(source)
    return signature


def is_sized_by_values(model: onnx.ModelProto) -> bool:
    """Whether some tensor's size depends on the input's values, which no trial on made-up ones settles."""
    return any(node.op_type in _SIZED_BY_VALUES for node in all_nodes(model.graph))


def _has_shape(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.HasField("shape"))


def _inferred_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Where ONNX can infer nothing, only the declared rank is believed."""
    undeclared = copy_of(model)
    del undeclared.graph.value_info[:]
    for value in filter(_has_shape, undeclared.graph.output):
        value.type.tensor_type.ClearField("shape")
    inferred = list(onnx.shape_inference.infer_shapes(undeclared, data_prop=True).graph.output)
    for value, declared in zip(inferred, model.graph.output, strict=True):
        if _has_shape(declared) and not _has_shape(value):
            value.CopyFrom(declared)
            for side in value.type.tensor_type.shape.dim:
                side.Clear()
    return inferred


def _spec(value: onnx.ValueInfoProto, source: str) -> TensorSpec:
    element = value.type.tensor_type.elem_type
    if not (element and _has_shape(value)):
        raise BoxwrightError(
            f"{value.name!r} in {source} is not a tensor of known type and rank, which Triton needs: "
            "export it with a declared shape"
        )
    is_text = element == onnx.TensorProto.STRING
    dtype = "bytes" if is_text else onnx.helper.tensor_dtype_to_np_dtype(element).name
    return TensorSpec(value.name, dtype, declared_shape(value))
