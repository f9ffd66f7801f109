"""The second and third graphs: pooled features to scored boxes, and to one mask for each detection."""

import numpy as np
import onnx

from boxwright.manifest import CANDIDATES, MASK_PLANES, WINDOW
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.maskrcnn import layer_writer
from boxwright_tools.building.maskrcnn.backbone import pyramid_channels
from boxwright_tools.building.maskrcnn.layer_writer import LayerWriter, float_inputs
from boxwright_tools.building.maskrcnn.weights import MASK_LOGITS, Layer, Weights

PROPOSALS, BOX_FEATURES, SCORED_BOXES = "proposals", "box_features", "scored_boxes"
DETECTIONS, MASK_FEATURES = "detections", "mask_features"

# torchvision's defaults, which a checkpoint does not record.
PROPOSAL_COUNT, DETECTION_COUNT = 1000, 100
BOX_POOL, MASK_POOL, MASK_SIDE = 7, 14, 28
_OFFSET_SCALES = np.array([0.1, 0.1, 0.2, 0.2], np.float32)
_LEAST_SIDE = 1e-2
# Only the best pairs of proposal and class are decoded. At most three classes of a proposal score over 0.25,
# so at the default threshold nothing is lost. TensorRT's TopK stops at 3840.
_PAIRS = 3 * PROPOSAL_COUNT
_BOX_HEAD = "roi_heads.box_head"


def class_count(weights: Weights) -> int:
    """Includes the background, which is class 0."""
    return len(weights.layer(MASK_LOGITS).weight)


def box_graph(weights: Weights) -> onnx.ModelProto:
    pooled = (PROPOSAL_COUNT, BOX_POOL, BOX_POOL, pyramid_channels(weights))
    writer = LayerWriter(
        "boxes", weights, float_inputs({BOX_FEATURES: pooled, PROPOSALS: (PROPOSAL_COUNT, 6), WINDOW: (4,)})
    )
    (logits, offsets), classes = _logits_and_offsets(writer), class_count(weights)
    logits = writer.body.reshape(logits, -1, PROPOSAL_COUNT, classes)
    offsets = writer.body.reshape(offsets, -1, PROPOSAL_COUNT * (classes - 1), 4)
    _give_boxes(writer, logits, offsets, classes - 1)
    return writer.model


def refinement_graph(weights: Weights) -> onnx.ModelProto:
    """For the check of the anchors: each box of a batch gets its scores, and how each class would move it."""
    pooled = (BOX_POOL, BOX_POOL, pyramid_channels(weights))
    writer = LayerWriter("refinement", weights, float_inputs({BOX_FEATURES: pooled}))
    (logits, offsets), classes, head = _logits_and_offsets(writer), class_count(weights), writer.head
    writer.give(head, head.op("Softmax", logits, axis=1), "scores", (classes,))
    writer.give(
        head, head.op("Mul", head.reshape(offsets, 0, -1, 4), _OFFSET_SCALES), "moves", (classes - 1, 4)
    )
    return writer.model


def _logits_and_offsets(writer: LayerWriter) -> tuple[str, str]:
    """Each box's class logits, and its offsets for every class but the background."""
    hidden = _box_trunk(writer)
    logits = writer.linear(hidden, writer.weights.layer("roi_heads.box_predictor.cls_score"))
    regression = writer.weights.layer("roi_heads.box_predictor.bbox_pred")
    return logits, writer.linear(hidden, Layer(regression.weight[4:], regression.bias[4:]))


def _box_trunk(writer: LayerWriter) -> str:
    """[B*K,F], from v1's two linear layers or v2's convolutions and linear layers."""
    weights, body = writer.weights, writer.body
    tensor = body.reshape(BOX_FEATURES, -1, BOX_POOL, BOX_POOL, pyramid_channels(weights))
    convolutions = len(weights.numbered(_BOX_HEAD + ".{}.0"))
    if convolutions:
        tensor = body.transpose(
            writer.conv_stack(body.transpose(tensor, 0, 3, 1, 2), _BOX_HEAD + ".{}"), 0, 2, 3, 1
        )
        names = [f"{_BOX_HEAD}.{convolutions + 1}"]
    else:
        names = [f"{_BOX_HEAD}.fc6", f"{_BOX_HEAD}.fc7"]
    first, *rest = (weights.layer(name) for name in names)
    channels = (
        len(weights.layer(f"{_BOX_HEAD}.{convolutions - 1}.0").weight)
        if convolutions
        else pyramid_channels(weights)
    )
    if (cells := first.weight.shape[1] / channels) != BOX_POOL**2:
        raise BoxwrightError(
            f"the checkpoint pools each box to {cells:g} cells, not to torchvision's {BOX_POOL}x{BOX_POOL}; "
            "export it to ONNX and build that"
        )
    tensor = body.reshape(tensor, -1, first.weight.shape[1])
    for layer in (_channels_last(first), *rest):
        tensor = writer.relu(writer.linear(tensor, layer))
    return tensor


