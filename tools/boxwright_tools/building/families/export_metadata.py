"""What an export states about itself: in its metadata, or in PaddleDetection's `infer_cfg.yml`."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from boxwright_client.errors import BoxwrightError
from boxwright_tools.datasets.label_files import by_id, embedded_labels, labels_in

INFER_CONFIG = "infer_cfg.yml"
_RFDETR_KEY = "rfdetr_inference"
_MOST_CLASSES = 1_000_000
# OpenCV's codes.
_INTERPOLATIONS = {1: "bilinear", 2: "bicubic"}


@dataclass(frozen=True)
class StatedSettings:
    origin: str
    family: str | None = None
    size: tuple[int, int] | None = None
    recipe: Mapping[str, object] = field(default_factory=dict)
    labels: tuple[str, ...] | None = None


class _RfDetrMetadata(msgspec.Struct):
    means: list[float]
    stds: list[float]
    resize_antialias: bool = False
    class_id_to_name: dict[Annotated[int, msgspec.Meta(ge=0, lt=_MOST_CLASSES)], str] = {}


def stated_in_metadata(metadata: Mapping[str, str]) -> StatedSettings:
    if _RFDETR_KEY in metadata:
        return _stated_by_rfdetr(metadata[_RFDETR_KEY])
    try:
        recipe = dict(json.loads(metadata.get("boxwright.recipe", "{}")))
    except (TypeError, ValueError) as error:
        raise BoxwrightError(f"the model's boxwright.recipe is not a JSON object: {error}") from error
    family = metadata.get("boxwright.family")
    return StatedSettings("the model's metadata", family, None, recipe, embedded_labels(metadata))


def keypoint_names(metadata: Mapping[str, str], class_count: int, points: int) -> tuple[tuple[str, ...], ...]:
    """Ultralytics' `kpt_names`, by class id. Empty unless every list in it has a name for every point."""
    try:
        stated = msgspec.convert(ast.literal_eval(metadata["kpt_names"]), dict[int, list[str]], strict=False)
    except (KeyError, SyntaxError, TypeError, ValueError, msgspec.ValidationError):
        return ()
    if {len(names) for names in stated.values()} != {points}:
        return ()
    return tuple(tuple(stated.get(class_id, ())) for class_id in range(class_count))


def _stated_by_rfdetr(text: str) -> StatedSettings:
    try:
        stated = msgspec.json.decode(text, type=_RfDetrMetadata)
        labels = by_id(stated.class_id_to_name) if stated.class_id_to_name else None
    except (msgspec.DecodeError, ValueError) as error:
        raise BoxwrightError(f"cannot use the model's {_RFDETR_KEY} metadata: {error}") from error
    recipe = {
        "mean": [round(255 * value, 6) for value in stated.means],
        "std": [round(255 * value, 6) for value in stated.stds],
        "interpolation": "antialiased" if stated.resize_antialias else "bilinear",
    }
    return StatedSettings("RF-DETR's metadata", recipe=recipe, labels=labels)


def stated_in_infer_config(path: Path) -> StatedSettings:
    try:
        content = path.read_bytes()
        recipe: dict[str, Any] = {"mean": (0, 0, 0), "std": (1, 1, 1)}
        for step in yaml.safe_load(content)["Preprocess"]:
            recipe |= _step_recipe(step)
        names = yaml.load(content, yaml.BaseLoader).get("label_list")
        size = recipe.pop("size", None)
        return StatedSettings(INFER_CONFIG, "paddle", size, recipe, labels_in(names) if names else None)
    except KeyError as error:
        raise BoxwrightError(f"cannot use {path}: it lacks {error}") from error
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise BoxwrightError(f"cannot use {path}: {' '.join(str(error).split())}") from error


def _step_recipe(step: Mapping[str, Any]) -> dict[str, object]:
    kind = step["type"]
    if kind == "Resize":
        return _resize_recipe(step)
    if kind == "NormalizeImage":
        scale = 255 if step.get("is_scale", True) else 1
        plain = step.get("norm_type", "mean_std") != "mean_std"
        mean, std = ([0] * 3, [1] * 3) if plain else (step["mean"], step["std"])
        return {
            "mean": [float(value) * scale for value in mean],
            "std": [float(value) * scale for value in std],
        }
    if kind == "Pad":
        return {"pad": [round(value) for value in step.get("fill_value", [114] * 3)]}
    if kind in ("Permute", "PadStride"):
        return {}
    raise ValueError(f"its preprocessing step {kind} is not one that Boxwright can do")


def _resize_recipe(step: Mapping[str, Any]) -> dict[str, object]:
    target, code = step["target_size"], step.get("interp", 1)
    height, width = (target, target) if isinstance(target, int) else target
    if code not in _INTERPOLATIONS:
        raise ValueError(f"its interp is {code}, and only 1 (bilinear) and 2 (bicubic) can be done")
    resize = (
        {"resize": "fit", "placement": "top_left"} if step.get("keep_ratio", True) else {"resize": "stretch"}
    )
    return {"size": (int(height), int(width)), "interpolation": _INTERPOLATIONS[code], **resize}
