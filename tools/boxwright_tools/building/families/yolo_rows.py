"""YOLOv5, v6, v7 and YOLOX: a row for each candidate, as cx, cy, w, h, objectness, classes."""

from collections.abc import Mapping

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families import yolo
from boxwright_tools.building.families.export import MOST_ANCHORS, Export
from boxwright_tools.building.families.family import IMAGENET, UNSCALED, Family, Match
from boxwright_tools.building.families.head import ClassScores, Head, HeadBuilder
from boxwright_tools.building.graphs.surgery import constant_value

_FIRST_CLASS = 5
_ANCHORS_A_CELL = 3


def _match_rows(export: Export, anchors: int) -> Match | None:
    if yolo.has_own_nms(export):
        return yolo.match_own_nms(export)
    shape = export.shapes[0]
    if yolo.from_ultralytics(export) or len(shape) != 3:
        return None
    cells, left_over = divmod(shape[1], anchors)
    if left_over or not export.strides_for(cells) or shape[2] <= _FIRST_CLASS + yolo.mask_channels(export):
        return None
    return Match(f"{list(shape)}, which has {anchors} {'row' if anchors == 1 else 'rows'} for each cell")


def _match_v5(export: Export) -> Match | None:
    if "stride" in export.metadata and "names" in export.metadata and not export.cut:
        # Training can choose another number of anchors.
        for anchors in range(2, MOST_ANCHORS + 1):
            if match := _match_rows(export, anchors):
                return Match(f"YOLOv5's metadata, and {match.evidence}", certain=True)
    return _match_rows(export, _ANCHORS_A_CELL)


def _match_v7(export: Export) -> Match | None:
    if all(len(shape) == 5 and shape[1] == _ANCHORS_A_CELL for shape in export.shapes):
        raise BoxwrightError(
            "this YOLO export's head is not decoded: it has no anchors; export it again with --grid"
        )
    return _match_rows(export, _ANCHORS_A_CELL)


def _match_anchor_free(export: Export) -> Match | None:
    return _match_rows(export, 1)


def _rows_head(head: HeadBuilder, corners: str | None = None, lone_class_counts: bool = True) -> Head:
    export = head.export
    if yolo.has_own_nms(export):
        return head.before_nms()
    rows, (_, box_count, width) = export.outputs[0], export.shapes[0]
    classes_end = width - yolo.mask_channels(export)
    class_count = classes_end - _FIRST_CLASS
    objectness = head.part(rows, 2, 4, _FIRST_CLASS)
    if class_count > 1 or lone_class_counts:
        scores = ClassScores(
            head.part(rows, 2, _FIRST_CLASS, classes_end), 2, box_count, objectness=objectness
        )
    else:
        scores = ClassScores(objectness, 2, box_count)
    boxes = head.scored(corners or head.corners(head.part(rows, 2, 0, 4), 2), scores, class_count)
    if classes_end == width:
        return boxes
    return boxes._replace(coefficients=head.part(rows, 2, classes_end, width), prototypes=export.outputs[1])


def _v7_head(head: HeadBuilder) -> Head:
    # With one class YOLOv7 never trains the class score.
    return _rows_head(head, lone_class_counts=False)


def _yolox_head(head: HeadBuilder) -> Head:
    export = head.export
    if yolo.has_own_nms(export) or _is_decoded(export):
        return _rows_head(head)
    offsets, log_sides = (head.part(export.outputs[0], 2, start, start + 2) for start in (0, 2))
    strides = export.strides_for(export.shapes[0][1]) or ()
    return _rows_head(head, head.from_cells(offsets, log_sides, strides))


def _is_decoded(export: Export) -> bool:
    """Whether the graph decodes its boxes. Nothing else in YOLOX uses an exponential."""
    return export.has_operator("Exp")


def _v6_recipe_changes(export: Export) -> Mapping[str, object]:
    """With --with-preprocess the graph starts by swapping red and blue, and divides by 255 itself."""
    for node in export.model.graph.node:
        if node.op_type == "Gather" and node.input[0] == export.picture.name:
            order = constant_value(export.model, node.input[1])
            if order is not None and order.tolist() == [2, 1, 0]:
                return {"channel_order": "bgr", "std": (1, 1, 1)}
    return {}


YOLOV5 = Family("yolov5", _match_v5, _rows_head, recipe={})
YOLOV6 = Family("yolov6", _match_anchor_free, _rows_head, recipe={}, recipe_changes=_v6_recipe_changes)
YOLOV7 = Family("yolov7", _match_v7, _v7_head, recipe={})
YOLOX = Family(
    "yolox",
    _match_anchor_free,
    _yolox_head,
    recipe={"rounding": "down", "placement": "top_left", "channel_order": "bgr", "std": (1, 1, 1)},
    trained_with=(UNSCALED, IMAGENET),  # The second is for its legacy weights, which take RGB.
    decodes=True,
)
