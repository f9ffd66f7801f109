"""Turns a source into a published model version. `model_build` runs the steps in order."""

from boxwright_tools.building.model_build import BuildOptions, build_model, default_name

__all__ = ["BuildOptions", "build_model", "default_name"]
