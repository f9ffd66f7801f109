"""Exports a DETR-style detector from the Hugging Face hub to ONNX, at one network size and any batch.

The graph takes normalised `pixel_values`, and `pixel_mask` where pictures are padded rather than stretched.
It gives `logits` and `pred_boxes`. Its metadata holds the labels, the family and the recipe.
"""

import hashlib
import inspect
import json
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import onnx

from boxwright.cache import cache_root, write_atomically
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

_MODEL_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_MODEL_FILE_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".pt", ".pth", ".pdmodel")
_OUTPUTS = ("logits", "pred_boxes")
# The first opset that the exporter writes natively. It keeps layer norms whole, which FP16 needs.
_OPSET = 18
_STRIDE = 32
# Part of the cache key: raise it when the same weights and size would give another file.
_EXPORT_FORMAT = 1


def is_model_name(source: str) -> bool:
    """Whether `source` reads as OWNER/MODEL, and not as a mistyped path to a model file."""
    return bool(_MODEL_NAME.fullmatch(source)) and not source.lower().endswith(_MODEL_FILE_SUFFIXES)


def export_model(name: str, size: tuple[int, int] | None = None) -> Path:
    """The cached ONNX export of a hub model, or of a `save_pretrained` folder. `size` is height, width."""
    model, processor = _load(name)
    height, width = size or _usual_size(processor)
    # Stretching a picture costs DETR 0.026 AP, because it was trained on padded ones.
    padded = not processor.size.get("height") and "pixel_mask" in inspect.signature(model.forward).parameters
    recipe = _recipe(processor, padded)
    metadata = {
        "names": json.dumps(_labels(model.config)),
        "boxwright.recipe": json.dumps(recipe),
    }
    folder = cache_root() / "exports" / f"{_fingerprint(model, metadata)}-{height}x{width}"
    path = folder / f"{Path(name).name}.onnx"
    if not path.is_file():
        log.print(f"Exporting {name} to ONNX at {height}x{width}; this is done once")
        graph = _to_onnx(name, model, height, width, padded)
        family = _family(name, graph, model.config.num_labels)
        onnx.helper.set_model_props(graph, {**metadata, "boxwright.family": family})
        write_atomically(path, graph.SerializeToString())
    return path


def _load(name: str) -> tuple[Any, Any]:
    import transformers
    from safetensors import SafetensorError

    log.print(f"Loading {name}")
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            name, trust_remote_code=False, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise BoxwrightError(
            f"cannot load {name} as a Hugging Face detector: {_first_line(error)}"
        ) from error
    # transformers fills what a checkpoint lacks with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise BoxwrightError(f"{name} is not a trained detector: it has no weights for {missing[0]}")
    return model.float().eval(), processor


def _usual_size(processor: Any) -> tuple[int, int]:
    size = processor.size
    if short_side := size.get("shortest_edge"):
        # What the processor makes of a 4:3 photo, to the nearest whole cell of the backbone.
        return short_side, round(short_side * 4 / 3 / _STRIDE) * _STRIDE
    height, width = (size.get(side) or size.get(f"max_{side}") for side in ("height", "width"))
    if not (height and width):
        raise BoxwrightError("this model's image processor names no input size: pass --size HxW")
    return height, width


def _labels(config: Any) -> list[str]:
    return [config.id2label.get(index, str(index)) for index in range(config.num_labels)]


def _recipe(processor: Any, padded: bool) -> dict[str, object]:
    full_scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0
    unscaled = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
    mean, std = ([round(value * full_scale, 6) for value in values] for values in unscaled)
    # The mean colour is the processor's padding of zero, once normalised.
    padding = {"resize": "fit", "placement": "top_left", "pad": [round(value) for value in mean]}
    return {"mean": mean, "std": std, **(padding if padded else {"resize": "stretch"})}


def _fingerprint(model: Any, metadata: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps([_EXPORT_FORMAT, metadata, model.config.to_json_string()]).encode())
    for weight in model.state_dict().values():
        digest.update(weight.contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def _to_onnx(name: str, model: Any, height: int, width: int, padded: bool) -> onnx.ModelProto:
    import torch

    # A batch of one would be taken for a constant.
    examples = {"pixel_values": torch.zeros(2, 3, height, width)}
    if padded:
        examples["pixel_mask"] = torch.ones(2, height, width, dtype=torch.int64)
    batch = torch.export.Dim.DYNAMIC

    class BoxesOnly(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
            outputs = self.model(**dict(zip(examples, tensors, strict=True)))
            return tuple(outputs[output] for output in _OUTPUTS)

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                BoxesOnly().eval(),
                (list(examples.values()),),
                input_names=list(examples),
                output_names=list(_OUTPUTS),
                dynamic_shapes=([{0: batch} for _ in examples],),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = _first_line(error.__cause__ or error)
        raise BoxwrightError(f"cannot export {name} at {height}x{width}: {reason}") from error
    graph: onnx.ModelProto = program.model_proto
    # The exporter's notes are stack traces, with this machine's paths.
    for node in graph.graph.node:
        node.ClearField("metadata_props")
    return graph


def _family(name: str, graph: onnx.ModelProto, label_count: int) -> str:
    """A head with a no-object column is trained with softmax, and one without it with sigmoid."""
    columns = graph.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    if columns not in (label_count, label_count + 1):
        raise BoxwrightError(f"{name} has {label_count} labels but gives {columns} scores for each box")
    return "detr" if columns > label_count else "rtdetr"


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
