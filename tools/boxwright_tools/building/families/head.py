"""Adds the nodes that turn an export's outputs into candidates, masks and fields. Each family uses them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from boxwright.manifest import Answer, Field, MaskKind
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.graphs.builder import HEAD, PICK, GraphBuilder
from boxwright_tools.building.graphs.surgery import attribute
from boxwright_tools.building.source_options import SourceOptions

_POINT_WIDTH = 3


class ClassScores(NamedTuple):
    """Every class's score for each of a head's candidates."""

    tensor: str  # [B,A,C] or [B,C,A]
    axis: int  # the axis of the classes
    box_count: int
    logits: bool = False
    objectness: str | None = None  # [B,A,1], to multiply by


class Head(NamedTuple):
    """Names of tensors, shaped as the manifest's CANDIDATES, COEFFICIENTS, PROTOTYPES and MASK_PLANES."""

    candidates: str
    class_count: int | None  # None if the graph does not tell
    nms: bool = True
    coefficients: str | None = None
    prototypes: str | None = None
    fields: tuple[Field, ...] = ()
    field_values: str | None = None  # [B,A,F]; `with_head` appends it to the candidates
    scores: ClassScores | None = None  # None if the export has chosen its classes already
    multi_label: bool = False  # whether the model's own post-processing gives a box several labels
    mask_planes: str | None = None  # each covers the whole input
    has_left_out_row: bool = False  # as in the manifest
    answers: tuple[Answer, ...] = ()  # the manifest's `heads`; `wrap` gives a classifier's their labels

    @property
    def masks(self) -> MaskKind | None:
        return "prototypes" if self.prototypes else "canvas" if self.mask_planes else None


