"""YOLOv8, v9 and 11, with a column for each candidate, and the end-to-end heads of v10 and 26."""

import numpy as np

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import Family, Match
from boxwright_tools.building.families.head import FIELD_HEADS, ClassScores, Head, HeadBuilder
from boxwright_tools.building.families.task import RANKED_WIDTH
from boxwright_tools.datasets.label_files import embedded_labels


def from_ultralytics(export: Export) -> bool:
    """Whether the Ultralytics package wrote this."""
    return export.metadata.get("task") in ("detect", "segment", "pose", "obb", "classify")


def is_ultralytics_rtdetr(export: Export) -> bool:
    described = export.metadata.get("head", "") + export.metadata.get("description", "")
    return from_ultralytics(export) and "rtdetr" in described.lower().replace("-", "")


def has_own_nms(export: Export) -> bool:
    return export.cut is not None and export.cut.inputs is not None


def match_own_nms(export: Export) -> Match | None:
    assert export.cut
    is_paddle = "scale_factor" in export.input_names
    return None if is_paddle else Match(f"boxes and scores feed {export.cut.operator}")


def mask_channels(export: Export) -> int:
    """The number of mask prototypes, which are a segmenter's second output. 0 for any other model."""
    shapes = export.shapes
    return shapes[1][1] if len(shapes) == 2 and len(shapes[1]) == 4 else 0


def _further_width(export: Export) -> int:
    """How many values follow a candidate's classes: its fields, or its mask's coefficients."""
    return export.task.width or mask_channels(export)


def _with_further(head: HeadBuilder, boxes_alone: Head, values: str) -> Head:
    """Adds fields or masks to a head. `values` [B,A,width] are the columns that follow the classes."""
    if with_fields := FIELD_HEADS.get(head.export.task.name):
        return with_fields(head, boxes_alone, values)
    return boxes_alone._replace(coefficients=values, prototypes=head.export.outputs[1])


def _columns(export: Export) -> str:
    """The output to read. YOLOv9's dual head has two alike, and the first only helps training."""
    twins = len(export.outputs) > 1 and export.shapes[0] == export.shapes[1]
    return export.outputs[1 if twins else 0]


def _has_a_row_for_each_cell(export: Export) -> bool:
    _, rows, columns = export.shapes[0]
    return rows > columns and bool(export.strides_for(rows)) and not export.strides_for(columns)


def _match_columns(export: Export) -> Match | None:
    if has_own_nms(export):
        return match_own_nms(export)
    shape = export.shapes[0]
    stock = from_ultralytics(export)
    if len(shape) != 3 or shape[1] <= 4 + _further_width(export) or is_ultralytics_rtdetr(export):
        return None
    if _has_a_row_for_each_cell(export):
        return None
    is_end_to_end = export.metadata.get("end2end") == "True"
    if stock and not is_end_to_end and shape[2] > RANKED_WIDTH + _further_width(export):
        return Match(f"Ultralytics' metadata, and a raw head {list(shape)}", certain=True)
    if not stock and export.strides_for(shape[2]):
        return Match(f"{list(shape)}, which has a column for each cell", certain=shape[2] > shape[1])
    return None


def _columns_head(head: HeadBuilder) -> Head:
    export = head.export
    if has_own_nms(export):
        return head.before_nms()
    columns, height = _columns(export), export.shapes[0][1]
    classes_end = height - _further_width(export)
    boxes = head.part(columns, 1, 0, 4)
    as_given = export.task.name == "oriented" or _gives_corners(export)
    corners = boxes if as_given else head.corners(boxes, 1)
    scores = ClassScores(head.part(columns, 1, 4, classes_end), 1, export.shapes[0][2])
    candidates = head.candidates(corners, *head.best_class(scores.tensor, 1, classes_end - 4), axis=1)
    if classes_end == height:
        return Head(candidates, classes_end - 4, scores=scores)
    further = head.pick.transpose(head.part(columns, 1, classes_end, height), 0, 2, 1)
    return _with_further(head, Head(candidates, classes_end - 4, scores=scores), further)


def _gives_corners(export: Export) -> bool:
    """Whether the head in front of Ultralytics' NMS gives corners, or centres as in other versions.

    With corners, the last two values are nearly always above the first two. With a size, they seldom are.
    """
    if export.cut is None:
        return False
    boxes = export.sample(_columns(export))[:4]
    return bool(np.mean((boxes[2:] > boxes[:2]).all(axis=0)) > 0.9)


def _match_ranked(export: Export) -> Match | None:
    shape = export.shapes[0]
    if export.cut or shape[2:] != (RANKED_WIDTH + _further_width(export),) or is_ultralytics_rtdetr(export):
        return None
    if from_ultralytics(export):
        # A transposed raw head of two classes has six columns too, but its last is a score.
        if _has_a_row_for_each_cell(export) and export.is_dense and not _holds_class_ids(export):
            return None
        return Match(f"Ultralytics' metadata, and an end-to-end head {list(shape)}", certain=True)
    flagged = bool(export.task.flag) and not export.is_dense
    return Match(f"{list(shape)}, which has a box, a score and a class in each row", certain=flagged)


def _holds_class_ids(export: Export) -> bool:
    """Whether the sixth column is whole numbers. All zeros in a model of two classes count as scores."""
    last = export.sample(export.outputs[0])[:, RANKED_WIDTH - 1]
    two_names = len(embedded_labels(export.metadata) or ()) == 2
    return not (last % 1).any() and bool(last.any() or not two_names)


def _ranked_head(head: HeadBuilder) -> Head:
    export = head.export
    rows, width = export.outputs[0], export.shapes[0][2]
    # A row for each cell, as DeepStream-Yolo gives, has been through no selection yet.
    nms = export.is_dense
    if width == RANKED_WIDTH:
        return Head(rows, head.ranked_class_count(), nms, multi_label=not nms)
    candidates = head.candidates(head.part(rows, 2, 0, 4), head.part(rows, 2, 4, 5), head.part(rows, 2, 5, 6))
    further = head.part(rows, 2, RANKED_WIDTH, width)
    return _with_further(head, Head(candidates, head.ranked_class_count(), nms, multi_label=not nms), further)


YOLOV8 = Family("yolov8", _match_columns, _columns_head, recipe={})
YOLO_E2E = Family("yolo-e2e", _match_ranked, _ranked_head, recipe={})
WITH_FIELDS = (YOLOV8, YOLO_E2E)
