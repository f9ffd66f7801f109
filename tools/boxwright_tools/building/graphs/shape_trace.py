"""Runs a wrapped graph on made-up pictures, because declared shapes cannot be trusted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from boxwright.manifest import PIXELS, WINDOW
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import copy_of, declared_shape

FATAL_ONLY = 4
_SEQUENCE_MAKERS = {
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SplitToSequence",
}


class GraphRunError(BoxwrightError):
    """ONNX Runtime could not load or run a graph."""


class Trace(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of every tensor
    values: dict[str, NDArray[Any]]  # of the outputs and the watched tensors


class Tracer:
    """Records every tensor's shape, and the values of the outputs and of `watch`. `model` takes PIXELS."""

    def __init__(self, model: onnx.ModelProto, watch: Sequence[str] = ()) -> None:
        self._inputs = {value.name: declared_shape(value) for value in model.graph.input}
        self._weights = {weight.name: tuple(weight.dims) for weight in model.graph.initializer}
        self._valued = list(dict.fromkeys([*(value.name for value in model.graph.output), *watch]))
        nodes = (node for node in model.graph.node if node.op_type not in _SEQUENCE_MAKERS)
        self._measured = [name for node in nodes for name in node.output if name]
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Otherwise the shape probes run last, and keep every tensor of the network alive until then.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
        self._session = open_quietly(self._instrumented(model), options)

    def run(self, seeds: Sequence[int]) -> Trace:
        """Run one batch, with a picture for each seed."""
        _, height, width, _ = self._inputs[PIXELS]
        feeds = {
            PIXELS: np.stack([_picture(seed, height, width) for seed in seeds]),
            WINDOW: np.array([[0, 0, width, height / (1 + seed)] for seed in seeds], np.float32).round(),
        }
        with as_run_errors():
            results = self._session.run(None, {name: feeds[name] for name in self._inputs})
        sides = (tuple(shape.tolist()) for shape in results[len(self._valued) :])
        shapes = self._weights | dict(zip(self._measured, sides, strict=True))
        return Trace(shapes, dict(zip(self._valued, results, strict=False)))

    def _instrumented(self, model: onnx.ModelProto) -> onnx.ModelProto:
        copy = copy_of(model)
        probes = [helper.make_node("Shape", [name], [f"{name}/traced_shape"]) for name in self._measured]
        copy.graph.node.extend(probes)
        del copy.graph.output[:]
        names = [*self._valued, *(probe.output[0] for probe in probes)]
        copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return copy


def _picture(seed: int, height: int, width: int) -> NDArray[Any]:
    """Coloured blocks: unlike fine noise, two of them look different to a network."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST)


def open_quietly(model: onnx.ModelProto, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    """A session for a few runs: it logs nothing, and its threads do not spin."""
    options.log_severity_level = FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with as_run_errors():
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@contextmanager
def as_run_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class.
        cause = " ".join(str(error).split())
        raise GraphRunError(f"ONNX Runtime cannot run this graph: {cause:.400}") from error
