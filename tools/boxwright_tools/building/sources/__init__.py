"""From a file, a folder or a model's name to a prepared model."""

from boxwright_tools.building.sources.kinds import prepare

__all__ = ["prepare"]
