"""Graphs and ready engines served unchanged, and ready engines served as detectors."""

from boxwright_tools.building.tensors.engine_detector import prepare_engine_detector
from boxwright_tools.building.tensors.engine_file import is_engine
from boxwright_tools.building.tensors.engine_ports import describe_engine
from boxwright_tools.building.tensors.native import publish_native
from boxwright_tools.building.tensors.shape_ranges import with_shape_ranges
from boxwright_tools.building.tensors.tensor_model import prepare_tensors

__all__ = [
    "describe_engine",
    "is_engine",
    "prepare_engine_detector",
    "prepare_tensors",
    "publish_native",
    "with_shape_ranges",
]
