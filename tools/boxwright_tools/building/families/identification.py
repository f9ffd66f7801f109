"""Works out an export's family, size and recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from boxwright.manifest import Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.families import detr, paddledetection, separate_outputs, yolo, yolo_rows, yunet
from boxwright_tools.building.families.checks.trial import PhotoTrial, TrialOutcome
from boxwright_tools.building.families.classifier import CLASSIFIER
from boxwright_tools.building.families.embedding import EMBEDDING
from boxwright_tools.building.families.export import UNDECODED, Export, stated_size
from boxwright_tools.building.families.export_metadata import (
    INFER_CONFIG,
    StatedSettings,
    stated_in_infer_config,
    stated_in_metadata,
)
from boxwright_tools.building.families.family import ExportReading, Family, Match
from boxwright_tools.building.families.other_tasks import other_task
from boxwright_tools.building.families.picture_input import picture_input, take_floats
from boxwright_tools.building.families.task import (
    ALPHABET_KEY,
    FLAGS_HINT,
    are_class_scores,
    contradiction,
    stated_task,
)
from boxwright_tools.building.families.text import TEXT
from boxwright_tools.building.graphs.nms import cut_nms, nms_nodes
from boxwright_tools.building.graphs.onnx_file import metadata_of, normalised
from boxwright_tools.building.graphs.outputs import dequantise_outputs, is_undecoded
from boxwright_tools.building.graphs.surgery import all_nodes, copy_of
from boxwright_tools.building.source_options import SourceOptions, change_recipe
from boxwright_tools.console import log
from boxwright_tools.datasets.sample_pictures import trial_photos

FAMILIES = {
    family.name: family
    for family in (
        yolo_rows.YOLOV5,
        yolo_rows.YOLOV6,
        yolo_rows.YOLOV7,
        yolo.YOLOV8,
        yolo.YOLO_E2E,
        yolo_rows.YOLOX,
        separate_outputs.YOLO_NAS,
        separate_outputs.RTMDET,
        detr.DETR,
        detr.RTDETR,
        detr.RFDETR,
        paddledetection.PADDLE,
        yunet.YUNET,
    )
}
# By their tasks. Photos cannot check these, as any answer is plausible.
_UNTRIED = {family.name: family for family in (TEXT, EMBEDDING)}
_RUNNABLE_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
_AS_IT_IS = "--tensors serves any graph as it is"

# For each family that fits: the export, transposed if that was needed, and the evidence.
_Matches = dict[str, tuple[Export, Match]]


def identify(model: onnx.ModelProto, options: SourceOptions, folder: Path | None = None) -> ExportReading:
    """The reading that passes the checks. `folder` is where the export's companion files are."""
    export = None
    try:
        export, stated, size_is_open = _open_export(model, options, folder)
        return _read(export, stated, size_is_open, options)
    except BoxwrightError as error:
        if options.family not in _UNTRIED and (task := other_task(model, export)):
            raise BoxwrightError(f"this is {task}, and no family reads it; {_AS_IT_IS}") from error
        raise


