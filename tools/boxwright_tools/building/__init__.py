"""The steps of a build in order, from a source to a published version, and what it reports."""

from boxwright_tools.building.model_build import BuildOptions, Built, build_model, default_name

__all__ = ["BuildOptions", "Built", "build_model", "default_name"]
