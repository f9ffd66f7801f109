"""A user's export, with its NMS cut off and run once, ready for the families to look at."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx
from numpy.typing import NDArray

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.graphs import editing, front
from boxwright_tools.graphs.nms import Cut
from boxwright_tools.graphs.tracing import GraphRunError, Trace, Tracer

PIXEL_MASK = "pixel_mask"
# Inputs that describe the source picture. They are told that it is the network's input itself, so that
# boxes come out in network pixels.
_SIDE_INPUTS: dict[str, front.Feed] = {
    "im_shape": lambda builder, recipe: front.for_each_image(builder, recipe.height, recipe.width),
    "scale_factor": lambda builder, _: front.for_each_image(builder, 1, 1),
    "orig_target_sizes": lambda builder, recipe: front.for_each_image(builder, recipe.width, recipe.height),
    PIXEL_MASK: front.window_mask,
}
_STRIDES = (8, 16, 32, 64)


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    metadata: Mapping[str, str]
    size: tuple[int, int]  # height, width
    cut: Cut | None = None
    input_names: frozenset[str] = field(default_factory=frozenset)  # before the cut, which may drop some

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The outputs' real shapes, batch axis included."""
        return [self.trace.shapes[name] for name in self.outputs]

    @property
    def fixed_batch(self) -> int | None:
        batch = editing.declared_shape(picture_input(self.model))[0]
        return batch if batch > 0 else None

    @cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return editing.producers(self.model)

    @cached_property
    def trace(self) -> Trace:
        height, width = self.size
        tracer = Tracer(self.with_front(Recipe(height=height, width=width)))
        try:
            return tracer.run([0] * (self.fixed_batch or 1))
        except GraphRunError as error:
            hint = "" if height % 32 == width % 32 == 0 else " (most detectors need multiples of 32)"
            raise BoxwrightError(f"at a size of {height}x{width}{hint}, {error}") from error

    def sample(self, output: str) -> NDArray[Any]:
        """What an output held for one made-up picture."""
        first: NDArray[Any] = self.trace.values[output][0]
        return first

    def with_front(self, recipe: Recipe) -> onnx.ModelProto:
        feeds = _SIDE_INPUTS | {picture_input(self.model).name: front.normalised_pixels}
        return front.with_front(self.model, recipe, feeds)

    def strides_for(self, cells: int) -> tuple[int, ...] | None:
        """The strides of the feature maps that have this many cells in all."""
        height, width = self.size
        for strides in (_STRIDES[:3], _STRIDES, (4, *_STRIDES[:3]), _STRIDES[1:3]):
            if sum(-(-height // stride) * -(-width // stride) for stride in strides) == cells:
                return strides
        return None


def picture_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    pictures: list[onnx.ValueInfoProto] = [
        value for value in model.graph.input if value.name not in _SIDE_INPUTS
    ]
    shapes = [editing.declared_shape(value) for value in pictures]
    if len(pictures) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (3, -1):
        found = ", ".join(
            f"{value.name} {list(shape)}" for value, shape in zip(pictures, shapes, strict=True)
        )
        raise BoxwrightError(
            "a detector takes one picture input [batch, 3, height, width], and this graph takes "
            f"{found or 'none'}; --tensors serves any graph as it is"
        )
    return pictures[0]


def stated_size(
    model: onnx.ModelProto, metadata: Mapping[str, str], asked: tuple[int, int] | None
) -> tuple[int, int] | None:
    """The network size that the graph fixes, the user asks for, or the export recorded."""
    _, _, height, width = editing.declared_shape(picture_input(model))
    if asked and (height not in (-1, asked[0]) or width not in (-1, asked[1])):
        raise BoxwrightError(
            f"the export is fixed at {height}x{width}, so --size {asked[0]}x{asked[1]} needs a new export"
        )
    if height > 0 and width > 0:
        return height, width
    return asked or _recorded_size(metadata.get("imgsz", ""))


def _recorded_size(text: str) -> tuple[int, int] | None:
    try:
        height, width = ast.literal_eval(text)
        return int(height), int(width)
    except (SyntaxError, TypeError, ValueError):
        return None
