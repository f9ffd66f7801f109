"""Works out an export's family, size and recipe."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log
from boxwright_tools.families import detr, paddledetection, yolo, yolo_rows
from boxwright_tools.families.export import Export, stated_size
from boxwright_tools.families.export_metadata import (
    INFER_CONFIG,
    Stated,
    stated_in_infer_config,
    stated_in_metadata,
)
from boxwright_tools.families.family import Family
from boxwright_tools.graphs.editing import all_nodes
from boxwright_tools.graphs.loading import metadata_of, normalised
from boxwright_tools.graphs.nms import cut_nms
from boxwright_tools.prepared.source_options import SourceOptions, change_recipe

FAMILIES = {
    family.name: family
    for family in (
        yolo_rows.YOLOV5,
        yolo_rows.YOLOV6,
        yolo_rows.YOLOV7,
        yolo.YOLOV8,
        yolo.YOLO_E2E,
        yolo_rows.YOLOX,
        detr.DETR,
        detr.RTDETR,
        paddledetection.PADDLE,
    )
}
_RUNNABLE_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


@dataclass(frozen=True)
class Identified:
    export: Export
    family: Family
    evidence: str
    recipe: Recipe
    recipe_origin: str
    labels: tuple[str, ...] | None  # the export's own


def identify(model: onnx.ModelProto, options: SourceOptions, folder: Path | None = None) -> Identified:
    """`folder` is where the export's companion files are."""
    metadata = metadata_of(model)
    model = normalised(model)
    input_names = frozenset(value.name for value in model.graph.input)
    cut = cut_nms(model)
    _refuse_plugins(model)
    config = folder / INFER_CONFIG if folder and "image" in input_names else None
    stated = stated_in_infer_config(config) if config and config.is_file() else stated_in_metadata(metadata)
    size = stated_size(model, metadata, options.size) or stated.size
    export = Export(model, metadata, size or Family.size, cut, input_names)
    family, evidence = _choose(export, options.family, stated)
    if size is None and family.size != export.size:
        export = replace(export, size=family.size)
    recipe = recipe_for(family.name, export.size, SourceOptions())
    recipe = options.override(change_recipe(recipe, {**family.recipe_changes(export), **stated.recipe}))
    if family.caution and "std" not in {*stated.recipe, *options.recipe}:
        log.print(family.caution)
    origin = stated.origin if stated.recipe else f"{family.name}'s usual recipe"
    return Identified(
        export, family, evidence, recipe, origin + (" and flags" * bool(options.recipe)), stated.labels
    )


def recipe_for(family: str, size: tuple[int, int], options: SourceOptions) -> Recipe:
    """A family's usual recipe, with the user's changes."""
    return options.override(change_recipe(Recipe(height=size[0], width=size[1]), _named(family).recipe))


def _named(name: str) -> Family:
    if name not in FAMILIES:
        raise BoxwrightError(f"there is no family {name!r:.40}; the families are {', '.join(FAMILIES)}")
    return FAMILIES[name]


def _refuse_plugins(model: onnx.ModelProto) -> None:
    custom = {
        node.op_type
        for node in all_nodes(model.graph)
        if node.domain not in _RUNNABLE_DOMAINS or not (node.domain.count(".") or onnx.defs.has(node.op_type))
    }
    if custom:
        raise BoxwrightError(
            f"the graph needs plugins for {', '.join(sorted(custom))}; export it with standard operators "
            "(as for ONNX Runtime), or serve it with --tensors and its plugin library"
        )


def _choose(export: Export, asked: str | None, stated: Stated) -> tuple[Family, str]:
    matches = {name: match for name, family in FAMILIES.items() if (match := family.match(export))}
    outputs = ", ".join(
        f"{name} {list(shape)}" for name, shape in zip(export.outputs, export.shapes, strict=True)
    )
    if export.cut and export.cut.inputs:
        outputs = f"boxes and scores through {export.cut.operator}"
    if name := asked or stated.family:
        family = _named(name)
        if name not in matches:
            others = f"they fit {' or '.join(matches)}" if matches else "--tensors serves any graph as it is"
            raise BoxwrightError(f"the outputs ({outputs:.300}) are not those of {name}; {others}")
        return family, "--family" if asked else stated.origin
    certain = [name for name, match in matches.items() if match.certain]
    if len(certain) == 1:
        return FAMILIES[certain[0]], matches[certain[0]].evidence
    if matches:
        raise BoxwrightError(
            f"the file does not say which family it is: its outputs ({outputs:.300}) fit "
            f"{' or '.join(matches)}; choose with --family"
        )
    raise BoxwrightError(f"no family has these outputs ({outputs:.300}); --tensors serves any graph as it is")
