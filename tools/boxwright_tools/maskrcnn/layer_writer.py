"""Writes a checkpoint's layers straight into ONNX graphs, so no exporter and no forward pass is needed."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from boxwright_tools.graphs.builder import HEAD, GraphBuilder
from boxwright_tools.graphs.editing import declare
from boxwright_tools.maskrcnn.weights import Layer, Weights

_OPSET = 17
_IR_VERSION = 8


class Part:
    """One graph of the network. `body` nodes follow the chosen precision; `head` nodes stay FP32."""

    def __init__(self, name: str, weights: Weights, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        graph = helper.make_graph([], name, inputs, [])
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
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
