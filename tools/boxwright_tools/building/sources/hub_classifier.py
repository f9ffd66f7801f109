"""Exports a Hugging Face or timm model to ONNX, for its classes or its embedding. It states its recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import Pixels
from boxwright_tools.building.families.task import CLASSIFIER_FAMILY, EMBEDDING_FAMILY
from boxwright_tools.building.sources import hub_export
from boxwright_tools.building.sources.hub_tasks import read_config
from boxwright_tools.building.sources.measured_recipe import MeasuredRecipe, crop_window, measure_recipe
from boxwright_tools.console import log

# Mean differences in grey levels. Rounding causes less than the first, and another filter less than the
# second.
_SAME, _ALIKE = 0.5, 8.0


def export_classifier(name: str, size: tuple[int, int] | None = None) -> Path:
    """The cached export of a hub model or a folder. Another `size` keeps the share that is cropped away."""
    model, processor = hub_export.load(
        name, "AutoModelForImageClassification", "classifier", **_mended(read_config(name))
    )
    if model.config.problem_type == "regression" or not model.config.num_labels:
        raise BoxwrightError(f"{name} gives no class scores; export it to ONNX and build that with --tensors")
    # The rule of transformers' own pipeline.
    independent = model.config.problem_type == "multi_label_classification" or model.config.num_labels == 1

    def probabilities(outputs: Any) -> Any:
        return outputs.logits.sigmoid() if independent else outputs.logits.softmax(1)

    return _export(name, model, _measured(name, processor), size, CLASSIFIER_FAMILY, probabilities)


def export_embedding(name: str, size: tuple[int, int] | None = None) -> Path:
    """As `export_classifier`. The graph gives the pooled features, or else the first token's."""
    model, processor = hub_export.load(name, "AutoModel", "image model", **_mended(read_config(name)))
    if model.main_input_name != "pixel_values":
        raise BoxwrightError(
            f"{name} needs more than a picture; export its image encoder to ONNX, and build that"
        )

    def features(outputs: Any) -> Any:
        pooled = getattr(outputs, "pooler_output", None)
        return outputs.last_hidden_state[:, 0] if pooled is None else pooled

    return _export(name, model, _measured(name, processor), size, EMBEDDING_FAMILY, features)


def _export(
    name: str,
    model: Any,
    measured: MeasuredRecipe,
    size: tuple[int, int] | None,
    family: str,
    answer: Callable[[Any], Any],
) -> Path:
    """`answer` makes the graph's only output from the model's."""
    import torch

    recipe, crop, _ = _resized(measured, size) if size else measured
    size = recipe.height, recipe.width
    fields = {k: v for k, v in msgspec.structs.asdict(recipe).items() if k not in ("height", "width")}
    metadata = hub_export.metadata_for(model, fields) | {"boxwright.family": family}

    def run(network: Any, pixel_values: Any) -> list[Any]:
        rows, columns = crop_window(size, crop)
        kept = pixel_values if crop == size else pixel_values[..., rows, columns]
        return [answer(network(pixel_values=kept))]

    examples = {"pixel_values": torch.zeros(2, 3, *size)}
    output = "probabilities" if family == CLASSIFIER_FAMILY else "features"
    return hub_export.cached_export(
        name,
        model,
        metadata | {"boxwright.crop": str(list(crop))},
        size,
        lambda: hub_export.to_onnx(name, model, run, examples, [output]),
    )


def _mended(config: dict[str, Any]) -> dict[str, object]:
    """Drops the class count from timm's saved arguments, because transformers would pass it twice."""
    arguments = config.get("model_args")
    if not isinstance(arguments, dict):
        return {}
    return {"model_args": {key: value for key, value in arguments.items() if key != "num_classes"}}


def _measured(name: str, processor: Any) -> MeasuredRecipe:
    def preprocess(rgb: Pixels) -> NDArray[np.float32]:
        return np.asarray(processor(images=Image.fromarray(rgb), return_tensors="pt")["pixel_values"][0])

    remedy = "export it to ONNX, and build that with --family classifier and the recipe's flags"
    try:
        measured = measure_recipe(preprocess)
    except (BoxwrightError, RuntimeError, ValueError) as error:
        raise BoxwrightError(f"cannot follow {name}'s preprocessing: {error}; {remedy}") from error
    gap = f"the nearest recipe is {measured.difference:.1f} grey levels from {name}'s own, on average"
    if not measured.difference <= _ALIKE:
        raise BoxwrightError(f"{gap}; {remedy}")
    if measured.difference > _SAME:
        log.print(f"warning: {gap}, so its scores will differ a little.")
    return measured


def _resized(measured: MeasuredRecipe, size: tuple[int, int]) -> MeasuredRecipe:
    recipe, crop, _ = measured
    down, across = (new / old for new, old in zip(size, (recipe.height, recipe.width), strict=True))
    short_side = recipe.short_side * max(size) // max(recipe.height, recipe.width)
    return measured._replace(
        recipe=msgspec.structs.replace(recipe, height=size[0], width=size[1], short_side=short_side),
        crop=(round(crop[0] * down), round(crop[1] * across)),
    )
