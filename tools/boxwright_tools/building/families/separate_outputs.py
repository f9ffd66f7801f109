"""YOLO-NAS from super-gradients and RTMDet from MMDeploy, which give boxes and scores as two tensors."""

from collections.abc import Callable, Mapping
from functools import partial

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, UNIT_RANGE, UNSCALED, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.graphs.surgery import attribute, preprocessing_operators

# YOLO-NAS's COCO weights see a picture fitted into 636x636, in the middle of 640x640.
_COCO_SIZE, _COCO_MARGIN = (640, 640), 2
_CAUTION = (
    "With a float input, the division by 255 may be hidden in the first layer's weights. "
    "If export() kept its preprocessing, as it does by default, give --std 1."
)


def _match(has_its_layers: Callable[[Export], bool], evidence: str, export: Export) -> Match | None:
    """Many detectors give these outputs, so only the layers make a match certain."""
    if "scale_factor" in export.input_names or not export.gives_boxes_and_scores:
        return None
    return Match(evidence, certain=True) if has_its_layers(export) else Match("separate boxes and scores")


def _head(head: HeadBuilder) -> Head:
    export = head.export
    best = head.before_nms() if export.cut else head.separate(export.outputs[0], export.outputs[1], 2)
    return best._replace(multi_label=True)


def _is_yolo_nas(export: Export) -> bool:
    """YOLOv6 has the same kinds of layer, but it gives its boxes and scores as one tensor."""
    has_layers = all(map(export.has_operator, ("ConvTranspose", "Relu", "Softmax")))
    if not export.uncut:
        return has_layers
    names = [name for node in export.uncut.graph.node for name in node.output]
    is_pose = any("pre_nms_joints" in name for name in names)
    return has_layers and any("pre_nms_bboxes_xyxy" in name for name in names) and not is_pose


def _scales_itself(export: Export) -> bool:
    return bool({"Mul", "Div"} & preprocessing_operators(export.model, export.picture.name))


def _yolo_nas_recipe_changes(export: Export) -> Mapping[str, object]:
    values = UNSCALED if _scales_itself(export) else UNIT_RANGE
    return {"margin": _COCO_MARGIN * (export.size == _COCO_SIZE), **values}


YOLO_NAS = Family(
    "yolo-nas",
    partial(_match, _is_yolo_nas, "super-gradients' separate boxes and scores, and YOLO-NAS's layers"),
    _head,
    recipe={},
    recipe_changes=_yolo_nas_recipe_changes,
    trained_with=(UNIT_RANGE, UNSCALED),
    leaves_values_open=lambda export: not _scales_itself(export),
    caution=_CAUTION,
)


def _is_rtmdet(export: Export) -> bool:
    """MMDeploy gives every detector the same output names, so RTMDet is told by its layers.

    Its CSPNeXt backbone has 5x5 kernels and hard sigmoids, and its head has no softmax.
    """
    if export.own_outputs != {"dets", "labels"}:
        return False
    has_wide_kernels = any(attribute(node, "kernel_shape") == [5, 5] for node in export.nodes("Conv"))
    is_cspnext = has_wide_kernels and all(map(export.has_operator, ("HardSigmoid", "Sigmoid")))
    has_a_box_a_cell = bool(export.strides_for(export.shapes[0][1]))
    return is_cspnext and has_a_box_a_cell and not export.has_operator("Softmax")


RTMDET = Family(
    "rtmdet",
    partial(_match, _is_rtmdet, "MMDeploy's outputs dets and labels, and CSPNeXt's layers"),
    _head,
    {"rounding": "half_up", "placement": "top_left", "channel_order": "bgr"}
    | {name: values[::-1] for name, values in IMAGENET.items()},
)
