"""The first graph: pixels to features, and to proposals whose class is their pyramid level."""

import numpy as np
import onnx

from boxwright.manifest import PIXELS, WINDOW, Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.graphs.builder import FRONT, GraphBuilder
from boxwright_tools.graphs.editing import declare
from boxwright_tools.graphs.front import normalised_pixels
from boxwright_tools.maskrcnn import box_decoding
from boxwright_tools.maskrcnn.backbone import STRIDES, feature_pyramid, pyramid_channels
from boxwright_tools.maskrcnn.layer_writer import Part
from boxwright_tools.maskrcnn.weights import Array, Layer, Weights

FEATURES = tuple(f"features_{stride}" for stride in STRIDES)
SCORED_ANCHORS = "scored_anchors"

# torchvision's defaults, which a checkpoint does not record.
_ANCHOR_SIDES = (32, 64, 128, 256, 512)
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_KEPT_PER_LEVEL = 1000
_LEAST_SIDE = 1e-3


def proposal_graph(weights: Weights, recipe: Recipe) -> onnx.ModelProto:
    inputs = [declare(PIXELS, "uint8", (recipe.height, recipe.width, 3)), declare(WINDOW, "float32", (4,))]
    part = Part("proposals", weights, inputs)
    levels = feature_pyramid(part, normalised_pixels(GraphBuilder(part.model, FRONT), recipe))
    channels = pyramid_channels(weights)
    for name, level, stride in zip(FEATURES, levels, STRIDES, strict=True):
        shape = (recipe.height // stride, recipe.width // stride, channels)
        part.give(part.body, part.body.transpose(level, 0, 2, 3, 1), name, shape)
    coarsest = part.body.op("MaxPool", levels[-1], kernel_shape=[1, 1], strides=[2, 2])
    _give_proposals(part, [*levels, coarsest], recipe)
    return part.model


def _give_proposals(part: Part, levels: list[str], recipe: Recipe) -> None:
    head, predictor = part.head, _predictor(part.weights)
    anchors = [_anchors(level, recipe) for level in range(len(levels))]
    counts = [min(_KEPT_PER_LEVEL, len(table)) for table in anchors]
    picked = []
    for level, table, count in zip(levels, anchors, counts, strict=True):
        maps = part.convolve(part.conv_stack(level, "rpn.head.conv.{}"), predictor)
        rows = part.body.reshape(part.body.transpose(maps, 0, 2, 3, 1), 0, len(table), 5)
        logits, places = box_decoding.best(
            head, head.reshape(head.slice(rows, 2, 4, 5), 0, len(table)), count
        )
        boxes = head.op("Gather", table, head.reshape(places, 0, count), axis=0)
        picked.append((boxes, box_decoding.rows_at(head, rows, places, 4), logits))
    boxes, offsets, logits = (head.concat(column, axis=1) for column in zip(*picked, strict=True))
    numbers = np.repeat(np.arange(len(levels), dtype=np.float32), counts).reshape(1, -1, 1)
    classes = head.op("Expand", numbers, head.op("Shape", logits))
    scores = head.op("Sigmoid", logits)
    found = box_decoding.candidates(
        head, box_decoding.moved(head, boxes, offsets), scores, classes, _LEAST_SIDE
    )
    part.give(head, found, SCORED_ANCHORS, (sum(counts), 6))


def _predictor(weights: Weights) -> Layer:
    """Four offsets and a logit for each anchor from one convolution, so that features are read once."""
    offsets, logits = weights.layer("rpn.head.bbox_pred"), weights.layer("rpn.head.cls_logits")
    anchors = len(logits.weight)
    if anchors != len(_ASPECT_RATIOS):
        raise BoxwrightError(
            f"the checkpoint has {anchors} anchors a cell, not torchvision's {len(_ASPECT_RATIOS)}, and "
            "does not record their sizes; export the model to ONNX and build that"
        )
    order = [
        row for anchor in range(anchors) for row in (*range(4 * anchor, 4 * anchor + 4), 4 * anchors + anchor)
    ]
    return Layer(*(np.concatenate(pair)[order] for pair in zip(offsets, logits, strict=True)))


def _anchors(level: int, recipe: Recipe) -> Array:
    """[N,4] corners: row by row, cell by cell, then by aspect ratio."""
    tall = np.sqrt(_ASPECT_RATIOS)
    cell = np.round(np.stack([-1 / tall, -tall, 1 / tall, tall], axis=1) * _ANCHOR_SIDES[level] / 2)
    stride = STRIDES[0] << level
    xs, ys = np.meshgrid(_cell_origins(recipe.width, stride), _cell_origins(recipe.height, stride))
    return np.asarray(np.stack([xs, ys, xs, ys], axis=2).reshape(-1, 1, 4) + cell, np.float32).reshape(-1, 4)


def _cell_origins(side: int, stride: int) -> range:
    """torchvision spaces cells by the whole part of side / cells, which can be less than the stride."""
    cells = -(-side // stride)
    return range(0, cells * (side // cells), side // cells)
