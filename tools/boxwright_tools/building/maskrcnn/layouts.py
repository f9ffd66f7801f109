"""Tells apart the three ways in which Mask R-CNN is exported to ONNX."""

from typing import NamedTuple

import onnx
from msgspec.structs import replace

from boxwright.manifest import MaskKind, Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.graphs.surgery import declared_shape, descendants

FAMILY = "maskrcnn"
# Each project pads with zero after normalising, which is the mean colour before.
IMAGENET = Recipe(
    height=800,
    width=1344,
    rounding="down",
    placement="top_left",
    pad=(124, 116, 104),
    mean=(123.675, 116.28, 103.53),
    std=(58.395, 57.12, 57.375),
)
_MMDEPLOY_OUTPUTS = ("dets", "labels", "masks")
_INTEGERS = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)


class Layout(NamedTuple):
    name: str
    recipe: Recipe
    masks: MaskKind  # of the small masks, before any pasting
    counts_background: bool  # class 0 is the background
    paste_starts_with: tuple[str, ...]  # the operators that read the small masks in a graph that pastes


class Outputs(NamedTuple):
    boxes: str
    labels: str
    scores: str | None  # None: they are the fifth column of `boxes`
    masks: str


MMDEPLOY = Layout(
    "MMDeploy", replace(IMAGENET, rounding="half_up"), "box", False, ("GridSample", "grid_sampler")
)
# This graph normalises and resizes by itself. At 800x1333 its default resize changes nothing.
TORCHVISION = Layout(
    "torchvision",
    replace(IMAGENET, width=1333, mean=(0.0, 0.0, 0.0), std=(255.0, 255.0, 255.0)),
    "padded_box",
    True,
    ("Pad",),
)
MODEL_ZOO = Layout(
    "the ONNX Model Zoo",
    replace(
        IMAGENET,
        interpolation="antialiased",
        pad=(123, 116, 103),
        channel_order="bgr",
        mean=(102.9801, 115.9465, 122.7717),
        std=(1.0, 1.0, 1.0),
    ),
    "whole_box",
    True,
    (),
)


def recognises(model: onnx.ModelProto) -> bool:
    return _find_outputs(model) is not None


def read_layout(model: onnx.ModelProto) -> tuple[Layout, Outputs]:
    """`model` lists no weights among its inputs."""
    outputs = _find_outputs(model)
    if outputs is None:
        names = ", ".join(value.name for value in model.graph.output)
        raise BoxwrightError(
            "a Mask R-CNN takes one picture and gives dets, labels and masks (MMDeploy), or boxes, labels, "
            f"scores and masks (torchvision, ONNX Model Zoo); this graph gives {names}"
        )
    if outputs.scores is None:
        return MMDEPLOY, outputs
    return (TORCHVISION if _normalises_by_itself(model) else MODEL_ZOO), outputs


def _find_outputs(model: onnx.ModelProto) -> Outputs | None:
    graph = model.graph
    if len({value.name for value in graph.input} - {weight.name for weight in graph.initializer}) != 1:
        return None
    if sorted(value.name for value in graph.output) == list(_MMDEPLOY_OUTPUTS):
        dets, labels, masks = _MMDEPLOY_OUTPUTS
        # RF-DETR's segmenters use the same names, with a logit for each class in `labels`.
        ranks = {value.name: len(declared_shape(value)) for value in graph.output}
        return None if ranks[labels] == 3 else Outputs(dets, labels, None, masks)
    # The others' names are the exporter's choice, so they are told by rank and type.
    names = {
        (len(declared_shape(value)), value.type.tensor_type.elem_type in _INTEGERS): value.name
        for value in graph.output
    }
    wanted = ((2, False), (1, True), (1, False), (4, False))
    if len(graph.output) != len(wanted) or names.keys() != set(wanted):
        return None
    return Outputs(*(names[kind] for kind in wanted))


def _normalises_by_itself(model: onnx.ModelProto) -> bool:
    stem = descendants(model, [model.graph.input[0].name], stop_at=("Conv", "QLinearConv", "Shape"))
    return any(node.op_type == "Sub" and node.output[0] in stem for node in model.graph.node)
