"""MMDetection's RTMDet, as MMDeploy writes it."""

from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.family import IMAGENET, Family, Match
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.graphs.surgery import attribute


def _is_rtmdet(export: Export) -> bool:
    """MMDeploy names every detector's outputs alike, and their recipes differ, so the layers must tell.

    CSPNeXt has 5x5 kernels and gates its channels with a hard sigmoid. The head has no distribution to sum.
    """
    has_wide_kernels = any(attribute(node, "kernel_shape") == [5, 5] for node in export.nodes("Conv"))
    is_cspnext = has_wide_kernels and all(map(export.has_operator, ("HardSigmoid", "Sigmoid")))
    has_a_box_a_cell = bool(export.strides_for(export.shapes[0][1]))
    return is_cspnext and has_a_box_a_cell and not export.has_operator("Softmax")


def _match(export: Export) -> Match | None:
    if "scale_factor" in export.input_names or not export.gives_boxes_and_scores:
        return None
    if export.own_outputs == {"dets", "labels"} and _is_rtmdet(export):
        return Match("MMDeploy's outputs dets and labels, and CSPNeXt's layers", certain=True)
    return Match("separate boxes and scores")


def _head(head: HeadBuilder) -> Head:
    return head.boxes_and_scores()._replace(multi_label=True)


RTMDET = Family(
    "rtmdet",
    _match,
    _head,
    {"rounding": "half_up", "placement": "top_left", "channel_order": "bgr"}
    | {name: values[::-1] for name, values in IMAGENET.items()},
)