def _read(
    export: Export, stated: StatedSettings, size_is_open: bool, options: SourceOptions
) -> ExportReading:
    if family := _UNTRIED.get(export.task.name):
        return _read_untried(export, family, stated, options)
    asked = options.family or stated.family
    if export.task.name != "detect":
        _refuse_contradiction(export)
    if asked and asked != CLASSIFIER.name:
        _named(asked)
    matches = _matches(export, asked)
    trial = PhotoTrial(trial_photos(options.trial_images, options.value_range))

    def reading(name: str, evidence: str = "") -> ExportReading:
        family, (fitting, match) = _able(export)[name], matches[name]
        if size_is_open and family.size != fitting.size:
            fitting = replace(fitting, size=family.size)
        return _reading(fitting, family, evidence or match.evidence, stated, options)

    def attempt(found: ExportReading) -> TrialOutcome:
        return TrialOutcome(found) if options.skip_checks else trial.run(found)

    certain = [name for name, (_, match) in matches.items() if match.certain]
    chosen = asked or (certain[0] if len(certain) == 1 else None)
    if chosen not in matches:
        if not matches and not is_undecoded(export.model):
            _refuse_contradiction(export)
        raise _no_choice(export, asked, [attempt(reading(name)) for name in matches])
    found = reading(chosen, "--family" if options.family else stated.origin if asked else "")
    values_stated = export.picture.integers or not {"mean", "std"}.isdisjoint(
        {*stated.recipe, *options.recipe}
    )
    if options.skip_checks or "std" in stated.recipe:
        outcome = attempt(found)._replace(values_settled=values_stated)
    else:
        outcome = trial.run_with_best_recipe(found, values_stated)
    if found.family.caution and not outcome.values_settled and "task" not in export.metadata:
        log.print(found.family.caution)
    if outcome.fault:
        if not options.labels and found.family in yolo.WITH_FIELDS and not export.cut:
            _refuse_contradiction(export)
        others = _passing([attempt(reading(name)) for name in matches if name != chosen])
        remedy = f"--family {others} passes the check" if others else "--skip-checks builds it all the same"
        if not others and export.leaves_task_open and found.family in yolo.WITH_FIELDS:
            remedy = f"{FLAGS_HINT}; {remedy}"
        raise BoxwrightError(f"as {chosen}, the model fails its check: {outcome.fault}; {remedy}")
    return outcome.reading


def _read_untried(
    export: Export, family: Family, stated: StatedSettings, options: SourceOptions
) -> ExportReading:
    if options.labels or options.multi_label is not None:
        raise BoxwrightError(f"a model of the family {family.name} has no labels to name or choose among")
    if not (export.picture.integers or stated.recipe or options.recipe or ALPHABET_KEY in export.metadata):
        log.print(family.caution)
    evidence = "--family" if options.family else "--alphabet" if options.alphabet else "its metadata"
    return replace(_reading(export, family, evidence, stated, options), labels=(family.name,))


def _open_export(
    model: onnx.ModelProto, options: SourceOptions, folder: Path | None
) -> tuple[Export, StatedSettings, bool]:
    """The export, what it states, and whether its size is left to the family."""
    metadata = metadata_of(model)
    model = normalised(model)
    dequantise_outputs(model)
    input_names = frozenset(value.name for value in model.graph.input)
    uncut = copy_of(model) if nms_nodes(model) else None
    cut = cut_nms(model)
    _refuse_plugins(model)
    picture = picture_input(model)
    if picture.integers:
        take_floats(model, picture.name)
    config = folder / INFER_CONFIG if folder and "image" in input_names else None
    stated = stated_in_infer_config(config) if config and config.is_file() else stated_in_metadata(metadata)
    size = stated_size(picture, metadata, options.size) or stated.size
    task = stated_task(metadata, options)
    usual_size = _UNTRIED.get(task.name, CLASSIFIER if task.name == "classify" else Family).size
    if task.name == TEXT.name and picture.height > 0:  # a reader often leaves only its width open
        usual_size = picture.height, usual_size[1]
    export = Export(model, metadata, size or usual_size, picture, cut, input_names, uncut, task)
    return export, stated, size is None


def _refuse_contradiction(export: Export) -> None:
    if export.task.width and yolo.has_own_nms(export):
        raise BoxwrightError("the graph's NMS takes only boxes and scores; export the model without NMS")
    if claim := contradiction(export.task, export.metadata, export.shapes):
        raise BoxwrightError(f"{claim}, but the graph gives {_outputs(export)}; {_AS_IT_IS}")


def _outputs(export: Export) -> str:
    pairs = zip(export.outputs, export.shapes, strict=True)
    return ", ".join(f"{name} {list(shape)}" for name, shape in pairs)[:300]


