"""Writes a checkpoint's layers and its box decoding straight into ONNX, so no exporter is needed."""

import math
from collections.abc import Mapping, Sequence

import onnx

from boxwright.manifest import WINDOW
from boxwright_tools.building.graphs.builder import HEAD, GraphBuilder, empty_model
from boxwright_tools.building.graphs.surgery import declare
from boxwright_tools.building.maskrcnn.weights import Layer, Weights

# torchvision lets a box grow by this factor at most.
_MOST_GROWTH = 1000 / 16


class LayerWriter:
    """Writes one graph of the network. `body` nodes take the chosen precision, and `head` nodes stay FP32."""

    def __init__(self, name: str, weights: Weights, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        self.model = empty_model(name, inputs)
        self.weights = weights
        self.body = GraphBuilder(self.model, f"{name}/")
        self.head = GraphBuilder(self.model, HEAD)

    def convolve(self, tensor: str, layer: Layer, stride: int = 1, groups: int = 1) -> str:
        side = layer.weight.shape[-1]
        return self.body.op(
            "Conv",
            tensor,
            *layer,
            group=groups,
            kernel_shape=[side] * 2,
            pads=[side // 2] * 4,
            strides=[stride] * 2,
        )

    def conv_stack(self, tensor: str, pattern: str) -> str:
        """Every numbered block of convolution, optional batch norm and ReLU."""
        for number in self.weights.numbered(pattern + ".0"):
            block = pattern.format(number)
            tensor = self.relu(self.convolve(tensor, self.weights.layer(f"{block}.0", f"{block}.1")))
        return tensor

    def linear(self, rows: str, layer: Layer) -> str:
        return self.body.op("Gemm", rows, *layer, transB=1)

    def relu(self, tensor: str) -> str:
        return self.body.op("Relu", tensor)

    def give(self, builder: GraphBuilder, tensor: str, name: str, shape: Sequence[int]) -> None:
        """Make `tensor` an output. `shape` leaves out the batch axis."""
        builder.op("Identity", tensor, output=name)
        self.model.graph.output.append(declare(name, "float32", shape))


def float_inputs(shapes: Mapping[str, Sequence[int]]) -> list[onnx.ValueInfoProto]:
    return [declare(name, "float32", shape) for name, shape in shapes.items()]


def best(head: GraphBuilder, scores: str, count: int) -> tuple[str, str]:
    """The `count` highest of [B,N] scores and their places, each [B,count,1]."""
    values, places = head.top_k(scores, count, axis=1)
    return head.reshape(values, 0, count, 1), head.reshape(places, 0, count, 1)


def rows_at(head: GraphBuilder, table: str, places: str, width: int) -> str:
    """The first `width` columns of each image's own rows: [B,N,W] and [B,K,1] give [B,K,width]."""
    return head.op("GatherElements", table, head.op("Expand", places, head.integers(1, 1, width)), axis=1)


def candidates(head: GraphBuilder, boxes: str, scores: str, classes: str, least_side: float) -> str:
    """[B,K,6], clipped to the picture. A box that this leaves too thin becomes filler."""
    floor, ceiling = (
        head.reshape(head.op("Gather", WINDOW, head.integers(x, x + 1, x, x + 1), axis=1), 0, 1, 4)
        for x in (0, 2)
    )
    clipped = head.op("Min", head.op("Max", boxes, floor), ceiling)
    low, high = _halves(head, clipped)
    thick = head.op("Less", head.reduce_max(head.op("Sub", low, high), 2), -least_side)
    return head.concat([clipped, head.op("Mul", scores, head.cast(thick)), classes], axis=2)


def moved(head: GraphBuilder, boxes: str, offsets: str) -> str:
    """Decodes `offsets` against `boxes` [B,K,4]: two shift the centre, and two are logarithms of growth."""
    low, high = _halves(head, boxes)
    shift, growth = _halves(head, offsets)
    sides = head.op("Sub", high, low)
    centre = head.op("Add", low, head.op("Mul", head.op("Add", shift, 0.5), sides))
    factor = head.op("Exp", head.op("Min", growth, math.log(_MOST_GROWTH)))
    reach = head.op("Mul", head.op("Mul", factor, sides), 0.5)
    return head.concat([head.op("Sub", centre, reach), head.op("Add", centre, reach)], axis=2)


def _halves(head: GraphBuilder, boxes: str) -> tuple[str, str]:
    return head.slice(boxes, 2, 0, 2), head.slice(boxes, 2, 2, 4)
