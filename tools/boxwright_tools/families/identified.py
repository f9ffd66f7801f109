"""One way to read an export: its family, its recipe, and how its boxes differ from the family's."""

from dataclasses import dataclass, field
from enum import Enum

from boxwright.manifest import Recipe
from boxwright_tools.families.export import Export
from boxwright_tools.families.family import Family
from boxwright_tools.prepared.source_options import SourceOptions


class Correction(Enum):
    """What a trial can show that the shapes do not. Each value ends the sentence "Its boxes ..."."""

    CENTRES = "are a centre and a size"
    CORNERS = "are corners"
    Y_FIRST = "have y before x"
    FRACTIONS = "are fractions of the input"
    NMS = "need NMS"


@dataclass(frozen=True)
class Identified:
    export: Export
    family: Family
    evidence: str
    recipe: Recipe
    recipe_origin: str
    labels: tuple[str, ...] | None  # the export's own
    corrections: frozenset[Correction] = frozenset()
    notes: tuple[str, ...] = ()  # what the check saw, for the user
    highest_class: int = 0  # of those that the check saw
    options: SourceOptions = field(default_factory=SourceOptions)
