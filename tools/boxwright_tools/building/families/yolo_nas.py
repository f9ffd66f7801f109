"""YOLO-NAS, as super-gradients writes it, with or without its NMS and its division by 255."""

from collections.abc import Mapping

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import UNIT_RANGE, UNSCALED, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.graphs.surgery import descendants

# Its COCO weights see a picture fitted into 636x636, in the middle of 640x640.
_COCO_SIZE, _COCO_MARGIN = (640, 640), 2
_CAUTION = (
    "With a float input, the division by 255 may be hidden in the first layer's weights. "
    "If export() kept its preprocessing, as it does by default, give --std 1."
)


def _is_yolo_nas(export: Export) -> bool:
    """YOLOv6 also enlarges with ConvTranspose and has ReLUs, but it joins its boxes and scores."""
    has_layers = all(map(export.has_operator, ("ConvTranspose", "Relu", "Softmax")))
    if not export.uncut:
        return has_layers
    names = [name for node in export.uncut.graph.node for name in node.output]
    is_pose = any("pre_nms_joints" in name for name in names)
    return has_layers and any("pre_nms_bboxes_xyxy" in name for name in names) and not is_pose


def _match(export: Export) -> Match | None:
    if "scale_factor" in export.input_names or not export.gives_boxes_and_scores:
        return None
    if _is_yolo_nas(export):
        return Match("super-gradients' separate boxes and scores, and YOLO-NAS's layers", certain=True)
    return Match("separate boxes and scores")


def _head(head: HeadBuilder) -> Head:
    return head.boxes_and_scores()._replace(multi_label=True)


def _scales_itself(export: Export) -> bool:
    stem = descendants(export.model, [export.picture.name], stop_at=("Conv", "QLinearConv", "Shape"))
    return any(node.output[0] in stem for node in (*export.nodes("Mul"), *export.nodes("Div")))


def _recipe_changes(export: Export) -> Mapping[str, object]:
    values = UNSCALED if _scales_itself(export) else UNIT_RANGE
    return {"margin": _COCO_MARGIN * (export.size == _COCO_SIZE), **values}


YOLO_NAS = Family(
    "yolo-nas",
    _match,
    _head,
    recipe={},
    recipe_changes=_recipe_changes,
    trained_with=(UNIT_RANGE, UNSCALED),
    leaves_values_open=lambda export: not _scales_itself(export),
    caution=_CAUTION,
)
