"""Triton model repositories: writing versions into them, and reading them back."""

from boxwright_tools.repository.changes import publish
from boxwright_tools.repository.contents import current_folder, current_version, list_models, open_model
from boxwright_tools.repository.defaults import default_serving
from boxwright_tools.repository.names import check_name

__all__ = [
    "check_name",
    "current_folder",
    "current_version",
    "default_serving",
    "list_models",
    "open_model",
    "publish",
]
