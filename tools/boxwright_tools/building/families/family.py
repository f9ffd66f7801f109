"""What a family is, and one reading of an export as a member of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from boxwright.manifest import Recipe
from boxwright_tools.building.families.export import Export
from boxwright_tools.building.families.head import Head, HeadBuilder
from boxwright_tools.building.source_options import SourceOptions

# A mean and a std for red, green and blue, on the 0-255 scale.
Values = dict[str, tuple[float, float, float]]
IMAGENET: Values = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
UNIT_RANGE: Values = {"mean": (0, 0, 0), "std": (255, 255, 255)}
UNSCALED: Values = {"mean": (0, 0, 0), "std": (1, 1, 1)}


class Match(NamedTuple):
    """Says that an export has a family's layout. It is `certain` if no other family could have it."""

    evidence: str
    certain: bool = False


@dataclass(frozen=True)
class Family:
    name: str
    match: Callable[[Export], Match | None]
    head: Callable[[HeadBuilder], Head]
    recipe: Mapping[str, object]  # the fields that differ from `Recipe`'s defaults
    # Further changes to the recipe, for particular forms of export.
    recipe_changes: Callable[[Export], Mapping[str, object]] = lambda _: {}
    size: tuple[int, int] = (640, 640)  # for an export that leaves its size open
    caution: str = ""  # shown when the export, the user and the trial all leave the mean and std open
    decodes: bool = False  # whether `head` applies the grid to an export that has not
    labels: tuple[str, ...] | None = None  # if its models all know the same, and do not name them
    trained_with: tuple[Values, ...] = ()  # the means and stds to try, if its models differ
    # True if the first of `trained_with` may not be assumed, so that the trial or the user must choose.
    leaves_values_open: Callable[[Export], bool] = lambda _: False


class Correction(Enum):
    """A fix for a family's head that the checks found necessary. Each value completes "Its boxes ..."."""

    CENTRES = "are a centre and a size"
    CORNERS = "are corners"
    Y_FIRST = "have y before x"
    FRACTIONS = "are fractions of the input"
    NMS = "need NMS"


@dataclass(frozen=True)
class ExportReading:
    """An export read as a member of one family, with one recipe."""

    export: Export
    family: Family
    evidence: str
    recipe: Recipe
    recipe_origin: str
    labels: tuple[str, ...] | None  # the class names in the export, if it has any
    corrections: frozenset[Correction] = frozenset()
    notes: tuple[str, ...] = ()  # what the check saw, for the user
    highest_class: int = 0  # the highest class id that the check saw
    options: SourceOptions = field(default_factory=SourceOptions)
