"""Runs an export as it came, with the NMS that `build` cuts off."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from boxwright.manifest import Recipe
from boxwright_client.contract import SCORED_DETECTIONS, Thresholds
from boxwright_tools.families.checks.running import Canvas, GraphRunner
from boxwright_tools.families.export import Export
from boxwright_tools.families.picture_input import SIDE_INPUTS
from boxwright_tools.graphs import editing
from boxwright_tools.graphs.builder import PICK, GraphBuilder
from boxwright_tools.graphs.nms import STANDARD_NMS
from boxwright_tools.graphs.tracing import GraphRunError

_USUAL = Thresholds(max_detections=SCORED_DETECTIONS)


class Answer(NamedTuple):
    outputs: dict[str, NDArray[Any]]  # those that come after the NMS
    thresholds: Thresholds  # its `max_detections` is for each class


class Original:
    """Raises GraphRunError if it cannot be run here. `score_threshold` replaces the graph's own."""

    def __init__(self, export: Export, recipe: Recipe, score_threshold: float | None = None) -> None:
        assert export.uncut and export.cut
        if export.cut.operator != STANDARD_NMS:
            raise GraphRunError(f"only TensorRT can run {export.cut.operator}")
        model = editing.copy_of(export.uncut)
        nodes = [node for node in model.graph.node if node.op_type == STANDARD_NMS]
        for node in nodes:
            _fix_thresholds(model, node, score_threshold)
        self._picks, self._limits = nodes[0].output[0], list(nodes[0].input[2:])
        selected = editing.descendants(model, (node.output[0] for node in nodes))
        self._outputs = [output.name for output in model.graph.output if output.name in selected]
        editing.keep_outputs(model, dict.fromkeys([*self._outputs, self._picks, *self._limits]))
        if unknown := {value.name for value in model.graph.input} - {export.picture.name, *SIDE_INPUTS}:
            raise GraphRunError(f"what its input {min(unknown)} takes is unknown")
        self._runner = GraphRunner(export.with_front(recipe, model), export.fixed_batch)

    def answer(self, canvas: Canvas) -> Answer | None:
        """None if it finds nothing."""
        try:
            results = self._runner.run(canvas)
        except GraphRunError:  # as paddle2onnx's graphs do when nothing passes their threshold
            return None
        outputs = {name: np.asarray(results[name]) for name in self._outputs}
        if not len(results[self._picks]) or not any(values.any() for values in outputs.values()):
            return None
        most, iou, score = (results[name].item() for name in self._limits)
        return Answer(outputs, Thresholds(score, iou, most))


def _fix_thresholds(model: onnx.ModelProto, nms: onnx.NodeProto, score_threshold: float | None) -> None:
    """Give the NMS all three of its limits. Those that the caller was to supply get our usual values."""
    builder = GraphBuilder(model, PICK)
    supplied = {value.name for value in model.graph.input}
    most, iou, score = [*nms.input[2:], "", "", ""][:3]
    if score_threshold is not None or not score or score in supplied:
        score = builder.constant([score_threshold or (_USUAL.score_threshold if score else 0)])
    nms.input[2:] = [
        builder.integers(_USUAL.max_detections) if not most or most in supplied else most,
        builder.constant([_USUAL.iou_threshold if iou else 0]) if not iou or iou in supplied else iou,
        score,
    ]
