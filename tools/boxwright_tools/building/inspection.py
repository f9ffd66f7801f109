"""Describes a built model, or what `build` would make of a source, in lines for the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from boxwright.cuda.engines import tensorrt_api
from boxwright.manifest import (
    BuilderOptions,
    ChainStage,
    Detector,
    Field,
    Graph,
    Manifest,
    Plan,
    Precision,
    Prompting,
    Recipe,
    Shape,
)
from boxwright_client import contract
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import ValueRange
from boxwright_tools.building import families, tensors
from boxwright_tools.building.chains import StageOptions
from boxwright_tools.building.graphs.builder import opset_of
from boxwright_tools.building.graphs.onnx_file import load_onnx, stored_precision
from boxwright_tools.building.graphs.surgery import fed_inputs
from boxwright_tools.building.model_build import prepare_stages, tensorrt_problems
from boxwright_tools.building.source_options import SourceOptions, channel_text
from boxwright_tools.building.sources import kinds
from boxwright_tools.building.tensors.signature import describe
from boxwright_tools.datasets.label_files import choose_labels

_LABELS_SHOWN = 4
_FINDINGS = {
    "classify": "the whole picture's classes",
    "text": "the whole picture's text",
    "embedding": "the whole picture's embedding",
    "segment": "boxes and masks",
}


def inspect_source(source: str, options: SourceOptions, stages: Sequence[StageOptions] = ()) -> Iterator[str]:
    """Yields the lines to print. Where `build` would fail, this raises the same error after those lines."""
    kind = kinds.kind_of(source)
    if kind == "engine" and not stages:
        yield from tensors.describe_engine(Path(source))
        return
    if kind not in ("checkpoint", "engine") and not kinds.reads_text(source):
        model = load_onnx(kinds.model_file(source, options))
        yield from _describe_graph(model)
        has_anchors = options.anchor_sizes or options.anchor_ratios  # which `prepare_stages` refuses
        if not (stages or has_anchors or kinds.is_maskrcnn(model, options)):
            yield from _describe_family(
                families.identify(model, options, kinds.companion_folder(source)), options
            )
            return
    prepared = prepare_stages(source, options, stages)
    yield from describe_model(prepared.manifest)
    yield from _describe_tensorrt("as a detector", list(prepared.graphs.values()))


def _describe_graph(model: onnx.ModelProto) -> Iterator[str]:
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unnamed program"
    yield line("graph", f"opset {opset_of(model)}, {stored_precision(model)}, written by {producer}")
    yield from (line("input", _tensor(value)) for value in fed_inputs(model))
    yield from (line("output", _tensor(value)) for value in model.graph.output)
    yield from _describe_tensorrt("unchanged (--tensors)", [model])


def _describe_family(found: families.ExportReading, options: SourceOptions) -> Iterator[str]:
    yield line("family", f"{found.family.name}, from {found.evidence}")
    yield line("recipe", f"from {found.recipe_origin}")
    yield from describe_recipe(found.recipe)
    if found.export.cut:
        yield line("NMS", f"{found.export.cut.operator} is cut off by build")
    yield from (line("check", note) for note in found.notes)
    model, head, batched = families.wrap_graph(found)
    yield line("classes", str(head.class_count or "not stated by the graph"))
    if options.labels or found.labels:
        yield line("labels", describe_labels(choose_labels(options.labels, found.labels, head.class_count)))
    else:
        yield line("labels", "none: build needs --labels")
    yield describe_findings("segment" if head.masks else found.export.task.name, head.fields, head.nms)
    if head.multi_label:
        yield line("a box", "can have several labels")
    yield describe_batching(batched)
    role = {"classify": "classifier", "text": "reader", "embedding": "model of embeddings"}.get(
        found.export.task.name, "detector"
    )
    yield from _describe_tensorrt(f"as a {role}", [model])


def _tensor(value: onnx.ValueInfoProto) -> str:
    tensor = value.type.tensor_type
    sides = (side.dim_param or (side.dim_value if side.dim_value > 0 else "?") for side in tensor.shape.dim)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if tensor.elem_type else "untyped"
    return f"{value.name} {dtype} [{', '.join(map(str, sides))}]"


def _describe_tensorrt(state: str, graphs: list[onnx.ModelProto]) -> list[str]:
    try:
        tensorrt, problems = tensorrt_api.version(), tensorrt_problems(graphs, BuilderOptions())
    except BoxwrightError as error:
        return [line("TensorRT", f"{state}: not checked, because {error}")]
    findings = [f"cannot build it, because {problem}" for problem in problems] or ["has every operator"]
    return [line("TensorRT", f"{state}: {tensorrt} {finding}") for finding in findings]


def describe_model(manifest: Manifest) -> list[str]:
    model = manifest.model
    if not isinstance(model, Detector):
        sides = (("input", model.inputs), ("output", model.outputs))
        return [line(side, describe(spec)) for side, specs in sides for spec in specs]
    return [
        line("family", manifest.provenance.family),
        *describe_recipe(model.recipe, model.shapes),
        *_describe_range(manifest.serving.limits.value_range),
        line("labels", describe_labels(model.labels) if model.labels else "none"),
        *_describe_prompting(model.prompting),
        describe_findings(model.task, model.fields, model.nms),
        describe_batching(_is_batched(model)),
        *(text for stage in model.stages for text in _describe_stage(model, stage, manifest.precision)),
    ]


def _describe_prompting(prompting: Prompting | None) -> list[str]:
    if prompting is None:
        return []
    return [
        line("prompts", f"up to {prompting.most_prompts} in a request's classes, as {prompting.template!r}"),
        line("defaults", f"score {prompting.score_threshold:g}, IoU {prompting.iou_threshold:g}"),
    ]


def _describe_range(value_range: ValueRange | None) -> list[str]:
    if value_range is None:
        return []
    return [
        line("range", "each picture's own" if value_range == "auto" else "{:g}:{:g}".format(*value_range))
    ]


def _describe_stage(chain: Detector, stage: ChainStage, precision: Precision) -> list[str]:
    model, labels = stage.model, chain.served_labels
    source = stage.provenance.source if stage.provenance else "a network"
    source = f"{stage.name}: " * (stage.name != contract.UNNAMED_STAGE) + source
    source += f" in {stage.precision}" * (stage.precision != precision)
    answers = [f"{answer.name} ({answer.kind})" for answer in stage.answers]
    details = [
        *describe_recipe(model.recipe),
        line("labels", describe_labels(model.labels)),
        line("answers", ", ".join(answers))
        if answers
        else describe_findings(model.task, model.fields, model.nms),
        describe_batching(_is_batched(model)),
        line("limit", f"{stage.most_objects:,} objects in a picture"),
    ]
    boxes = f"the boxes of these labels: {describe_labels([labels[each] for each in stage.class_ids])}"
    if stage.prompts:
        boxes = f"the boxes of these prompts: {describe_labels(stage.prompts)}"
    elif stage.class_ids == tuple(range(len(chain.labels))):
        boxes = "every box of the first detector"
    return [line("then", f"{source}, on {boxes}"), *(line("", detail) for detail in details)]


def _is_batched(model: Detector) -> bool:
    return all(step.batched for step in model.network if isinstance(step, Graph | Plan))


def describe_findings(task: contract.Task, fields: Sequence[Field], nms: bool) -> str:
    kinds = [_FINDINGS.get(task, "boxes")]
    for field in fields:
        count = f"{field.shape[0]} " if field.geometry == "points" else ""
        kinds.append(count + contract.FIELDS[field.output].attribute.replace("_", " "))
    return line("finds", " and ".join(kinds) + ", with NMS" * nms)


def describe_batching(batched: bool) -> str:
    return line("batching", "yes" if batched else "no: the graph takes one image at a time")


def describe_serving(manifest: Manifest) -> str:
    serving = manifest.serving
    runtime = "TensorRT on the GPU" if serving.device == "gpu" else "ONNX Runtime on the CPU"
    layout = f", {serving.layout}" if isinstance(manifest.model, Detector) else ""
    ready = any(isinstance(step, Plan) for step in manifest.steps)
    precision = "the engine's own precision" if ready else manifest.precision
    return line("serving", f"{runtime}, {precision}{layout}, up to {serving.max_batch} a batch")


def describe_recipe(recipe: Recipe, shapes: Sequence[Shape] = ()) -> list[str]:
    resize = f"{recipe.resize}, {recipe.interpolation}"
    if recipe.resize == "fit_height":
        resize += f", pad {channel_text(recipe.pad)}"
    elif recipe.resize != "stretch":
        pad = channel_text(recipe.pad)
        last = f"pad {pad}" if recipe.resize == "fit" else f"short side {recipe.short_side}"
        resize += f", rounding {recipe.rounding}, placement {recipe.placement}, {last}"
    if recipe.resize == "fit" and recipe.margin:
        resize += f", margin {recipe.margin}"
    mean, std = channel_text(recipe.mean), channel_text(recipe.std)
    further = "".join(f", {shape.height}x{shape.width}" for shape in shapes)
    return [
        line("size", f"{recipe.height}x{recipe.width}{further}"),
        line("resize", resize),
        line("values", f"{recipe.channel_order}, mean {mean}, std {std}"),
    ]


def describe_labels(labels: Sequence[str]) -> str:
    more = ", ..." if len(labels) > _LABELS_SHOWN else ""
    shown = (f'"{label}"' if "," in label else label for label in labels[:_LABELS_SHOWN])
    return f"{len(labels)} ({', '.join(shown)}{more})"


def line(heading: str, text: str) -> str:
    return f"{heading:<10}{text}"