def _channels_last(layer: Layer) -> Layer:
    """Reorders the weights for channels-last input, so that no pooled box has to be transposed."""
    rows = len(layer.weight)
    return Layer(layer.weight.reshape(rows, -1, BOX_POOL**2).transpose(0, 2, 1).reshape(rows, -1), layer.bias)


def _give_boxes(writer: LayerWriter, logits: str, offsets: str, classes: int) -> None:
    """`logits` start with the background; `offsets` and `classes` leave it out."""
    head, pairs = writer.head, PROPOSAL_COUNT * classes
    real = head.cast(head.op("Greater", head.slice(PROPOSALS, 2, 4, 5), 0.0))
    scores = head.op("Mul", head.slice(head.op("Softmax", logits, axis=2), 2, 1, classes + 1), real)
    count = min(_PAIRS, pairs)
    scores, places = layer_writer.best(head, head.reshape(scores, 0, pairs), count)
    each = head.constant(classes, np.int64)
    proposal = head.op("Div", places, each)
    class_ids = head.op("Add", head.cast(head.op("Sub", places, head.op("Mul", proposal, each))), 1.0)
    offsets = head.op("Mul", layer_writer.rows_at(head, offsets, places, 4), _OFFSET_SCALES)
    boxes = layer_writer.moved(
        head, layer_writer.rows_at(head, head.slice(PROPOSALS, 2, 0, 4), proposal, 4), offsets
    )
    writer.give(
        head, layer_writer.candidates(head, boxes, scores, class_ids, _LEAST_SIDE), SCORED_BOXES, (count, 6)
    )


def mask_graph(weights: Weights) -> onnx.ModelProto:
    pooled = (MASK_POOL, MASK_POOL, pyramid_channels(weights))
    inputs = {MASK_FEATURES: (DETECTION_COUNT, *pooled), DETECTIONS: (DETECTION_COUNT, 6)}
    writer = LayerWriter("masks", weights, float_inputs(inputs))
    body = writer.body
    tensor = body.transpose(body.reshape(MASK_FEATURES, -1, *pooled), 0, 3, 1, 2)
    tensor = writer.conv_stack(tensor, "roi_heads.mask_head.{}")
    logits = _own_class_logits(writer, _quarters(writer, tensor))
    tiles = body.transpose(body.reshape(logits, -1, MASK_POOL, MASK_POOL, 2, 2), 0, 1, 3, 2, 4)
    planes = (DETECTION_COUNT, MASK_SIDE, MASK_SIDE)
    writer.give(writer.head, DETECTIONS, CANDIDATES, (DETECTION_COUNT, 6))
    writer.give(writer.head, writer.head.op("Sigmoid", body.reshape(tiles, -1, *planes)), MASK_PLANES, planes)
    return writer.model


def _quarters(writer: LayerWriter, tensor: str) -> str:
    """[B*K,784,C]. The 2x2 transposed convolution is a 1x1 convolution for each quarter of a cell."""
    weight, bias = writer.weights.layer("roi_heads.mask_predictor.conv5_mask")
    layer = Layer(weight.transpose(2, 3, 1, 0).reshape(-1, len(weight), 1, 1), np.tile(bias, 4))
    cells = writer.body.transpose(writer.relu(writer.convolve(tensor, layer)), 0, 2, 3, 1)
    return writer.body.reshape(cells, -1, MASK_SIDE**2, len(bias))


def _own_class_logits(writer: LayerWriter, features: str) -> str:
    """[B*K,784,1]. Each detection takes its own class's filter, so no other class's mask is computed."""
    head, body = writer.head, writer.body
    weight, bias = writer.weights.layer(MASK_LOGITS)
    class_ids = head.reshape(head.cast(head.slice(DETECTIONS, 2, 5, 6), onnx.TensorProto.INT32), -1)
    filters = body.op("Gather", weight.reshape(len(weight), -1, 1), class_ids, axis=0)
    biases = body.op("Gather", bias.reshape(-1, 1, 1), class_ids, axis=0)
    return body.op("Add", body.op("MatMul", features, filters), biases)
