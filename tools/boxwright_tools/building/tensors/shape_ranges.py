"""TensorRT needs a range for each side of an input that varies. An export's metadata often implies one."""

import dataclasses
import re

from msgspec.structs import replace

from boxwright.manifest import Graph, ShapeRange, Tensors, TensorSpec
from boxwright_tools.building.tensors.graph_probe import GraphProbe
from boxwright_tools.repository.prepared_model import Prepared

SIZE_KEY = "imgsz"
_STRIDE_KEY = "stride"


def is_resizable_image(spec: TensorSpec) -> bool:
    return spec.shape[2:] == (-1, -1) and spec.shape[1] != -1


def at_usual_size(spec: TensorSpec, metadata: dict[str, str]) -> TensorSpec:
    """`spec` with an open height and width set to the size in the export's metadata, if it has one."""
    size = _numbers(metadata, SIZE_KEY)
    applies = is_resizable_image(spec) and len(size) == 2
    return replace(spec, shape=(*spec.shape[:2], *size)) if applies else spec


def with_shape_ranges(prepared: Prepared) -> Prepared:
    """Add the ranges that can be inferred, once `serving` is settled. Other models pass through."""
    manifest, model = prepared.manifest, prepared.manifest.model
    if not (
        isinstance(model, Tensors) and isinstance(model.network, Graph) and manifest.serving.device == "gpu"
    ):
        return prepared
    inputs = [
        replace(spec, shape=(-1, *spec.shape)) if model.network.batched else spec for spec in model.inputs
    ]
    largest = [at_usual_size(spec, model.metadata) for spec in inputs]
    smallest = largest
    if largest != inputs and (strides := _numbers(model.metadata, _STRIDE_KEY)):
        smallest = _smallest(
            GraphProbe(prepared.graphs[model.network.file]), inputs, largest, max(1, *strides)
        )
    inferred = {
        spec.name: _range(low.shape, high.shape, manifest.serving.max_batch)
        for spec, low, high in zip(inputs, smallest, largest, strict=True)
        # The engine builder itself gives a range to a batch axis, but not to any other first side.
        if -1 not in high.shape[1:] and (high != spec or (-1 in spec.shape and not model.network.batched))
    }
    builder = replace(manifest.builder, shapes=inferred | manifest.builder.shapes)
    return dataclasses.replace(prepared, manifest=replace(manifest, builder=builder))


def _smallest(
    probe: GraphProbe, inputs: list[TensorSpec], largest: list[TensorSpec], stride: int
) -> list[TensorSpec]:
    """The smallest inputs, in multiples of the stride, that the graph runs on. A TopK needs enough cells."""
    longest = max(max(high.shape[2:]) for spec, high in zip(inputs, largest, strict=True) if high != spec)
    for side in range(stride, longest, stride):
        shrunk = [
            high
            if high == spec
            else replace(high, shape=(*high.shape[:2], *(min(side, n) for n in high.shape[2:])))
            for spec, high in zip(inputs, largest, strict=True)
        ]
        if probe.accepts(shrunk):
            return shrunk
    return largest


def _range(low: tuple[int, ...], high: tuple[int, ...], max_batch: int) -> ShapeRange:
    fewest, most = (1, max_batch) if high[0] == -1 else (high[0], high[0])
    return ShapeRange((fewest, *low[1:]), (most, *high[1:]), (most, *high[1:]))


def _numbers(metadata: dict[str, str], key: str) -> tuple[int, ...]:
    """The numbers in a metadata entry such as "32" or "[640, 640]"."""
    return tuple(int(digits) for digits in re.findall(r"\d+", metadata.get(key, "")))
