"""What the user said about a source. Everything else is read from the source itself."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import msgspec

from boxwright.manifest import Provenance, Recipe
from boxwright_client.errors import BoxwrightError
from boxwright_client.pixel_values import ValueRange


@dataclass(frozen=True)
class SourceOptions:
    family: str | None = None
    size: tuple[int, int] | None = None  # height, width
    labels: str | None = None  # a file, or "coco"
    recipe: Mapping[str, object] = field(default_factory=dict)  # fields of `Recipe` to override
    tensors: bool = False
    mask_rule: str | None = None  # the project whose way of pasting a Mask R-CNN's masks to follow
    trial_images: Path | None = None  # a folder of pictures to check the model on, besides our own photos
    skip_checks: bool = False
    keypoints: tuple[int, int] | None = None  # the points of each object, and the columns of each point
    oriented: bool = False
    alphabet: str | None = None  # a text reader's characters, or a file with one on each line
    blank: str | None = None  # the one of those that stands for no character
    ctc: bool | None = None  # whether a character that repeats counts once; None follows the graph's shapes
    multi_label: bool | None = None  # whether a box can have several labels; None follows the family
    # The anchors of a Mask R-CNN checkpoint, if they are not torchvision's defaults.
    anchor_sizes: tuple[float, ...] | None = None  # from the finest level to the coarsest
    anchor_ratios: tuple[float, ...] | None = None  # height over width
    value_range: ValueRange | None = None  # how files of more than 8 bits a value are read
    engine_iou: float | None = None  # the IoU threshold of a ready engine's NMS
    engine_score: float | None = None  # and its score threshold
    # For a model that reads text: the words around each prompt, and the most prompts in a request.
    prompt_template: str | None = None
    max_prompts: int | None = None

    def override(self, recipe: Recipe) -> Recipe:
        """`recipe` with the user's changes. Its size is left alone, since a graph may fix it."""
        return change_recipe(recipe, self.recipe)


def change_recipe(recipe: Recipe, changes: Mapping[str, object], may_crop: bool = False) -> Recipe:
    if changes.get("resize") == "cover" and not may_crop:
        raise BoxwrightError("--resize cover crops objects away, so it is only for a classifier")
    try:
        changed = msgspec.convert({**msgspec.structs.asdict(recipe), **changes}, Recipe)
    except msgspec.ValidationError as error:
        raise BoxwrightError(f"the recipe is not valid: {error}") from error
    if not all(map(math.isfinite, changed.mean + changed.std)) or min(changed.std) <= 0:
        raise BoxwrightError(f"mean must be finite and std above 0, not {changed.mean} and {changed.std}")
    return changed


def channel_text(values: Sequence[float]) -> str:
    """A value for each channel, written as --mean, --std and --pad take them."""
    return ",".join(f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values))


def provenance_of(path: Path, family: str) -> Provenance:
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Provenance(source=path.name, sha256=digest, family=family, boxwright_version=version("boxwright"))