def _reading(
    export: Export, family: Family, evidence: str, stated: StatedSettings, options: SourceOptions
) -> ExportReading:
    changes = {**family.recipe_changes(export), **stated.recipe, **export.picture.recipe_changes}
    recipe = _recipe(family, export.size, changes, options)
    if export.task.name == "oriented" and recipe.resize == "stretch":
        raise BoxwrightError("an oriented box found in a stretched picture is no rectangle: use --resize fit")
    origin = stated.origin if stated.recipe else f"{family.name}'s usual recipe"
    origin += ", the integer input" * export.picture.integers + " and flags" * bool(options.recipe)
    return ExportReading(
        export, family, evidence, recipe, origin, stated.labels or family.labels, options=options
    )


def recipe_for(family: str, size: tuple[int, int], options: SourceOptions) -> Recipe:
    """A family's usual recipe, with the user's changes."""
    return _recipe(_named(family), size, {}, options)


def _recipe(
    family: Family, size: tuple[int, int], changes: Mapping[str, object], options: SourceOptions
) -> Recipe:
    fields = {**family.recipe, **changes, **options.recipe}
    if fields.get("resize") != "cover":
        if "short_side" in options.recipe:
            raise BoxwrightError("--short-side is for --resize cover")
        fields["short_side"] = 0
    return change_recipe(
        Recipe(height=size[0], width=size[1]), fields, may_crop=family in (CLASSIFIER, EMBEDDING)
    )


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


def _able(export: Export) -> dict[str, Family]:
    """The families that can do the export's task."""
    if export.task.name == "detect":
        return FAMILIES
    return {each.name: each for each in (yolo.WITH_FIELDS if export.task.width else [CLASSIFIER])}


def _matches(export: Export, asked: str | None) -> _Matches:
    """The families whose layout fits. If none is certain or asked for, a transposed head is tried too."""
    able = _able(export)
    matches = {name: (export, match) for name, family in able.items() if (match := family.match(export))}
    settled = asked in matches or any(match.certain for _, match in matches.values())
    if settled or export.cut or len(export.shapes[0]) != 3 or not export.is_dense:
        return matches
    turned = export.transposed()
    for name, family in able.items():
        if name not in matches and (match := family.match(turned)):
            certain = match.certain and "names" in export.metadata
            matches[name] = turned, Match(f"{match.evidence}, once transposed", certain)
    return matches


def _passing(outcomes: Sequence[TrialOutcome]) -> str:
    """The families to suggest: of those that pass the check, the ones that need the fewest corrections."""
    merits = {
        outcome.reading.family.name: (not outcome.crowded, -len(outcome.reading.corrections))
        for outcome in outcomes
        if not outcome.fault
    }
    return " or ".join(name for name, merit in merits.items() if merit == max(merits.values()))


def _no_choice(export: Export, asked: str | None, outcomes: Sequence[TrialOutcome]) -> BoxwrightError:
    outputs = _outputs(export)
    if export.cut and export.cut.inputs:
        outputs = f"boxes and scores through {export.cut.operator}"
    start = f"the outputs ({outputs}) are not those of {asked}; " if asked else ""
    if passing := _passing(outcomes):
        unsaid = f"the file does not say which family it is: its outputs ({outputs}) fit {passing}"
        return BoxwrightError(f"{start}they fit {passing}" if asked else f"{unsaid}; choose with --family")
    start = start or f"no family has these outputs ({outputs}); "
    if outcomes:
        lead = f"{start}read by their shapes," if asked else f"the outputs ({outputs}) fail the check:"
        return BoxwrightError(f"{lead} {outcomes[0].fault}; {_AS_IT_IS}")
    if are_class_scores(export.shapes):
        return BoxwrightError(f"{start}{_AS_IT_IS}, and --family {CLASSIFIER.name} serves a classifier")
    if is_undecoded(export.model) and (len(export.shapes) > 1 or len(export.shapes[0]) > 2):
        return BoxwrightError(f"{start}if this is a detector, {UNDECODED}; {_AS_IT_IS}")
    return BoxwrightError(start + f"{FLAGS_HINT}; " * export.leaves_task_open + _AS_IT_IS)
