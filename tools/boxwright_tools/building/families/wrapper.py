"""Puts the front and the family's head around an export."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.manifest import (
    CANDIDATES,
    COEFFICIENTS,
    MASK_PLANES,
    PROTOTYPES,
    Answer,
    Detector,
    Field,
    Graph,
    Manifest,
    Provenance,
    TensorSpec,
)
from boxwright_client.contract import WHOLE_PICTURE_TASKS
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.export_metadata import keypoint_names
from boxwright_tools.building.families.family import Correction, ExportReading
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.families.multi_label import with_labels
from boxwright_tools.building.families.task import FLAGS_HINT
from boxwright_tools.building.families.yolo import WITH_FIELDS
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.dynamic_batch import settle_shapes
from boxwright_tools.building.graphs.nms import last_iou_threshold, last_score_threshold
from boxwright_tools.building.graphs.onnx_file import GRAPH_FILE, stored_precision
from boxwright_tools.console import log
from boxwright_tools.datasets.label_files import choose_labels
from boxwright_tools.repository.prepared_model import Prepared


def wrap(reading: ExportReading, labels_option: str | None, provenance: Provenance) -> Prepared:
    model, head, batched = wrap_graph(reading)
    if head.multi_label:
        log.print("A box can have several labels; --one-label keeps only its best.")
    class_count = head.class_count or (len(reading.labels) if reading.labels else None)
    shapes = {output.name: surgery.declared_shape(output)[1:] for output in model.graph.output}
    hint = FLAGS_HINT if reading.export.leaves_task_open and reading.family in WITH_FIELDS else ""
    labels = choose_labels(labels_option, reading.labels, class_count, hint)
    if reading.highest_class >= len(labels):
        raise BoxwrightError(
            f"the model gives class {reading.highest_class}, but there are only {len(labels)} labels; "
            "give --labels with a name for every class from 0"
        )
    task = reading.export.task
    names = keypoint_names(reading.export.metadata, len(labels), task.shape[0]) if task.name == "pose" else ()
    # An NMS inside a branch or a loop is not cut off.
    own_iou = last_iou_threshold(model)
    detector = Detector(
        recipe=reading.recipe,
        network=(Graph(file=GRAPH_FILE, batched=batched),),
        outputs=tuple(TensorSpec(name, "float32", shape) for name, shape in shapes.items()),
        labels=labels,
        nms=head.nms or own_iou is not None,
        own_iou_threshold=own_iou,
        own_score_threshold=last_score_threshold(model),
        has_left_out_row=head.has_left_out_row,
        masks=head.masks,
        fields=head.fields,
        classifies=task.name in WHOLE_PICTURE_TASKS,
        heads=_labelled(head.answers, labels) if task.name == "classify" else head.answers,
        keypoint_names=names,
    )
    manifest = Manifest(model=detector, precision=stored_precision(model), provenance=provenance)
    return Prepared(manifest, {GRAPH_FILE: model}, checked=bool(reading.notes))


def wrap_graph(reading: ExportReading) -> tuple[onnx.ModelProto, Head, bool]:
    """The finished graph, its head, and whether it takes more than one picture at a time."""
    model, head = with_head(reading)
    model, batched = settle_shapes(model, reading.export.fixed_batch)
    return model, head, batched


def with_head(reading: ExportReading) -> tuple[onnx.ModelProto, Head]:
    """The wrapped graph, still with the export's own batch size."""
    model = reading.export.with_front(reading.recipe)
    builder = HeadBuilder(reading.export, model, reading.options)
    head = _corrected(builder, reading.family.head(builder), reading.corrections)
    head = with_labels(builder, head)
    candidates = builder.exact.concat([head.candidates, *filter(None, [head.field_values])], 2)
    results = {
        CANDIDATES: candidates,
        COEFFICIENTS: head.coefficients,
        PROTOTYPES: head.prototypes,
        MASK_PLANES: head.mask_planes,
    }
    names = {builder.exact.op("Identity", tensor): name for name, tensor in results.items() if tensor}
    surgery.rename(model, names | {name: f"export/{name}" for name in names.values()})
    surgery.keep_outputs(model, names.values())
    return model, head


def _labelled(heads: Sequence[Answer], labels: Iterable[str]) -> tuple[Answer, ...]:
    """A classifier's heads share out its labels in order."""
    remaining = iter(labels)
    return tuple(replace(head, labels=tuple(islice(remaining, head.size))) for head in heads)


def _corrected(builder: HeadBuilder, head: Head, corrections: frozenset[Correction]) -> Head:
    head = head._replace(nms=head.nms or Correction.NMS in corrections)
    if corrections <= {Correction.NMS}:
        return head
    exact = builder.exact
    boxes = exact.slice(head.candidates, 2, 0, 4)
    if Correction.CORNERS in corrections:
        # Undoes the family's own conversion.
        near, far = (exact.slice(boxes, 2, start, start + 2) for start in (0, 2))
        middle = exact.op("Mul", exact.op("Add", near, far), 0.5)
        boxes = exact.concat([middle, exact.op("Sub", far, near)], 2)
    if Correction.CENTRES in corrections:
        boxes = builder.corners(boxes, 2)
    if Correction.Y_FIRST in corrections:
        boxes = exact.op("Gather", boxes, exact.integers(1, 0, 3, 2), axis=2)
    if Correction.FRACTIONS in corrections:
        boxes = exact.op("Mul", boxes, np.array(builder.export.size[::-1] * 2, np.float32))
        if head.field_values:
            scales = np.concatenate([_pixels_in(field, builder.export.size) for field in head.fields])
            head = head._replace(field_values=exact.op("Mul", head.field_values, scales))
    return head._replace(candidates=exact.concat([boxes, exact.slice(head.candidates, 2, 4, 6)], 2))


def _pixels_in(field: Field, size: tuple[int, int]) -> NDArray[np.float32]:
    """The factor for each of a field's columns that turns fractions of the input into pixels."""
    scales = np.ones(field.shape, np.float32)
    if pairs := {"none": 0, "points": 1, "oriented_box": 2}[field.geometry]:
        scales[..., : 2 * pairs] = size[::-1] * pairs
    return scales.ravel()
