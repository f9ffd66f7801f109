"""How the projects that train Mask R-CNN differ: in outputs, recipe, background class and mask pasting."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from msgspec.structs import replace

from boxwright.manifest import Detector, MaskKind, Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families.family import IMAGENET
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.surgery import declared_shape
from boxwright_tools.datasets.label_files import choose_labels
from boxwright_tools.repository.prepared_model import Prepared

FAMILY = "maskrcnn"
# torchvision's. Each project pads with zero after normalising, which is the same as the mean colour.
USUAL_RECIPE = Recipe(
    height=800,
    width=1344,
    rounding="down",
    placement="top_left",
    pad=(124, 116, 104),
    mean=IMAGENET["mean"],
    std=IMAGENET["std"],
)
_MMDEPLOY_OUTPUTS = ("dets", "labels", "masks")
_RULES: dict[str, MaskKind] = {"torchvision": "padded_box", "mmdetection": "box", "zoo": "whole_box"}


class ExportLayout(NamedTuple):
    name: str
    recipe: Recipe
    masks: MaskKind  # how this project pastes its small masks
    counts_background: bool  # class 0 is the background
    paste_starts_with: tuple[str, ...]  # the operators that read the small masks in a graph that pastes


class OutputNames(NamedTuple):
    boxes: str
    labels: str
    scores: str | None  # None: they are the fifth column of `boxes`
    masks: str


MMDEPLOY = ExportLayout(
    "MMDeploy", replace(USUAL_RECIPE, rounding="half_up"), "box", False, ("GridSample", "grid_sampler")
)
# This graph normalises and resizes by itself. At 800x1333 its default resize changes nothing.
TORCHVISION = ExportLayout(
    "torchvision",
    replace(USUAL_RECIPE, width=1333, mean=(0.0, 0.0, 0.0), std=(255.0, 255.0, 255.0)),
    "padded_box",
    True,
    ("Pad",),
)
MODEL_ZOO = ExportLayout(
    "the ONNX Model Zoo",
    replace(
        USUAL_RECIPE,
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


def read_layout(model: onnx.ModelProto) -> tuple[ExportLayout, OutputNames]:
    """Which project exported `model`, and its outputs' names. `model` must be `normalised`."""
    outputs = _find_outputs(model)
    if outputs is None:
        names = ", ".join(value.name for value in model.graph.output)
        raise BoxwrightError(
            "a Mask R-CNN takes one picture and gives dets, labels and masks (MMDeploy), or boxes, labels, "
            f"scores and masks (torchvision, ONNX Model Zoo); this graph gives {names}"
        )
    if outputs.scores is None:
        return MMDEPLOY, outputs
    normalises = "Sub" in surgery.preprocessing_operators(model, model.graph.input[0].name)
    return (TORCHVISION if normalises else MODEL_ZOO), outputs


def _find_outputs(model: onnx.ModelProto) -> OutputNames | None:
    graph = model.graph
    if len(surgery.fed_inputs(model)) != 1:
        return None
    if sorted(value.name for value in graph.output) == list(_MMDEPLOY_OUTPUTS):
        dets, labels, masks = _MMDEPLOY_OUTPUTS
        # RF-DETR's segmenters use the same names, with a logit for each class in `labels`.
        ranks = {value.name: len(declared_shape(value)) for value in graph.output}
        return None if ranks[labels] == 3 else OutputNames(dets, labels, None, masks)
    # The others' names are the exporter's choice, so they are told by rank and type.
    names = {
        (len(declared_shape(value)), value.type.tensor_type.elem_type in surgery.INDEX_TYPES): value.name
        for value in graph.output
    }
    wanted = ((2, False), (1, True), (1, False), (4, False))
    if len(graph.output) != len(wanted) or names.keys() != set(wanted):
        return None
    return OutputNames(*(names[kind] for kind in wanted))


def labels_with_background(option: str | None, embedded: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """`count` includes the background, which the user's list may name or leave out."""
    names = choose_labels(option, embedded, None)
    return ("background", *names) if len(names) == count - 1 else choose_labels(option, embedded, count)


def with_mask_rule(prepared: Prepared, rule: str) -> Prepared:
    if rule not in _RULES:
        raise BoxwrightError(f"the mask rule is one of {', '.join(_RULES)}, not {rule!r}")
    model = prepared.manifest.model
    if not isinstance(model, Detector) or model.masks not in _RULES.values():
        raise BoxwrightError("this model has no small Mask R-CNN masks to paste: leave out --mask-rule")
    model = replace(model, masks=_RULES[rule])
    return dataclasses.replace(prepared, manifest=replace(prepared.manifest, model=model))
