"""Runs an export with its own NMS, and checks that our candidates give the same detections.

Exporters put the columns of a detection in any order, so every order is tried and the best fit is used.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from boxwright.cpu.select import select
from boxwright.manifest import Recipe
from boxwright_client.contract import SCORED_DETECTIONS, Parameters
from boxwright_client.overlap import pairwise_iou
from boxwright_tools.building.families.checks.photo_runs import GraphRunner, PaddedPicture, ReadingError, Rows
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.picture_input import SIDE_INPUTS
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import PICK, GraphBuilder
from boxwright_tools.building.graphs.nms import STANDARD_NMS
from boxwright_tools.building.graphs.shape_trace import GraphRunError

Table = NDArray[np.float64]
_USUAL = Parameters(max_detections=SCORED_DETECTIONS)

_COMPARED = 20
# A box, a score, a class and the picture's number. Later columns hold masks or landmarks, and are ignored.
_COLUMNS = 7
# Some graphs round their boxes, or add a pixel.
_PIXELS_APART = 1.5
_SCORES_APART = 0.01
# A label that we leave out, or a near tie, changes which boxes are suppressed, so a few may differ.
_LEAST_SHARED = 0.8
# Each gives corners. They take two corners, a centre and a size, and a corner and a size.
_FORMS: tuple[Callable[[Table, Table], list[Table]], ...] = (
    lambda near, far: [near, far],
    lambda centre, sides: [centre - sides / 2, centre + sides / 2],
    lambda near, sides: [near, near + sides],
)


class OwnDetections(NamedTuple):
    outputs: dict[str, NDArray[Any]]  # the graph's outputs that depend on its NMS
    thresholds: Parameters  # those of the graph's NMS, where `max_detections` counts for each class


class UncutExport:
    """The export with its NMS still in. `score_threshold` replaces the graph's own."""

    def __init__(self, export: Export, recipe: Recipe, score_threshold: float | None = None) -> None:
        assert export.uncut and export.cut
        if export.cut.operator != STANDARD_NMS:
            raise GraphRunError(f"only TensorRT can run {export.cut.operator}")
        model = surgery.copy_of(export.uncut)
        nodes = surgery.nodes_of(model, STANDARD_NMS)
        for node in nodes:
            _fix_thresholds(model, node, score_threshold)
        self._picks, self._limits = nodes[0].output[0], list(nodes[0].input[2:])
        selected = surgery.after(model, STANDARD_NMS)
        self._outputs = [output.name for output in model.graph.output if output.name in selected]
        surgery.keep_outputs(model, dict.fromkeys([*self._outputs, self._picks, *self._limits]))
        if unknown := {value.name for value in model.graph.input} - {export.picture.name, *SIDE_INPUTS}:
            raise GraphRunError(f"what its input {min(unknown)} takes is unknown")
        self._runner = GraphRunner(export.with_front(recipe, model), export.fixed_batch)

    def answer(self, canvas: PaddedPicture) -> OwnDetections | None:
        """The graph's own detections in a picture, or None if it finds nothing."""
        try:
            results = self._runner.run(canvas)
        except GraphRunError:  # as paddle2onnx's graphs do when nothing passes their threshold
            return None
        outputs = {name: np.asarray(results[name]) for name in self._outputs}
        if not len(results[self._picks]) or not any(values.any() for values in outputs.values()):
            return None
        most, iou, score = (results[name].item() for name in self._limits)
        return OwnDetections(outputs, Parameters(score, iou, most))


def _fix_thresholds(model: onnx.ModelProto, nms: onnx.NodeProto, score_threshold: float | None) -> None:
    """Makes the NMS's three limits constant. A limit that was an input of the graph gets our default."""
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


class SharedDetections(NamedTuple):
    shared: int  # how many detections are the same in both
    swapped: bool  # whether they are the same only after x and y are exchanged


class _ColumnGuess(NamedTuple):
    """The export's detections, best first, under one guess at what its columns mean."""

    boxes: Table  # corners in pixels
    scores: Table
    others: Table  # the remaining columns
    swapped: bool


def gives_boxes(answer: OwnDetections) -> bool:
    """False for a graph that gives only the indices that its NMS picked."""
    return any(_tables(answer))


def compare(ours: Rows, answer: OwnDetections, size: tuple[int, int], labels_a_box: int) -> SharedDetections:
    """Raises unless `ours` gives the export's detections. `ours` keeps `labels_a_box` labels for each box."""
    ours = ours[np.isfinite(ours).all(axis=1) & (ours[:, 4] > answer.thresholds.score_threshold * 0.99)]
    counted = ((_same(layout, ours, size), layout) for layout in _layouts(answer, size))
    same, theirs = max(counted, key=lambda pair: len(set(pair[0][0])), default=(None, None))
    if same is None or theirs is None or not len(same[0]):
        raise ReadingError(
            "no box and score that the graph gives after its NMS is among those that go into it, "
            "so it changes them afterwards"
        )
    # A label that we dropped can tie with one that we kept. Its class then differs for a harmless reason.
    told = [
        labels_a_box == 1 or not _may_be_left_out(theirs, row, ours, size, labels_a_box) for row in same[0]
    ]
    _check_classes(theirs.others[same[0][told]], ours[same[1][told], 5], same[0][told])
    _check_none_missing(theirs, ours, size, set(same[0]), labels_a_box)
    _check_none_added(theirs, ours, answer, size)
    return SharedDetections(len(set(same[0])), theirs.swapped)


