"""Exports a DETR-style detector from the Hugging Face hub to ONNX, at one network size and any batch.

The graph takes normalised `pixel_values`, and `pixel_mask` where pictures are padded rather than stretched.
It gives `logits` and `pred_boxes`. Its metadata holds the labels, the family and the recipe.
"""

import inspect
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.sources import hub_export

_MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_MODEL_FILE_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".pt", ".pth", ".pdmodel")
_OUTPUTS = ("logits", "pred_boxes")
_STRIDE = 32


def is_model_name(source: str) -> bool:
    """Whether `source` reads as OWNER/MODEL, and not as a mistyped path to a model file."""
    return bool(_MODEL_NAME.fullmatch(source)) and not source.lower().endswith(_MODEL_FILE_SUFFIXES)


def export_model(name: str, size: tuple[int, int] | None = None) -> Path:
    """The cached ONNX export of a hub model, or of a `save_pretrained` folder. `size` is height, width."""
    model, processor = hub_export.load(name, "AutoModelForObjectDetection", "detector")
    is_rfdetr = model.config.model_type == "rf_detr"
    height, width = _rfdetr_size(model, processor, size) if is_rfdetr else size or _usual_size(processor)
    # Stretching a picture costs DETR 0.026 AP, because it was trained on padded ones.
    stretched = is_rfdetr or processor.size.get("height")
    padded = not stretched and "pixel_mask" in inspect.signature(model.forward).parameters
    metadata = hub_export.metadata_for(model, _recipe(processor, padded))
    return hub_export.cached_export(
        name, model, metadata, (height, width), lambda: _to_onnx(name, model, height, width, padded)
    )


def _usual_size(processor: Any) -> tuple[int, int]:
    size = processor.size
    if short_side := size.get("shortest_edge"):
        # What the processor makes of a 4:3 photo, to the nearest whole cell of the backbone.
        return short_side, round(short_side * 4 / 3 / _STRIDE) * _STRIDE
    height, width = (size.get(side) or size.get(f"max_{side}") for side in ("height", "width"))
    if not (height and width):
        raise BoxwrightError("this model's image processor names no input size: pass --size HxW")
    return height, width


def _rfdetr_size(model: Any, processor: Any, asked: tuple[int, int] | None) -> tuple[int, int]:
    """A size in whole windows of RF-DETR's backbone, which its processor's default sizes are not."""
    backbone = model.config.backbone_config
    step = int(np.max(backbone.patch_size)) * backbone.num_windows
    size = asked or (processor.size.get("height"), processor.size.get("width"))
    if not all(size):
        # The base model keeps DINOv2's 518, and runs at the next size up, 560.
        size = tuple(-(-int(side) // step) * step for side in np.broadcast_to(backbone.image_size, 2))
    height, width = size
    if height % step or width % step:
        raise BoxwrightError(f"this RF-DETR cannot take {height}x{width}: give --size in multiples of {step}")
    return height, width


def _recipe(processor: Any, padded: bool) -> dict[str, object]:
    values = hub_export.normalisation(processor)
    # The mean colour is the processor's padding of zero, once normalised.
    padding = {"resize": "fit", "placement": "top_left", "pad": [round(value) for value in values["mean"]]}
    recipe: dict[str, object] = {**values, **(padding if padded else {"resize": "stretch"})}
    if type(processor).__name__.startswith("RfDetr"):  # the only one that does not antialias
        recipe["interpolation"] = "bilinear"
    return recipe


def _to_onnx(name: str, model: Any, height: int, width: int, padded: bool) -> onnx.ModelProto:
    import torch

    # D-FINE asserts on the values of tensors, for which ONNX has no operator.
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"
    examples = {"pixel_values": torch.zeros(2, 3, height, width)}
    if padded:
        examples["pixel_mask"] = torch.ones(2, height, width, dtype=torch.int64)

    def boxes_only(network: Any, **inputs: Any) -> list[Any]:
        outputs = network(**inputs)
        return [outputs[output] for output in _OUTPUTS]

    graph = hub_export.to_onnx(name, model, boxes_only, examples, _OUTPUTS)
    onnx.helper.set_model_props(graph, {"boxwright.family": _family(name, graph, model.config.num_labels)})
    return graph


def _family(name: str, graph: onnx.ModelProto, label_count: int) -> str:
    """A head with a no-object column is trained with softmax, and one without it with sigmoid."""
    columns = graph.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    if columns not in (label_count, label_count + 1):
        raise BoxwrightError(f"{name} has {label_count} labels but gives {columns} scores for each box")
    return "detr" if columns > label_count else "rtdetr"
