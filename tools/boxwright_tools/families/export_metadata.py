"""What an export states about itself: in its metadata, or in PaddleDetection's `infer_cfg.yml`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from boxwright_client.errors import BoxwrightError
from boxwright_tools.prepared.labels import embedded_labels, labels_in

INFER_CONFIG = "infer_cfg.yml"
# OpenCV's codes.
_INTERPOLATIONS = {1: "bilinear", 2: "bicubic"}


@dataclass(frozen=True)
class Stated:
    origin: str
    family: str | None = None
    size: tuple[int, int] | None = None
    recipe: Mapping[str, object] = field(default_factory=dict)
    labels: tuple[str, ...] | None = None


def stated_in_metadata(metadata: Mapping[str, str]) -> Stated:
    try:
        recipe = dict(json.loads(metadata.get("boxwright.recipe", "{}")))
    except (TypeError, ValueError) as error:
        raise BoxwrightError(f"the model's boxwright.recipe is not a JSON object: {error}") from error
    family = metadata.get("boxwright.family")
    return Stated("the model's metadata", family, None, recipe, embedded_labels(metadata))


def stated_in_infer_config(path: Path) -> Stated:
    try:
        content = path.read_bytes()
        recipe: dict[str, Any] = {"mean": (0, 0, 0), "std": (1, 1, 1)}
        for step in yaml.safe_load(content)["Preprocess"]:
            recipe |= _step_recipe(step)
        names = yaml.load(content, yaml.BaseLoader).get("label_list")
        size = recipe.pop("size", None)
        return Stated(INFER_CONFIG, "paddle", size, recipe, labels_in(names) if names else None)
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
