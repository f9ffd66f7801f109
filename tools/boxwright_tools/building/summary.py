"""A model in words, for `build` and `inspect`."""

from collections.abc import Sequence

from boxwright.manifest import Detector, Field, Graph, Manifest, Plan, Precision, Recipe
from boxwright_client import contract
from boxwright_client.pixel_values import ValueRange

_LABELS_SHOWN = 4


def describe_model(manifest: Manifest) -> list[str]:
    model = manifest.model
    if not isinstance(model, Detector):
        sides = (("input", model.inputs), ("output", model.outputs))
        return [line(side, f"{s.name} {s.dtype} {list(s.shape)}") for side, specs in sides for s in specs]
    return [
        line("family", manifest.provenance.family),
        *describe_recipe(model.recipe),
        *_describe_range(manifest.serving.limits.value_range),
        line("labels", describe_labels(model.labels)),
        describe_findings(model.task, model.fields, model.nms),
        describe_batching(_is_batched(model)),
        *_describe_second_stage(model, manifest.precision),
    ]


def _describe_range(value_range: ValueRange | None) -> list[str]:
    if value_range is None:
        return []
    return [
        line("range", "each picture's own" if value_range == "auto" else "{:g}:{:g}".format(*value_range))
    ]


def _describe_second_stage(detector: Detector, precision: Precision) -> list[str]:
    if (stage := detector.second_stage) is None:
        return []
    classifier = stage.classifier
    wanted = [detector.labels[class_id] for class_id in stage.class_ids or ()]
    source = stage.provenance.source if stage.provenance else "a classifier"
    source += f" in {stage.precision}" * (stage.precision != precision)
    details = [
        *describe_recipe(classifier.recipe),
        line("labels", describe_labels(classifier.labels)),
        describe_batching(_is_batched(classifier)),
    ]
    boxes = f"the boxes of these labels: {describe_labels(wanted)}" if wanted else "every box"
    return [line("then", f"{source}, on {boxes}"), *(line("", detail) for detail in details)]


def _is_batched(model: Detector) -> bool:
    return all(step.batched for step in model.network if isinstance(step, Graph | Plan))


def describe_findings(task: contract.Task, fields: Sequence[Field], nms: bool) -> str:
    kinds = {"classify": ["the whole picture's classes"], "segment": ["boxes", "masks"]}.get(task, ["boxes"])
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


def describe_recipe(recipe: Recipe) -> list[str]:
    resize = f"{recipe.resize}, {recipe.interpolation}"
    if recipe.resize != "stretch":
        last = f"pad {_numbers(recipe.pad)}" if recipe.resize == "fit" else f"short side {recipe.short_side}"
        resize += f", rounding {recipe.rounding}, placement {recipe.placement}, {last}"
    if recipe.resize == "fit" and recipe.margin:
        resize += f", margin {recipe.margin}"
    return [
        line("size", f"{recipe.height}x{recipe.width}"),
        line("resize", resize),
        line("values", f"{recipe.channel_order}, mean {_numbers(recipe.mean)}, std {_numbers(recipe.std)}"),
    ]


def describe_labels(labels: Sequence[str]) -> str:
    more = ", ..." if len(labels) > _LABELS_SHOWN else ""
    shown = (f'"{label}"' if "," in label else label for label in labels[:_LABELS_SHOWN])
    return f"{len(labels)} ({', '.join(shown)}{more})"


def line(heading: str, text: str) -> str:
    return f"{heading:<10}{text}"


def _numbers(values: Sequence[float]) -> str:
    """As the flags take them."""
    return ",".join(f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values))
