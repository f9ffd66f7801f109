"""Confirms the anchors of a checkpoint, which does not record them.

The first stage gives its boxes as multiples of the anchors. If those are right, the second stage sees objects
in the boxes and hardly moves them. The check fails if resized or reshaped anchors do better at that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from boxwright.cpu.roi_align import roi_align
from boxwright.manifest import Recipe, RoiAlign
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.checks.photo_runs import GraphRunner, PaddedPicture, canvas_of
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.shape_trace import open_quietly
from boxwright_tools.building.maskrcnn.proposals import (
    FEATURES,
    MOVED_ANCHORS,
    PICKED_ANCHORS,
    SCORED_ANCHORS,
    Anchors,
)
from boxwright_tools.building.maskrcnn.roi_heads import BOX_FEATURES
from boxwright_tools.console import MultilineError

Floats = NDArray[np.float32]

# Factors on an anchor's width and height. The first leaves it as it is.
_SCALES = (0.5, 0.7, 1.4, 2.0)
_STRETCHES = (0.5, 0.7, 1.4, 2.0)
_FACTORS = np.array([(1, 1), *((each, each) for each in _SCALES), *((1 / each, each) for each in _STRETCHES)])
_RESIZED, _RESHAPED = slice(1, 1 + len(_SCALES)), slice(1 + len(_SCALES), None)
_PROPOSALS_A_SHAPE = 12  # in each picture
_LEAST_OBJECTNESS = 0.5
# docs/validation.md has the measurements behind the numbers below.
# Anchors are judged only if the second stage sees an object in about this many proposals.
_LEAST_SUPPORT = 3.0
# How much better other anchors may do: overall, for one level or ratio, and if the user gave the anchors.
_MARGIN, _PART_MARGIN, _STATED_MARGIN = 1.05, 1.25, 1.6
# A trained first stage gives most proposals a far lower objectness than this.
_UNTRAINED_OBJECTNESS = 0.25


class _Proposals(NamedTuple):
    ratios: NDArray[np.intp]  # which of the anchors' ratios each came from
    levels: Floats
    fits: Floats  # [N, factors]: how sure the second stage is of an object, times how little it moves the box
    untrained: bool


def check_anchors(
    anchors: Anchors,
    stated: bool,
    graphs: tuple[onnx.ModelProto, onnx.ModelProto],
    pooling: RoiAlign,
    recipe: Recipe,
    photos: Sequence[Pixels],
) -> str:
    """Returns a note for the user. `graphs` come from `proposal_graph` and `refinement_graph`."""
    stages = _AnchorTrial(*graphs, pooling, anchors)
    seen = [stages.propose(canvas_of(picture, recipe)) for picture in (*photos, *_drawings(recipe))]
    if all(each.untrained for each in seen):
        return "warning: it proposes objects nearly everywhere, so it is untrained, and has no right anchors."
    ratios, levels, fits = (np.concatenate([each[column] for each in seen]) for column in range(3))
    by_ratio = {ratio: fits[ratios == number] for number, ratio in enumerate(anchors.ratios)}
    parts = [
        ("its anchors", fits, _RESIZED, _MARGIN),
        *(
            (f"level {n + 1:g}'s anchors", fits[levels == n], _RESIZED, _PART_MARGIN)
            for n in np.unique(levels)
        ),
        *((f"the anchors of ratio {r:g}", rows, _RESHAPED, _PART_MARGIN) for r, rows in by_ratio.items()),
    ]
    for name, rows, rivals, margin in parts:
        totals = rows.sum(axis=0)
        best = rivals.start + int(totals[rivals].argmax())
        if totals[best] > max(_LEAST_SUPPORT, (_STATED_MARGIN if stated else margin) * totals[0]):
            better = "{:.2g} times as wide and {:.2g} times as high".format(*_FACTORS[best])
            raise _question(anchors, f"its boxes fit better with {name} {better}")
    if min(rows[:, 0].sum() for rows in by_ratio.values()) >= _LEAST_SUPPORT:
        return f"Confirmed its anchors on {len(seen)} pictures."
    if not stated:
        raise _question(anchors, f"it finds too little in {len(seen)} trial pictures to confirm them")
    return f"It finds too little in {len(seen)} trial pictures to confirm the anchors that were given."


def _question(anchors: Anchors, doubt: str) -> BoxwrightError:
    return MultilineError(
        f"a checkpoint does not record its anchors, and {doubt}. Those tried were:",
        anchors.flags,
        "Give these flags with the sizes and aspect_ratios of the AnchorGenerator that it was trained with, "
        "or --check-images DIR with pictures of its objects. If its backbone is dilated, export it to ONNX "
        "and build that. --skip-checks builds it all the same.",
    )


def _drawings(recipe: Recipe) -> Iterator[Pixels]:
    """Pictures of wide, round and tall blobs, for a model whose objects are in none of our photos."""
    colours = ((230, 190, 60), (90, 200, 230), (220, 90, 120))
    for across in (2, 3, 4):
        picture = np.full((recipe.height, recipe.width, 3), 45, np.uint8)
        cell = np.array([recipe.width, recipe.height]) / across
        for column, row in np.ndindex(across, across):
            shape = ((1, 0.5), (0.8, 0.8), (0.5, 1))[(column + row) % 3]
            centre, axes = (column + 0.5, row + 0.5) * cell, 0.47 * cell.min() * np.array(shape)
            cv2.ellipse(picture, (centre.tolist(), (2 * axes).tolist(), 0), colours[row % 3], cv2.FILLED)
        yield picture


class _AnchorTrial:
    def __init__(
        self, proposals: onnx.ModelProto, refinement: onnx.ModelProto, pooling: RoiAlign, anchors: Anchors
    ) -> None:
        first = surgery.copy_of(proposals)
        surgery.keep_outputs(first, [*FEATURES, SCORED_ANCHORS, PICKED_ANCHORS, MOVED_ANCHORS])
        self._first = GraphRunner(first, None)
        self._second = open_quietly(refinement, onnxruntime.SessionOptions())
        self._pooling, self._log_ratios = pooling, np.log(anchors.ratios)

    def propose(self, canvas: PaddedPicture) -> _Proposals:
        tensors = {name: values[0] for name, values in self._first.run(canvas).items()}
        (scores, levels), anchors = tensors[SCORED_ANCHORS][:, 4:].T, tensors[PICKED_ANCHORS]
        widths, heights = np.maximum(anchors[:, 2:] - anchors[:, :2], 1).T
        ratios = np.abs(np.log(heights / widths)[:, None] - self._log_ratios).argmin(axis=1)
        ranked = np.argsort(-scores, kind="stable")[: (scores > _LEAST_OBJECTNESS).sum()]
        best = np.concatenate(
            [ranked[ratios[ranked] == number][:_PROPOSALS_A_SHAPE] for number in range(len(self._log_ratios))]
        )
        # Another anchor would scale the proposal about the anchor's centre.
        centres = np.tile((anchors[best, :2] + anchors[best, 2:]) / 2, 2)[:, None]
        boxes = centres + (tensors[MOVED_ANCHORS][best, None] - centres) * np.tile(_FACTORS, 2)
        boxes = np.clip(boxes, canvas.window[:2] * 2, canvas.window[2:] * 2).astype(np.float32)
        fits = np.zeros(boxes.shape[:2], np.float32)
        for row, variants in zip(fits, boxes, strict=True):
            row[:] = self._fit([tensors[name] for name in FEATURES], variants)
        is_untrained = (
            np.quantile(scores[scores > 0], 0.25) > _UNTRAINED_OBJECTNESS if scores.any() else False
        )
        return _Proposals(ratios[best], levels[best], fits, bool(is_untrained))

    def _fit(self, features: Sequence[Floats], boxes: Floats) -> Floats:
        scores, offsets = self._second.run(None, {BOX_FEATURES: roi_align(self._pooling, features, boxes)})
        moves = offsets[np.arange(len(boxes)), scores[:, 1:].argmax(axis=1)]
        # For small moves, this is the IoU of the box before and after.
        fit: Floats = (1 - scores[:, 0]) * np.exp(-np.abs(moves).sum(axis=1))
        return fit