class HeadBuilder:
    """Works on tensors of rank 3 in the export's layout. `axis` is the one along a candidate's values."""

    def __init__(self, export: Export, model: onnx.ModelProto, options: SourceOptions) -> None:
        self.export = export
        self.options = options
        self.exact = GraphBuilder(model, HEAD)  # stays in FP32
        self.pick = GraphBuilder(model, PICK)  # follows the network's precision

    def part(self, tensor: str, axis: int, start: int, stop: int) -> str:
        """A slice of `tensor`. One that lies within an input of a Concat is taken from that input."""
        shapes, node = self.export.trace.shapes, self.export.producers.get(tensor)
        if tensor in shapes and (start, stop) == (0, shapes[tensor][axis]):
            return tensor
        if node is not None and node.op_type == "Concat" and attribute(node, "axis") % 3 == axis:
            offset = 0
            for piece in node.input:
                if offset <= start and stop <= offset + shapes[piece][axis]:
                    return self.part(piece, axis, start - offset, stop - offset)
                offset += shapes[piece][axis]
        if node is not None and node.op_type == "DequantizeLinear":
            # ONNX Runtime would move the quantisation past the slice, and from opset 21 gets its type wrong.
            tensor = self.pick.op("Sum", tensor)
        return self.pick.slice(tensor, axis, start, stop)

    def before_sigmoid(self, scores: str) -> str | None:
        node = self.export.producers.get(scores)
        return node.input[0] if node is not None and node.op_type == "Sigmoid" else None

    def best_class(self, scores: str, axis: int, count: int) -> tuple[str, str]:
        """Each candidate's best score and its class. A final sigmoid is moved to run on the best alone."""
        if logits := self.before_sigmoid(scores):
            return self.best_logit(logits, axis, count)
        best = self.pick.reduce_max(scores, axis)
        # The same as ArgMax, which in TensorRT costs YOLOv8n 5% more time.
        numbers = np.arange(count, dtype=np.int32).reshape([-1 if side == axis else 1 for side in range(3)])
        tied = self.pick.op(
            "Where", self.pick.op("Equal", scores, best), numbers, np.array(count - 1, np.int32)
        )
        return best, self.exact.cast(self.pick.reduce("ReduceMin", tied, axis))

    def best_logit(self, logits: str, axis: int, count: int) -> tuple[str, str]:
        best, classes = self.best_class(logits, axis, count)
        return self.exact.op("Sigmoid", best), classes

    def corners(self, boxes: str, axis: int) -> str:
        """Corners, from boxes given as cx, cy, w, h."""
        return self.corners_around(
            self.exact.slice(boxes, axis, 0, 2), self.exact.slice(boxes, axis, 2, 4), axis
        )

    def corners_around(self, centres: str, sides: str, axis: int) -> str:
        half = self.exact.op("Mul", sides, 0.5)
        return self.exact.concat(
            [self.exact.op("Sub", centres, half), self.exact.op("Add", centres, half)], axis
        )

    def from_fractions(self, boxes: str) -> str:
        """Corners in network pixels, from [B,A,4] as cx, cy, w, h in 0-1."""
        height, width = self.export.size
        return self.exact.op("Mul", self.corners(boxes, 2), np.array([width, height] * 2, np.float32))

    def from_cells(self, offsets: str, log_sides: str, strides: Sequence[int]) -> str:
        """Corners in network pixels, from each cell's offset and the logarithm of its size, both [B,A,2]."""
        height, width = self.export.size
        cells = [
            (x, y, stride)
            for stride in strides
            for y in range(-(-height // stride))
            for x in range(-(-width // stride))
        ]
        origins, steps = np.split(np.array(cells, np.float32), [2], axis=1)
        centres = self.exact.op("Mul", self.exact.op("Add", offsets, origins), steps)
        return self.corners_around(centres, self.exact.op("Mul", self.exact.op("Exp", log_sides), steps), 2)

    def candidates(self, corners: str, scores: str, classes: str, axis: int = 2) -> str:
        joined = self.exact.concat([corners, scores, classes], axis)
        return joined if axis == 2 else self.exact.transpose(joined, 0, 2, 1)

    def separate(self, corners: str, scores: str, class_axis: int, logits: bool = False) -> Head:
        """A head from corners [B,A,4] and a separate tensor of class scores."""
        shape = self.export.trace.shapes[scores]
        table = ClassScores(scores, class_axis, shape[3 - class_axis], logits)
        return self.scored(corners, table, shape[class_axis])

    def scored(self, corners: str, scores: ClassScores, class_count: int) -> Head:
        """A head from corners [B,A,4] that gives each box its best class."""
        pick_best = self.best_logit if scores.logits else self.best_class
        best = pick_best(scores.tensor, scores.axis, class_count)
        score, classes = (
            best if scores.axis == 2 else (self.exact.reshape(tensor, 0, -1, 1) for tensor in best)
        )
        if scores.objectness:
            score = self.exact.op("Mul", scores.objectness, score)
        return Head(self.candidates(corners, score, classes), class_count, scores=scores)

    def scored_rows(self, corners: str, rows: str) -> Head:
        """A head from an output [B,A,4+C]. The caller has made `corners` from its first four columns."""
        _, box_count, width = self.export.trace.shapes[rows]
        return self.scored(corners, ClassScores(self.part(rows, 2, 4, width), 2, box_count), width - 4)

    def ranked(self, candidates: str) -> Head:
        """A head for an export that has already picked its best pairs of a box and a class."""
        return Head(candidates, self.ranked_class_count(), nms=False, multi_label=True)

    def before_nms(self) -> Head:
        """A head from the boxes and scores that the export fed to its own NMS."""
        assert self.export.cut and self.export.cut.inputs
        inputs = self.export.cut.inputs
        shape = self.export.trace.shapes[inputs.boxes]
        if shape[2:] not in ((4,), (1, 4)):
            raise BoxwrightError(f"the graph's NMS takes boxes {list(shape)}, not one box for each candidate")
        boxes = self.exact.reshape(inputs.boxes, 0, -1, 4)
        corners = self.corners(boxes, 2) if inputs.centred else boxes
        return self.separate(corners, inputs.scores, inputs.class_axis, inputs.logits)

    def ranked_class_count(self) -> int | None:
        """The class count of a head that ends by ranking all pairs of a candidate and a class."""
        ranks = self.export.nodes("TopK")
        node = self.export.producers.get(ranks[-1].input[0]) if ranks else None
        if node is None or node.op_type not in ("Flatten", "Reshape"):
            return None
        shape = self.export.trace.shapes[node.input[0]]
        return shape[2] if len(shape) == 3 else None


def _with_keypoints(builder: HeadBuilder, head: Head, values: str) -> Head:
    count, width = builder.export.task.shape
    exact = builder.exact
    if width < _POINT_WIDTH:
        # A point with no confidence gets 1.
        points = exact.reshape(values, 0, 0, count, width)
        points = exact.op("Pad", points, exact.integers(0, 0, 0, 0, 0, 0, 0, 1), 1.0)
        values = exact.reshape(points, 0, 0, count * _POINT_WIDTH)
    field = Field(output=contract.DET_KEYPOINTS, shape=(count, _POINT_WIDTH), geometry="points")
    return head._replace(fields=(field,), field_values=values)


def _with_oriented_boxes(builder: HeadBuilder, head: Head, angles: str) -> Head:
    """Makes each centre, size and angle a field, and the upright box around it the candidate's box."""
    exact = builder.exact
    centres, sides, rest = (exact.slice(head.candidates, 2, start, start + 2) for start in (0, 2, 4))
    cos, sin = (exact.op("Abs", exact.op(function, angles)) for function in ("Cos", "Sin"))
    exchanged = exact.op("Gather", sides, exact.integers(1, 0), axis=2)
    reach = exact.op("Add", exact.op("Mul", sides, cos), exact.op("Mul", exchanged, sin))
    return head._replace(
        candidates=exact.concat([builder.corners_around(centres, reach, 2), rest], 2),
        fields=(Field(output=contract.DET_ORIENTED, shape=(5,), geometry="oriented_box"),),
        field_values=exact.concat([centres, sides, angles], 2),
    )


# By task. Each is given a head of plain boxes, and the further values as [B,A,width].
FIELD_HEADS: dict[contract.Task, Callable[[HeadBuilder, Head, str], Head]] = {
    "pose": _with_keypoints,
    "oriented": _with_oriented_boxes,
}
