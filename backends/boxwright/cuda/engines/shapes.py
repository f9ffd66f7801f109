"""The input shapes that an engine is built to accept."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from boxwright.manifest import BuilderOptions, ShapeRange
from boxwright_client.errors import BoxwrightError

if TYPE_CHECKING:
    import onnx


def shape_ranges(
    shapes: Mapping[str, tuple[int, ...]], max_batch: int, options: BuilderOptions
) -> dict[str, ShapeRange]:
    """`shape_range` for all of a graph's inputs."""
    if unknown := options.shapes.keys() - shapes.keys():
        raise BoxwrightError(
            f"--shape names {min(unknown)!r}, but the graph's inputs are {', '.join(shapes)}"
        )
    return {name: shape_range(name, shape, max_batch, options) for name, shape in shapes.items()}


def batch_ranges(shapes: Mapping[str, tuple[int, ...]], smallest: int, largest: int) -> dict[str, ShapeRange]:
    """For the inputs of a graph in which only the batch varies. The largest batch is the usual one."""
    return {
        name: ShapeRange(*((batch, *shape[1:]) for batch in (smallest, largest, largest)))
        for name, shape in shapes.items()
    }


def shape_range(name: str, shape: tuple[int, ...], max_batch: int, options: BuilderOptions) -> ShapeRange:
    """The shapes that an engine accepts for an input whose declared `shape` has -1 where a side varies."""
    if given := options.shapes.get(name):
        _check_range(name, shape, given)
        return given
    if -1 not in shape:
        return ShapeRange(shape, shape, shape)
    if -1 in shape[1:] or not max_batch:
        raise BoxwrightError(
            f"input {name!r} has the shape {list(shape)}, and TensorRT needs a range for each -1: build with "
            f"--shape {name}=SMALLEST:USUAL:LARGEST, each a whole shape such as 1x3x640x640"
        )
    usual = min(options.usual_batch or max_batch, max_batch)
    return ShapeRange((1, *shape[1:]), (usual, *shape[1:]), (max_batch, *shape[1:]))


def made_up_inputs(
    graph: "onnx.ModelProto", max_batch: int, options: BuilderOptions, batch: int = 1
) -> dict[str, NDArray[Any]]:
    """Noise of the usual shapes, with a first axis as near to `batch` as the engine takes."""
    from onnx.helper import tensor_dtype_to_np_dtype  # here, because a warm start has no use for it

    random, inputs = np.random.default_rng(batch), {}
    weights = {weight.name for weight in graph.graph.initializer}
    for value in (value for value in graph.graph.input if value.name not in weights):
        declared = tuple(
            side.dim_value if side.dim_value > 0 else -1 for side in value.type.tensor_type.shape.dim
        )
        shapes = shape_range(value.name, declared, max_batch, options)
        first = np.clip(batch, shapes.smallest[:1], shapes.largest[:1]).tolist()
        dtype = tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        # Other integers are likely to be indices or sizes, for which 1 is the safest guess.
        scale, least = (255, 0) if dtype == np.uint8 else (1, 0) if dtype.kind == "f" else (0, 1)
        noise = random.random((*first, *shapes.usual[1:]))
        inputs[value.name] = np.asarray(noise * scale + least).astype(dtype)
    return inputs


def _check_range(name: str, shape: tuple[int, ...], given: ShapeRange) -> None:
    corners = (given.smallest, given.usual, given.largest)
    fits = all(len(corner) == len(shape) for corner in corners) and all(
        low <= usual <= high and (side == -1 or low == high == side)
        for side, low, usual, high in zip(shape, *corners, strict=True)
    )
    if not fits:
        text = ":".join("x".join(map(str, corner)) for corner in corners)
        raise BoxwrightError(
            f"--shape {name}={text} does not fit that input's shape, {list(shape)}: "
            "give three whole shapes, smallest first, that differ only where it has -1"
        )
