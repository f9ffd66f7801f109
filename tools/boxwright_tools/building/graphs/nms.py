"""Finds an export's own NMS and cuts the graph off in front of it."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.surgery import attribute

STANDARD_NMS = "NonMaxSuppression"
# TensorRT plugins, each with the attribute that names its background class.
_PLUGINS = {
    "EfficientNMS_TRT": "background_class",
    "BatchedNMS_TRT": "backgroundLabelId",
    "BatchedNMSDynamic_TRT": "backgroundLabelId",
    "TRTBatchedNMS": "background_label_id",
}
_GATHERERS = {"Gather", "GatherElements", "GatherND"}
_RESHAPERS = {"Cast", "Identity", "Reshape", "Transpose", "Unsqueeze"}
_SCORE_MOVERS = {*_RESHAPERS, "Flatten", "Gather", "ReduceMax", "Slice", "Split", "Squeeze", "Transpose"}
_Producers = dict[str, onnx.NodeProto]


class NmsInputs(NamedTuple):
    boxes: str  # [B,A,4] or [B,A,1,4]
    scores: str  # [B,C,A] or [B,A,C]
    class_axis: int
    centred: bool = False  # cx, cy, w, h rather than corners
    logits: bool = False


class NmsCut(NamedTuple):
    operator: str
    inputs: NmsInputs | None  # None: the graph now ends at its raw head, as if exported without NMS


def nms_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return surgery.nodes_of(model, STANDARD_NMS, *_PLUGINS)


def last_iou_threshold(model: onnx.ModelProto) -> float | None:
    """The last NMS's IoU threshold, even in a loop. None with no NMS, and 0 if it is not a constant."""
    nodes = list(_in_running_order(model.graph))
    last = next((node for node in reversed(nodes) if node.op_type == STANDARD_NMS), None)
    return _constant_input(model, nodes, last, 3) if last else _matrix_nms_threshold(model, nodes)


def _matrix_nms_threshold(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> float | None:
    """Ultralytics spells out the NMS of oriented boxes: it keeps those with no overlap over a limit."""
    producers = {name: node for node in nodes for name in node.output}
    for keeping in (node for node in nodes if node.op_type == "LessOrEqual"):
        count = _made_by(producers, keeping.input[0], "ReduceSum")
        cast = count and _made_by(producers, count.input[0], "Cast")
        over = cast and _made_by(producers, cast.input[0], "Greater")
        if over and 0 < (limit := _constant_input(model, nodes, over, 1)) <= 1:
            return limit
    return None


def last_score_threshold(model: onnx.ModelProto) -> float | None:
    """The score that the graph itself demands of an object. None if it does not filter by a constant.

    That is its last NMS's, or the limit that it last compares scores with in order to pick rows.
    """
    nodes = list(_in_running_order(model.graph))
    producers = {name: node for node in nodes for name in node.output}
    picks = surgery.nodes_of(model, "NonZero")

    def is_score_filter(node: onnx.NodeProto) -> bool:
        if node.op_type not in ("Greater", "GreaterOrEqual") or not _holds_scores(node.input[0], producers):
            return False
        filtered = surgery.descendants(model, node.output)
        return any(pick.input[0] in filtered for pick in picks)

    filters = [_constant_input(model, nodes, node, 1) for node in nodes if is_score_filter(node)]
    suppressions = [_constant_input(model, nodes, node, 4) for node in nodes if node.op_type == STANDARD_NMS]
    return max((limit for limit in (*filters[-1:], *suppressions[-1:]) if 0 < limit < 1), default=None)


def _holds_scores(tensor: str, producers: _Producers) -> bool:
    node = producers.get(tensor)
    if node is None or node.op_type in ("Softmax", "Sigmoid"):
        return node is not None
    sources = node.input if node.op_type == "Concat" else node.input[: node.op_type in _SCORE_MOVERS]
    return any(_holds_scores(source, producers) for source in sources)


def _constant_input(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], node: onnx.NodeProto, position: int
) -> float:
    """The number that `node` takes at that position, or 0 if it is not one constant."""
    producers = {name: each for each in nodes for name in each.output}
    name = node.input[position] if node.input[position:] else ""
    while name in producers and producers[name].op_type in {*_RESHAPERS, "Squeeze"}:
        name = producers[name].input[0]
    weights = (weight for graph in surgery.all_graphs(model.graph) for weight in graph.initializer)
    constant = _made_by(producers, name, "Constant")
    value = attribute(constant, "value") if constant else next((w for w in weights if w.name == name), None)
    numbers = None if value is None else numpy_helper.to_array(value)
    # Rounding gives back the number that was typed, which FP32 does not hold.
    return round(float(numbers.item()), 6) if numbers is not None and numbers.size == 1 else 0.0


