"""The tensors that a graph or an engine takes and gives, and what its exporter recorded beside it."""

from typing import NamedTuple

import onnx
from msgspec.structs import replace

from boxwright.manifest import TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import all_nodes, copy_of, declared_shape, fed_inputs
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.datasets.label_files import choose_labels, embedded_labels

# What both Triton's Python backend and NumPy can carry.
_DTYPES = frozenset(
    {"bool", "bytes", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_SIZED_BY_VALUES = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


class Signature(NamedTuple):
    """A graph's or an engine's inputs and outputs. Their shapes include any batch axis."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def may_batch(self) -> bool:
        """Whether every tensor leads with a side that varies."""
        return all(spec.shape[:1] == (-1,) for spec in self.inputs + self.outputs)

    def as_served(self, batched: bool) -> "Signature":
        """Shapes as a manifest holds them, with no batch axis."""
        first = int(batched)
        return Signature(
            *(tuple(replace(spec, shape=spec.shape[first:]) for spec in specs) for specs in self)
        )

    def check_servable(self, source: str) -> None:
        if not (self.inputs and self.outputs):
            raise BoxwrightError(f"{source} needs at least one input and one output to be served")
        for spec in self.inputs + self.outputs:
            if spec.dtype not in _DTYPES:
                raise BoxwrightError(
                    f"tensor {spec.name!r} of {source} is {spec.dtype}, which Triton's Python backend "
                    "cannot carry: export it as float32 or float16"
                )


def describe(spec: TensorSpec) -> str:
    return f"{spec.name} {spec.dtype} {list(spec.shape)}"


def read_signature(model: onnx.ModelProto, source: str) -> Signature:
    outputs = list(model.graph.output)
    # Exporters leave shapes out, or record the number of rows that their example happened to give.
    if is_sized_by_values(model) or not all(map(_has_shape, outputs)):
        outputs = _inferred_outputs(model)
    signature = Signature(
        tuple(_spec(value, source) for value in fed_inputs(model)),
        tuple(_spec(value, source) for value in outputs),
    )
    signature.check_servable(source)
    return signature


def is_sized_by_values(model: onnx.ModelProto) -> bool:
    """Whether some tensor's size depends on the input's values, so that made-up inputs cannot show it."""
    return any(node.op_type in _SIZED_BY_VALUES for node in all_nodes(model.graph))


def _has_shape(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.HasField("shape"))


def _inferred_outputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The outputs with inferred shapes. Where inference fails, only the declared rank is kept."""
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


def labels_of(metadata: dict[str, str], options: SourceOptions, count: int | None = None) -> tuple[str, ...]:
    """The labels from --labels, or else from the metadata. If both have some, their counts must match."""
    embedded = embedded_labels(metadata)
    return choose_labels(options.labels, embedded, len(embedded) if embedded else count)


def with_chosen_labels(metadata: dict[str, str], options: SourceOptions) -> dict[str, str]:
    """The metadata with --labels stored as `names`, in the form that Ultralytics writes and reads."""
    if options.labels is None:
        return metadata
    return {**metadata, "names": str(dict(enumerate(labels_of(metadata, options))))}
