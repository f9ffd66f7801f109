"""The nodes in front of a network: from the pipeline's uint8 pixels to what the export takes."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from boxwright.manifest import PIXELS, WINDOW, Recipe
from boxwright_tools.building.graphs.builder import FRONT, GraphBuilder
from boxwright_tools.building.graphs.surgery import copy_of, declare, rename, replace_all

# Adds the nodes that compute one input of the export, and returns the tensor to use.
Feed = Callable[[GraphBuilder, Recipe], str]


def normalised_pixels(builder: GraphBuilder, recipe: Recipe) -> str:
    """FP32 [B,3,H,W], in the recipe's channel order and range."""
    # TensorRT takes uint8 only as the input of a cast.
    image = builder.transpose(builder.cast(PIXELS), 0, 3, 1, 2)
    if recipe.channel_order == "bgr":
        image = builder.op("Gather", image, builder.integers(2, 1, 0), axis=1)
    mean, std = (np.array(values, np.float32).reshape(1, 3, 1, 1) for values in (recipe.mean, recipe.std))
    if mean.any():
        image = builder.op("Sub", image, mean)
    return builder.op("Div", image, std) if (std != 1).any() else image


def for_each_image(builder: GraphBuilder, *values: float) -> str:
    """FP32 [B,len(values)]: the same row for every image."""
    batch = builder.slice(builder.op("Shape", builder.cast(PIXELS)), 0, 0, 1)
    shape = builder.concat([batch, builder.integers(1)], axis=0)
    return builder.op("Expand", builder.constant([values]), shape)


def window_mask(builder: GraphBuilder, recipe: Recipe) -> str:
    """FP32 [B,H,W]: 1 on the picture and 0 on the padding."""

    def inside(centres: np.ndarray[tuple[int, ...], np.dtype[np.float32]], column: int) -> str:
        low, high = (
            builder.reshape(builder.slice(WINDOW, 1, at, at + 1), 0, 1, 1) for at in (column, column + 2)
        )
        return builder.cast(
            builder.op("And", builder.op("Greater", centres, low), builder.op("Less", centres, high))
        )

    across = inside(np.arange(0.5, recipe.width, dtype=np.float32).reshape(1, 1, -1), 0)
    down = inside(np.arange(0.5, recipe.height, dtype=np.float32).reshape(1, -1, 1), 1)
    return builder.op("Mul", across, down)


def with_front(model: onnx.ModelProto, recipe: Recipe, feeds: Mapping[str, Feed]) -> onnx.ModelProto:
    """A copy that takes PIXELS and WINDOW. `feeds` computes each of the model's own inputs, by name.

    `surgery.prune` later drops WINDOW if nothing reads it.
    """
    wrapped = copy_of(model)
    graph = wrapped.graph
    rename(wrapped, {name: f"export/{name}" for name in (PIXELS, WINDOW)})
    body = list(graph.node)
    del graph.node[:]
    builder = GraphBuilder(wrapped, FRONT)
    for original, value in zip(model.graph.input, graph.input, strict=True):
        fed = feeds[original.name](builder, recipe)
        element = value.type.tensor_type.elem_type
        if element == onnx.TensorProto.FLOAT:
            builder.op("Identity", fed, output=value.name)
        else:
            builder.op("Cast", fed, to=element, output=value.name)
    graph.node.extend(body)
    pixels = declare(PIXELS, "uint8", (recipe.height, recipe.width, 3))
    replace_all(graph.input, [pixels, declare(WINDOW, "float32", (4,))])
    return wrapped