def _in_running_order(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for body in surgery.subgraphs(node):
            yield from _in_running_order(body)
        yield node


def cut_nms(model: onnx.ModelProto) -> NmsCut | None:
    """Change `model` in place so that it ends where its NMS began. None if it has no NMS."""
    nodes = nms_nodes(model)
    if not nodes:
        return None
    first, producers = nodes[0], surgery.producers(model)
    if any(node.op_type.endswith("RoiAlign") for node in model.graph.node):
        raise _cannot_cut(first, "it belongs to a two-stage detector")
    if first.input[0] in surgery.after(model, "NonZero"):
        _end_at_raw_head(model, first, producers)
        return NmsCut(first.op_type, None)
    if len(nodes) > 1:
        raise _cannot_cut(first, f"the graph has {len(nodes)} of them")
    inputs = (
        _standard_inputs(model, first, producers) if first.op_type == STANDARD_NMS else _plugin_inputs(first)
    )
    inputs = _before_shortlist(model, inputs, producers)
    surgery.keep_outputs(model, [inputs.boxes, inputs.scores])
    return NmsCut(first.op_type, inputs)


def _cannot_cut(node: onnx.NodeProto, reason: str) -> BoxwrightError:
    return BoxwrightError(f"cannot cut off {node.op_type}, because {reason}; export the model without NMS")


def _made_by(producers: _Producers, tensor: str, op_type: str) -> onnx.NodeProto | None:
    node = producers.get(tensor)
    return node if node is not None and node.op_type == op_type else None


def _end_at_raw_head(model: onnx.ModelProto, nms: onnx.NodeProto, producers: _Producers) -> None:
    """Ultralytics filters each image by score before its NMS, so the cut must come earlier."""
    filtered = surgery.after(model, "NonZero")
    joins = [
        node
        for node in surgery.nodes_of(model, "Concat")
        if node.output[0] not in filtered and any(_made_by(producers, name, "Sigmoid") for name in node.input)
    ]
    if not joins:
        raise _cannot_cut(nms, "its boxes are filtered first")
    # Keypoints are joined with their confidences too, but along another axis.
    heads = [node.output[0] for node in sorted(joins, key=lambda node: attribute(node, "axis") == 1)]
    # Mask coefficients and keypoints may be joined on in a second step.
    heads += [n.output[0] for n in model.graph.node if n.op_type == "Concat" and n.input[0] == heads[-1]]
    others = [output.name for output in model.graph.output if output.name not in filtered]
    surgery.keep_outputs(model, [heads[-1], *others])


def _plugin_inputs(node: onnx.NodeProto) -> NmsInputs:
    if len(node.input) != 2:
        raise _cannot_cut(node, "it decodes the boxes from anchors too")
    if attribute(node, _PLUGINS[node.op_type], -1) not in (-1, [-1]):
        raise _cannot_cut(node, "it has a background class")
    centred, logits = (bool(attribute(node, name, 0)) for name in ("box_coding", "score_activation"))
    return NmsInputs(node.input[0], node.input[1], 2, centred, logits)


def _standard_inputs(model: onnx.ModelProto, node: onnx.NodeProto, producers: _Producers) -> NmsInputs:
    boxes, scores = node.input[:2]
    centred = bool(attribute(node, "center_point_box", 0))
    turned = _made_by(producers, scores, "Transpose")
    best = turned and _made_by(producers, turned.input[0], "ReduceMax")
    if best:
        return NmsInputs(_without_class_offset(model, boxes, producers), best.input[0], 2, centred)
    return NmsInputs(_without_extra_pixel(boxes, producers), scores, 1, centred)


def _before_shortlist(model: onnx.ModelProto, inputs: NmsInputs, producers: _Producers) -> NmsInputs:
    """Moves the cut in front of the TopK with which MMDeploy and super-gradients shortlist boxes for NMS.

    Our NMS needs no shortlist. MMDeploy's is too long for TensorRT, and super-gradients' fixes the batch.
    """
    for ranking in surgery.nodes_of(model, "TopK"):
        best = _made_by(producers, ranking.input[0], "ReduceMax")
        if not best or _reduced_axes(model, best) not in ([2], [-1]):
            continue
        listed = surgery.descendants(model, ranking.output)
        boxes, scores = (_gathered_from(name, listed, producers) for name in (inputs.boxes, inputs.scores))
        if boxes and scores and scores == best.input[0]:
            return inputs._replace(boxes=boxes, scores=scores, class_axis=2)
    return inputs


def _reduced_axes(model: onnx.ModelProto, node: onnx.NodeProto) -> list[int]:
    axes = surgery.constant_value(model, node.input[1]) if node.input[1:] else attribute(node, "axes")
    return [] if axes is None else list(axes)


def _gathered_from(tensor: str, listed: set[str], producers: _Producers) -> str | None:
    """The tensor that `tensor`'s rows were gathered from, or None if their values were changed too."""
    node = None
    while tensor in listed:
        node = producers[tensor]
        if node.op_type not in _GATHERERS | _RESHAPERS:
            return None
        tensor = node.input[0]
    if node is None or node.op_type not in _GATHERERS:
        return None
    if node.op_type != "Gather" or attribute(node, "axis", 0):
        return tensor
    # Exporters index the rows of all pictures at once, having flattened them.
    flattened = _made_by(producers, tensor, "Flatten") or _made_by(producers, tensor, "Reshape")
    return flattened and flattened.input[0]


def _without_class_offset(model: onnx.ModelProto, boxes: str, producers: _Producers) -> str:
    """The boxes before YOLOv7 shifts them by class, which it does so that NMS keeps classes apart."""
    shift = _made_by(producers, boxes, "Add")
    by_class = surgery.after(model, "ArgMax")
    plain = [name for name in shift.input if name not in by_class] if shift else []
    return plain[0] if len(plain) == 1 else boxes


def _without_extra_pixel(boxes: str, producers: _Producers) -> str:
    """The boxes before paddle2onnx adds 1 to their far corners, which it does only to measure overlap."""
    joined = _made_by(producers, boxes, "Concat")
    if not joined or len(joined.input) != 4:
        return boxes
    split = _made_by(producers, joined.input[0], "Split")
    grown = [_made_by(producers, name, "Add") for name in joined.input[2:]]
    if split and [*joined.input[:2], *(node and node.input[0] for node in grown)] == list(split.output):
        return str(split.input[0])
    return boxes
