"""Detector families. Each wraps an export so that it takes the pipeline's pixels and gives candidates."""

from boxwright_tools.building.families.family import Identified
from boxwright_tools.building.families.identification import FAMILIES, identify, recipe_for
from boxwright_tools.building.families.wrapper import wrap, wrap_graph

__all__ = ["FAMILIES", "Identified", "identify", "recipe_for", "wrap", "wrap_graph"]