def _tables(answer: OwnDetections) -> Iterator[tuple[Table, int]]:
    """Each output that may hold boxes, with outputs of as many rows appended, and its original width."""
    for name, values in answer.outputs.items():
        if values.ndim >= 2 and values.shape[-1] >= 4 and values.size:
            rows = values.reshape(-1, values.shape[-1])[:, :_COLUMNS]
            beside = [
                other.reshape(len(rows), -1)
                for other_name, other in answer.outputs.items()
                if other_name != name and other.size in (len(rows), 2 * len(rows), 3 * len(rows))
            ]
            yield np.nan_to_num(np.hstack([rows, *beside]).astype(np.float64)), rows.shape[1]


def _layouts(answer: OwnDetections, size: tuple[int, int]) -> Iterator[_ColumnGuess]:
    # Pixels, fractions, and the error in our boxes if they were fractions with x and y swapped.
    scales = ((1, 1), size[::-1], (size[1] / size[0], size[0] / size[1]))
    for table, width in _tables(answer):
        for start, score in itertools.product(range(width - 3), range(table.shape[1])):
            box = range(start, start + 4)
            if score in box or not 0 < table[:, score].max() <= 2:
                continue
            rows = table[np.argsort(-table[:, score], kind="stable")]
            rows = rows[rows[:, score] > 0]
            others = np.delete(rows, [*box, score], axis=1)
            for swapped, form, scale in itertools.product((False, True), _FORMS, scales):
                pairs = (rows[:, at : at + 2][:, :: -1 if swapped else 1] * scale for at in box[::2])
                yield _ColumnGuess(np.hstack(form(*pairs)), rows[:, score], others, swapped)


def _same(
    theirs: _ColumnGuess, ours: Rows, size: tuple[int, int]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The indices of the export's rows, and of ours, that have the same box and score."""
    scores = theirs.scores[:_COMPARED]
    pool = np.flatnonzero(ours[:, 4] >= scores[-1] * (1 - _SCORES_APART))
    rows, found = np.nonzero(np.abs(scores[:, None] - ours[pool, 4]) <= _SCORES_APART * scores[:, None])
    near = _are_near(theirs.boxes[rows], ours[pool[found], :4], size)
    return rows[near], pool[found[near]]


def _check_classes(others: Table, classes: NDArray[np.float32], rows: NDArray[np.intp]) -> None:
    """Raises if the classes differ. A graph may give no classes, or count them from 1."""
    columns = others[:, (others % 1 == 0).all(axis=0)].T
    shared = (len(set(rows[column - first == classes])) for column in columns for first in (0, 1))
    if len(columns) and max(shared) < _LEAST_SHARED * len(set(rows)):
        raise ReadingError(
            "the graph gives the same boxes other classes than their best scores', so it renumbers the "
            "classes after its NMS, or takes them from elsewhere"
        )


def _check_none_missing(
    theirs: _ColumnGuess, ours: Rows, size: tuple[int, int], shared: set[int], labels_a_box: int
) -> None:
    """Raises if we lack many of the export's detections. Weak labels that we drop on purpose do not count."""
    boxes = theirs.boxes[:_COMPARED]
    others = set(range(len(boxes))) - shared
    missing = sum(not _may_be_left_out(theirs, row, ours, size, labels_a_box) for row in others)
    if missing > (1 - _LEAST_SHARED) * len(boxes):
        raise ReadingError(
            f"{missing} of the graph's own best {len(boxes)} detections in a picture are lost without its "
            "NMS, so it changes boxes or scores afterwards"
        )


def _may_be_left_out(
    theirs: _ColumnGuess, row: int, ours: Rows, size: tuple[int, int], labels_a_box: int
) -> bool:
    """Whether we may have dropped that row because its box already has enough labels that score as well."""
    as_good = ours[ours[:, 4] >= theirs.scores[row] * (1 - _SCORES_APART), :4]
    return bool(_are_near(theirs.boxes[row], as_good, size).sum() >= labels_a_box)


def _check_none_added(theirs: _ColumnGuess, ours: Rows, answer: OwnDetections, size: tuple[int, int]) -> None:
    """Raises if we find many more objects. Overlap is enough, as the export's NMS may work across classes."""
    limits = answer.thresholds
    # The export may cap its number of detections, so ours are compared only above its lowest score.
    floor = theirs.scores[:_COMPARED][-1] * (1 + _SCORES_APART)
    # With a small cap for each class, only the best detection is sure to be in the export's list.
    count = _COMPARED if limits.max_detections >= _COMPARED else 1
    kept = ours[select(ours, limits._replace(score_threshold=floor, max_detections=count))]
    # The margin lets two boxes that were clipped to the same line overlap.
    overlaps = pairwise_iou(_clipped(kept[:, :4], size), _clipped(theirs.boxes, size), margin=1e-3)
    added = int((overlaps.max(axis=1) < 0.9 * limits.iou_threshold).sum())
    if added > (1 - _LEAST_SHARED) * len(kept):
        raise ReadingError(
            f"{added} of the best {len(kept)} detections in a picture are not among the graph's own, so it "
            "filters them after its NMS, as for a background class"
        )


def _clipped(boxes: NDArray[Any], size: tuple[int, int]) -> Table:
    return np.clip(boxes.astype(np.float64), 0, size[::-1] * 2)


def _are_near(first: NDArray[Any], second: NDArray[Any], size: tuple[int, int]) -> NDArray[np.bool_]:
    apart = np.abs(_clipped(first, size) - _clipped(second, size))
    near: NDArray[np.bool_] = apart.max(axis=-1) <= _PIXELS_APART
    return near
