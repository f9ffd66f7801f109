"""How an export takes its picture: the order of the axes, the channels and the type."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import front, surgery
from boxwright_tools.building.graphs.builder import GraphBuilder

PIXEL_MASK = "pixel_mask"
# Inputs that describe the source picture. They are given the network's size instead, so that boxes come out
# in network pixels.
SIDE_INPUTS: dict[str, front.Feed] = {
    "im_shape": lambda builder, recipe: front.for_each_image(builder, recipe.height, recipe.width),
    "scale_factor": lambda builder, _: front.for_each_image(builder, 1, 1),
    "orig_target_sizes": lambda builder, recipe: front.for_each_image(builder, recipe.width, recipe.height),
    PIXEL_MASK: front.window_mask,
}
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# Red, green and blue in a grey level (ITU-R BT.601), as in OpenCV and Pillow.
_LUMA = (0.299, 0.587, 0.114)


class PictureInput(NamedTuple):
    """The input that takes the picture. A side of -1 varies."""

    name: str
    batch: int
    height: int
    width: int
    grey: bool
    channels_last: bool
    integers: bool

    @property
    def recipe_changes(self) -> Mapping[str, object]:
        """A graph that takes integers must normalise them itself, so it is given plain pixel values."""
        return {"mean": (0, 0, 0), "std": (1, 1, 1)} if self.integers else {}

    def feed(self, builder: GraphBuilder, recipe: Recipe) -> str:
        image = front.normalised_pixels(builder, recipe)
        if self.grey:
            luma = np.array(_LUMA[:: 1 if recipe.channel_order == "rgb" else -1], np.float32)
            image = builder.reduce("ReduceMean", builder.op("Mul", image, 3 * luma.reshape(1, 3, 1, 1)), 1)
            image = builder.op("Round", image) if self.integers else image
        return builder.transpose(image, 0, 2, 3, 1) if self.channels_last else image


def picture_input(model: onnx.ModelProto) -> PictureInput:
    pictures = [value for value in model.graph.input if value.name not in SIDE_INPUTS]
    shapes = [surgery.declared_shape(value) for value in pictures]
    shape = shapes[0] if len(shapes) == 1 else ()
    if len(shape) != 4 or not (shape[1] in (1, 3, -1) or shape[3] in (1, 3)):
        found = ", ".join(f"{value.name} {list(s)}" for value, s in zip(pictures, shapes, strict=True))
        raise BoxwrightError(
            "a detector takes one picture input, [batch, channels, height, width] or with the channels last, "
            f"and of 3 channels or 1; this graph takes {found or 'none'}; --tensors serves any graph as it is"
        )
    name, element = pictures[0].name, pictures[0].type.tensor_type.elem_type
    if element == TensorProto.INT8:
        raise BoxwrightError(
            f"{name} is int8, and the file does not say how pixels map to it; "
            "export the model with a float or uint8 input"
        )
    last = shape[1] not in (1, 3) and shape[3] in (1, 3)
    channels, height, width = (shape[3], *shape[1:3]) if last else shape[1:]
    return PictureInput(name, shape[0], height, width, channels == 1, last, element not in _FLOATS)


def take_floats(model: onnx.ModelProto, name: str) -> None:
    """Retypes an input that is only moved and then cast, as TensorRT has no uint8 inside a network."""
    moved = {name}
    for node in model.graph.node:
        if moved.isdisjoint(surgery.reads(node)) or node.op_type in ("Cast", "Shape"):
            continue
        if node.op_type not in surgery.MOVERS | {"Gather"} or node.op_type == "Concat":
            return
        moved.update(node.output)
    next(value for value in model.graph.input if value.name == name).type.tensor_type.elem_type = _FLOATS[0]
