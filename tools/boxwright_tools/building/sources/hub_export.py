"""Loads a Hugging Face model with its image processor, and exports it to ONNX once."""

import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from boxwright.cache import cache_entry, write_atomically
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log

# The first opset that the exporter writes natively. It keeps layer norms whole, which FP16 needs.
_OPSET = 18
# Part of the cache key: raise it when the same weights and size would give another file.
_EXPORT_FORMAT = 1


def load(name: str, auto_class: str, kind: str, **config_changes: object) -> tuple[Any, Any]:
    """The model, loaded by transformers' `auto_class`, and its processor. `kind` names it in errors."""
    import transformers
    from safetensors import SafetensorError

    log.print(f"Loading {name}")
    transformers.logging.set_verbosity_error()
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, report = getattr(transformers, auto_class).from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
            **config_changes,
        )
    except (OSError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        raise BoxwrightError(f"cannot load {name} as a Hugging Face {kind}: {_first_line(error)}") from error
    # transformers fills what a checkpoint lacks with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise BoxwrightError(f"{name} is not a trained {kind}: it has no weights for {missing[0]}")
    return model.float().eval(), processor


def metadata_for(model: Any, recipe: Mapping[str, object]) -> dict[str, str]:
    labels = [model.config.id2label.get(index, str(index)) for index in range(model.config.num_labels)]
    return {"names": json.dumps(labels), "boxwright.recipe": json.dumps(recipe)}


def normalisation(processor: Any) -> dict[str, list[float]]:
    """The `mean` and `std` of a recipe."""
    full_scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0
    unscaled = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0] * 3, [1] * 3)
    mean, std = ([round(value * full_scale, 6) for value in values] for values in unscaled)
    return {"mean": mean, "std": std}


def cached_export(
    name: str,
    model: Any,
    metadata: Mapping[str, str],
    size: tuple[int, int] | None,
    export: Callable[[], onnx.ModelProto],
) -> Path:
    """The cached ONNX file, with `metadata` added. `export` is called only if the cache lacks it.

    `size` is None for the model's text encoder.
    """
    sides = "{}x{}".format(*size) if size else "text"
    with cache_entry("exports", f"{_fingerprint(model, metadata)}-{sides}") as folder:
        path = folder / f"{Path(name).name}.onnx"
        if not path.is_file():
            what = f"{name} to ONNX at {sides}" if size else f"the text encoder of {name} to ONNX"
            log.print(f"Exporting {what}; this is done once")
            graph = export()
            graph.metadata_props.extend(
                onnx.StringStringEntryProto(key=k, value=v) for k, v in metadata.items()
            )
            write_atomically(path, graph.SerializeToString())
    return path


def to_onnx(
    name: str,
    model: Any,
    run: Callable[..., Sequence[Any]],
    examples: Mapping[str, Any],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """Exports `run(model, **inputs)`. The examples need a batch of two, since a batch of one stays fixed."""
    import torch

    class Exported(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
            return tuple(run(self.model, **dict(zip(examples, tensors, strict=True))))

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                Exported().eval(),
                (list(examples.values()),),
                input_names=list(examples),
                output_names=list(outputs),
                dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in examples],),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        height, width = next(iter(examples.values())).shape[-2:]
        reason = _first_line(error.__cause__ or error)
        raise BoxwrightError(f"cannot export {name} at {height}x{width}: {reason}") from error
    graph: onnx.ModelProto = program.model_proto
    # The exporter's notes are stack traces, with this machine's paths.
    for part in (graph, *graph.graph.node):
        part.ClearField("metadata_props")
    return graph


def _fingerprint(model: Any, metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps([_EXPORT_FORMAT, metadata, model.config.to_json_string()]).encode())
    for weight in model.state_dict().values():
        digest.update(weight.contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
