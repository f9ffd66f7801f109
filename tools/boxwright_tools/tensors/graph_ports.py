"""What an ONNX graph takes and gives, and whether requests to it may share a batch."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from boxwright.cpu.session import open_session
from boxwright.manifest import TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.graphs.editing import all_nodes, copy_of, declared_shape
from boxwright_tools.tensors.signature import Signature

# The size of these operators' results depends on values, which a trial on made-up inputs may not show.
_SIZED_BY_VALUES = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
_TRIAL_SIDE = 64  # a multiple of every usual stride


def read_signature(model: onnx.ModelProto, source: str) -> Signature:
    weights = {weight.name for weight in model.graph.initializer}
    outputs = list(model.graph.output)
    # Exporters leave shapes out, or record the number of rows that their example happened to give.
    if _is_sized_by_values(model) or not all(map(_has_shape, outputs)):
        outputs = _inferred_outputs(model)
    signature = Signature(
        tuple(_spec(value, source) for value in model.graph.input if value.name not in weights),
        tuple(_spec(value, source) for value in outputs),
    )
    signature.check_servable(source)
    return signature


def keeps_rows_apart(
    model: onnx.ModelProto, signature: Signature, shapes: dict[str, tuple[int, ...]]
) -> bool:
    """Whether the first axis is a batch axis. `shapes` are the inputs' whole shapes, as far as known.

    A side that varies may as well count time steps or detections, and batching those would hand one
    client another's data. So the graph is tried: a row's answer must not depend on its neighbours.
    """
    if not signature.may_batch() or _is_sized_by_values(model):
        return False
    rows = {spec.name: _trial_rows(spec, shapes[spec.name]) for spec in signature.inputs}
    try:
        session = open_session(model.SerializeToString())
        alone, among_some, among_others = (
            session.run(None, {name: values[picked] for name, values in rows.items()})
            for picked in ([0], [1, 0, 2], [3, 0, 4])
        )
    except Exception:  # ONNX Runtime's errors share no base. What cannot be tried is safe unbatched.
        return False
    return all(map(_same_middle_row, alone, among_some, among_others))


def _is_sized_by_values(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _SIZED_BY_VALUES for node in all_nodes(model.graph))


def _has_shape(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.HasField("shape")


def _inferred_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """As declared, where ONNX can infer nothing."""
    undeclared = copy_of(model)
    del undeclared.graph.value_info[:]
    for value in filter(_has_shape, undeclared.graph.output):
        value.type.tensor_type.ClearField("shape")
    inferred = onnx.shape_inference.infer_shapes(undeclared, data_prop=True).graph.output
    return [new if _has_shape(new) else old for new, old in zip(inferred, model.graph.output, strict=True)]


def _same_middle_row(alone: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> bool:
    if alone.shape[:1] != (1,) or not first.shape == second.shape == (3, *alone.shape[1:]):
        return False
    return np.array_equal(first[1], second[1], equal_nan=first.dtype.kind == "f")


def _trial_rows(spec: TensorSpec, shape: tuple[int, ...]) -> NDArray[Any]:
    """Five rows, where 1 and 2 differ from 3 and 4 whatever the type. Small integers are valid indices."""
    sides = [_TRIAL_SIDE if side == -1 else side for side in shape[1:]]
    rows = np.random.default_rng(0).random((5, *sides), np.float32)
    rows[1:3] /= 2
    rows[3:] = 1 - rows[1:3]
    if spec.dtype == "bytes":
        return rows.round().astype(int).astype(str).astype(object)
    return (rows if spec.dtype.startswith("float") else rows.round()).astype(spec.dtype)


def _spec(value: onnx.ValueInfoProto, source: str) -> TensorSpec:
    tensor = value.type.tensor_type
    if not (tensor.elem_type and _has_shape(value)):
        raise BoxwrightError(
            f"{value.name!r} in {source} is not a tensor of known type and rank, which Triton needs: "
            "export it with a declared shape"
        )
    is_text = tensor.elem_type == onnx.TensorProto.STRING
    dtype = "bytes" if is_text else onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return TensorSpec(value.name, dtype, declared_shape(value))
