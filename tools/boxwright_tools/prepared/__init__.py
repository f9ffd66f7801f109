"""A model between its source and a repository: the user's options, its labels and its files."""

from boxwright_tools.prepared.prepared_model import Prepared

__all__ = ["Prepared"]
