"""TensorRT needs a range for each side of an input that varies. An export's metadata often implies one."""

import dataclasses
import re

from msgspec.structs import replace

from boxwright.manifest import Graph, ShapeRange, Tensors
from boxwright_tools.prepared import Prepared

SIZE_KEY = "imgsz"
_STRIDE_KEY = "stride"


def is_resizable_image(shape: tuple[int, ...]) -> bool:
    return shape[2:] == (-1, -1) and shape[1] != -1


def at_usual_size(shape: tuple[int, ...], metadata: dict[str, str]) -> tuple[int, ...]:
    """A whole shape, with the export's height and width where it is that of an image of any size."""
    size = _numbers(metadata, SIZE_KEY)
    return (*shape[:2], *size) if is_resizable_image(shape) and len(size) == 2 else shape


def with_shape_ranges(prepared: Prepared) -> Prepared:
    """Add the ranges that can be inferred, once `serving` is settled. Other models pass through."""
    manifest, model = prepared.manifest, prepared.manifest.model
    if not (isinstance(model, Tensors) and isinstance(model.network, Graph)):
        return prepared
    shapes = {spec.name: (-1, *spec.shape) if model.network.batched else spec.shape for spec in model.inputs}
    inferred = {
        name: _image_range(shape, model.metadata, manifest.serving.max_batch)
        for name, shape in shapes.items()
        if len(shape) == 4 and -1 in shape and -1 not in at_usual_size(shape, model.metadata)[1:]
        # The engine builder itself gives a range to a batch axis.
        if is_resizable_image(shape) or not model.network.batched
    }
    builder = replace(manifest.builder, shapes=inferred | manifest.builder.shapes)
    return dataclasses.replace(prepared, manifest=replace(manifest, builder=builder))


def _image_range(shape: tuple[int, ...], metadata: dict[str, str], max_batch: int) -> ShapeRange:
    batch, channels, *size = at_usual_size(shape, metadata)
    fewest, most = (1, max_batch) if batch == -1 else (batch, batch)
    # To a resizable export, Ultralytics' client sends any multiple of the stride up to the export's size.
    strides = _numbers(metadata, _STRIDE_KEY) if is_resizable_image(shape) else ()
    least = [min(side, max(strides, default=side)) for side in size]
    return ShapeRange((fewest, channels, *least), (most, channels, *size), (most, channels, *size))


def _numbers(metadata: dict[str, str], key: str) -> tuple[int, ...]:
    """Of an entry such as "32" or "[640, 640]"."""
    return tuple(int(digits) for digits in re.findall(r"\d+", metadata.get(key, "")))
