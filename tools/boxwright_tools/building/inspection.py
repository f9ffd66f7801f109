"""What `build` would make of a source, without building it."""

from collections.abc import Iterator
from pathlib import Path

import onnx

from boxwright.cuda.engines import tensorrt_api
from boxwright.manifest import BuilderOptions
from boxwright_client.errors import BoxwrightError
from boxwright_tools import families, tensors
from boxwright_tools.building.from_source import prepare_stages, tensorrt_problems
from boxwright_tools.building.second_stage import SecondStageOptions
from boxwright_tools.building.summary import (
    describe_batching,
    describe_findings,
    describe_labels,
    describe_model,
    describe_recipe,
    line,
)
from boxwright_tools.graphs.builder import opset_of
from boxwright_tools.graphs.loading import load_onnx, stored_precision
from boxwright_tools.prepared.labels import choose_labels
from boxwright_tools.prepared.source_options import SourceOptions
from boxwright_tools.sources import kinds


def inspect_source(
    source: str, options: SourceOptions, second: SecondStageOptions | None = None
) -> Iterator[str]:
    """Lines to print. Where `build` would stop, its error is raised after the lines that could be had."""
    kind = kinds.kind_of(source)
    if kind == "engine" and not second:
        yield from tensors.describe_engine(Path(source))
        return
    if kind not in ("checkpoint", "engine"):
        model = load_onnx(kinds.model_file(source, options))
        yield from _describe_graph(model)
        has_anchors = options.anchor_sizes or options.anchor_ratios  # which `prepare_stages` refuses
        if not (second or has_anchors or kinds.is_maskrcnn(model, options)):
            yield from _describe_family(
                families.identify(model, options, kinds.companion_folder(source)), options
            )
            return
    prepared = prepare_stages(source, options, second)
    yield from describe_model(prepared.manifest)
    yield from _describe_tensorrt("as a detector", list(prepared.graphs.values()))


def _describe_graph(model: onnx.ModelProto) -> Iterator[str]:
    producer = f"{model.producer_name} {model.producer_version}".strip() or "an unnamed program"
    yield line("graph", f"opset {opset_of(model)}, {stored_precision(model)}, written by {producer}")
    weights = {weight.name for weight in model.graph.initializer}
    yield from (line("input", _tensor(value)) for value in model.graph.input if value.name not in weights)
    yield from (line("output", _tensor(value)) for value in model.graph.output)
    yield from _describe_tensorrt("unchanged (--tensors)", [model])


def _describe_family(found: families.Identified, options: SourceOptions) -> Iterator[str]:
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
    role = "classifier" if found.export.task.name == "classify" else "detector"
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
