"""The first graph: pixels to features, and to proposals whose class is their pyramid level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from boxwright.manifest import PIXELS, WINDOW, Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.builder import FRONT, GraphBuilder
from boxwright_tools.building.graphs.front import normalised_pixels
from boxwright_tools.building.graphs.surgery import declare
from boxwright_tools.building.maskrcnn import layer_writer
from boxwright_tools.building.maskrcnn.backbone import STRIDES, feature_pyramid, pyramid_channels
from boxwright_tools.building.maskrcnn.layer_writer import LayerWriter
from boxwright_tools.building.maskrcnn.weights import Array, Layer, Weights

FEATURES = tuple(f"features_{stride}" for stride in STRIDES)
SCORED_ANCHORS = "scored_anchors"
# Inner tensors for the check of the anchors: each proposal's anchor, and its box before it is clipped.
PICKED_ANCHORS, MOVED_ANCHORS = "picked_anchors", "moved_anchors"

_LEVELS = len(STRIDES) + 1
# torchvision's defaults, which a checkpoint does not record.
_ANCHOR_SIZES = (32, 64, 128, 256, 512)
_ASPECT_RATIOS = (0.5, 1.0, 2.0)
_KEPT_PER_LEVEL = 1000
_LEAST_SIDE = 1e-3


class Anchors(NamedTuple):
    sizes: tuple[float, ...]  # equally many for each level, finest level first
    ratios: tuple[float, ...]  # height over width

    @property
    def flags(self) -> str:
        sizes, ratios = (",".join(f"{number:g}" for number in numbers) for numbers in self)
        return f"--anchor-sizes {sizes} --anchor-ratios {ratios}"


def anchors_for(weights: Weights, sizes: Sequence[float] | None, ratios: Sequence[float] | None) -> Anchors:
    """The user's anchors, or else torchvision's. Raises if their number does not fit the checkpoint."""
    count = len(weights.layer("rpn.head.cls_logits").weight)
    sizes, ratios = tuple(sizes or _ANCHOR_SIZES), tuple(ratios or _ASPECT_RATIOS)
    # torchvision takes a list of ratios for each level, and they are usually all the same.
    if ratios == ratios[: len(ratios) // _LEVELS] * _LEVELS:
        ratios = ratios[: len(ratios) // _LEVELS]
    anchors = Anchors(sizes, ratios)
    if len(sizes) % _LEVELS or len(sizes) // _LEVELS * len(ratios) != count:
        raise BoxwrightError(
            f"the checkpoint has {count} anchors a cell, which {anchors.flags} does not give. Give the "
            f"ratios that it was trained with, and the sizes of each of its {_LEVELS} levels in turn; a cell "
            "has an anchor for each of its level's sizes at each ratio"
        )
    return anchors


def proposal_graph(weights: Weights, recipe: Recipe, anchors: Anchors) -> onnx.ModelProto:
    inputs = [declare(PIXELS, "uint8", (recipe.height, recipe.width, 3)), declare(WINDOW, "float32", (4,))]
    writer = LayerWriter("proposals", weights, inputs)
    levels = feature_pyramid(writer, normalised_pixels(GraphBuilder(writer.model, FRONT), recipe))
    channels = pyramid_channels(weights)
    for name, level, stride in zip(FEATURES, levels, STRIDES, strict=True):
        shape = (recipe.height // stride, recipe.width // stride, channels)
        writer.give(writer.body, writer.body.transpose(level, 0, 2, 3, 1), name, shape)
    coarsest = writer.body.op("MaxPool", levels[-1], kernel_shape=[1, 1], strides=[2, 2])
    _give_proposals(writer, [*levels, coarsest], recipe, anchors)
    return writer.model


def _give_proposals(writer: LayerWriter, levels: list[str], recipe: Recipe, anchors: Anchors) -> None:
    head, predictor = writer.head, _predictor(writer.weights)
    tables = [_anchor_table(anchors, level, recipe) for level in range(len(levels))]
    counts = [min(_KEPT_PER_LEVEL, len(table)) for table in tables]
    picked = []
    for level, table, count in zip(levels, tables, counts, strict=True):
        maps = writer.convolve(writer.conv_stack(level, "rpn.head.conv.{}"), predictor)
        rows = writer.body.reshape(writer.body.transpose(maps, 0, 2, 3, 1), 0, len(table), 5)
        logits, places = layer_writer.best(
            head, head.reshape(head.slice(rows, 2, 4, 5), 0, len(table)), count
        )
        boxes = head.op("Gather", table, head.reshape(places, 0, count), axis=0)
        picked.append((boxes, layer_writer.rows_at(head, rows, places, 4), logits))
    boxes, offsets, logits = (head.concat(column, axis=1) for column in zip(*picked, strict=True))
    numbers = np.repeat(np.arange(len(levels), dtype=np.float32), counts).reshape(1, -1, 1)
    classes = head.op("Expand", numbers, head.op("Shape", logits))
    scores = head.op("Sigmoid", logits)
    boxes = head.op("Identity", boxes, output=PICKED_ANCHORS)
    moved = head.op("Identity", layer_writer.moved(head, boxes, offsets), output=MOVED_ANCHORS)
    found = layer_writer.candidates(head, moved, scores, classes, _LEAST_SIDE)
    writer.give(head, found, SCORED_ANCHORS, (sum(counts), 6))


def _predictor(weights: Weights) -> Layer:
    """Four offsets and a logit for each anchor from one convolution, so that features are read once."""
    offsets, logits = weights.layer("rpn.head.bbox_pred"), weights.layer("rpn.head.cls_logits")
    anchors = len(logits.weight)
    order = [
        row for anchor in range(anchors) for row in (*range(4 * anchor, 4 * anchor + 4), 4 * anchors + anchor)
    ]
    return Layer(*(np.concatenate(pair)[order] for pair in zip(offsets, logits, strict=True)))


def _anchor_table(anchors: Anchors, level: int, recipe: Recipe) -> Array:
    """[N,4] corners: row by row, cell by cell, then by aspect ratio, then by size."""
    tall, sizes = np.sqrt(anchors.ratios), np.reshape(anchors.sizes, (_LEVELS, -1, 1))[level]
    cell = np.round(np.stack([-1 / tall, -tall, 1 / tall, tall], axis=1)[:, None] * sizes / 2).reshape(-1, 4)
    stride = STRIDES[0] << level
    xs, ys = np.meshgrid(_cell_origins(recipe.width, stride), _cell_origins(recipe.height, stride))
    return np.asarray(np.stack([xs, ys, xs, ys], axis=2).reshape(-1, 1, 4) + cell, np.float32).reshape(-1, 4)


def _cell_origins(side: int, stride: int) -> range:
    """torchvision spaces cells by the whole part of side / cells, which can be less than the stride."""
    cells = -(-side // stride)
    return range(0, cells * (side // cells), side // cells)
