"""Recognises an export's family, and wraps it so that it takes the pipeline's pixels and gives candidates."""

from boxwright_tools.building.families.family import ExportReading
from boxwright_tools.building.families.further_shapes import with_further_shapes
from boxwright_tools.building.families.identification import identify, recipe_for
from boxwright_tools.building.families.wrapper import wrap, wrap_graph

__all__ = ["ExportReading", "identify", "recipe_for", "with_further_shapes", "wrap", "wrap_graph"]
