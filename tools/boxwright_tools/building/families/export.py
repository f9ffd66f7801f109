"""A user's export, with its NMS cut off and run once, ready for the families to look at."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx
from numpy.typing import NDArray

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.picture_input import SIDE_INPUTS, PictureInput
from boxwright_tools.building.families.task import ExportTask
from boxwright_tools.building.graphs import front, surgery
from boxwright_tools.building.graphs.builder import PICK, GraphBuilder
from boxwright_tools.building.graphs.nms import NmsCut
from boxwright_tools.building.graphs.shape_trace import GraphRunError, Trace, Tracer
from boxwright_tools.building.source_options import change_recipe

UNDECODED = (
    "the head is not decoded: its outputs come straight from the last layers, with no grid or anchors "
    "applied. Export it with the box decoding in the graph, as YOLOv5's and YOLOv7's --grid do"
)
MOST_ANCHORS = 6
_STRIDES = (8, 16, 32, 64)


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    metadata: Mapping[str, str]
    size: tuple[int, int]  # height, width
    picture: PictureInput
    cut: NmsCut | None = None
    input_names: frozenset[str] = field(default_factory=frozenset)  # before the cut, which may drop some
    uncut: onnx.ModelProto | None = None  # the graph with its NMS, if one was cut off
    task: ExportTask = field(default_factory=ExportTask)

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The outputs' real shapes, batch axis included."""
        return [self.trace.shapes[name] for name in self.outputs]

    @property
    def own_outputs(self) -> set[str]:
        """The names in the user's file, before any cut."""
        return {output.name for output in (self.uncut or self.model).graph.output}

    @property
    def gives_boxes_and_scores(self) -> bool:
        """Whether boxes and scores are separate: its NMS's inputs, or outputs [B,A,4] and [B,A,C]."""
        if self.cut:
            return self.cut.inputs is not None
        if [len(shape) for shape in self.shapes] != [3, 3]:
            return False
        (_, cells, width), (_, rows, _) = self.shapes
        return (width, rows) == (4, cells) and bool(self.strides_for(cells))

    @property
    def fixed_batch(self) -> int | None:
        return self.picture.batch if self.picture.batch > 0 else None

    @property
    def states_family(self) -> bool:
        return "boxwright.family" in self.metadata

    @property
    def leaves_task_open(self) -> bool:
        """Whether it could have keypoints or angles that neither its metadata nor a flag states."""
        is_lone_head = not self.cut and [len(shape) for shape in self.shapes] == [3]
        return is_lone_head and not self.task.flag and "task" not in self.metadata

    @property
    def is_dense(self) -> bool:
        """Whether the first output has candidates for every cell of the feature maps, not only the best."""
        counts = (divmod(side, n) for side in self.shapes[0][1:] for n in range(1, MOST_ANCHORS + 1))
        ranked = not self.cut and self.has_operator("TopK")
        return not ranked and any(self.strides_for(cells) for cells, left_over in counts if not left_over)

    def has_operator(self, op_type: str) -> bool:
        return bool(self.nodes(op_type))

    def nodes(self, op_type: str) -> list[onnx.NodeProto]:
        return surgery.nodes_of(self.model, op_type)

    @cached_property
    def producers(self) -> dict[str, onnx.NodeProto]:
        return surgery.producers(self.model)

    @cached_property
    def trace(self) -> Trace:
        height, width = self.size
        recipe = change_recipe(Recipe(height=height, width=width), self.picture.recipe_changes)
        tracer = Tracer(self.with_front(recipe))
        try:
            return tracer.run([0] * (self.fixed_batch or 1))
        except GraphRunError as error:
            hint = "" if height % 32 == width % 32 == 0 else " (most detectors need multiples of 32)"
            raise GraphRunError(f"at a size of {height}x{width}{hint}, {error}") from error

    def sample(self, output: str) -> NDArray[Any]:
        """What an output held for one made-up picture."""
        first: NDArray[Any] = self.trace.values[output][0]
        return first

    def with_front(self, recipe: Recipe, model: onnx.ModelProto | None = None) -> onnx.ModelProto:
        """A copy of the graph that takes pixels, or a copy of `model`, which must have the same inputs."""
        feeds = SIDE_INPUTS | {self.picture.name: self.picture.feed}
        return front.with_front(self.model if model is None else model, recipe, feeds)

    def transposed(self) -> "Export":
        """The same export with the rows and columns of its first output, of rank 3, exchanged."""
        model, (first, *others) = surgery.copy_of(self.model), self.outputs
        node = self.producers.get(first)
        if node is not None and node.op_type == "Transpose" and surgery.attribute(node, "perm") == [0, 2, 1]:
            turned = node.input[0]
        else:
            turned = GraphBuilder(model, PICK).transpose(first, 0, 2, 1)
        surgery.keep_outputs(model, [turned, *others])
        return replace(self, model=model)

    def strides_for(self, cells: int) -> tuple[int, ...] | None:
        """The strides of the feature maps that have this many cells in all."""
        height, width = self.size
        for strides in (_STRIDES[:3], _STRIDES, (4, *_STRIDES[:3]), _STRIDES[1:3]):
            if sum(-(-height // stride) * -(-width // stride) for stride in strides) == cells:
                return strides
        return None


def stated_size(
    picture: PictureInput, metadata: Mapping[str, str], asked: tuple[int, int] | None
) -> tuple[int, int] | None:
    """The network size that the graph fixes, the user asks for, or the export recorded."""
    height, width = picture.height, picture.width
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
