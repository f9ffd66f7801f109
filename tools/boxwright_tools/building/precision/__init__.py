"""FP16, INT8 and FP8, written into the graph and checked against FP32."""

from boxwright_tools.building.precision.options import PrecisionOptions
from boxwright_tools.building.precision.reduction import apply_options

__all__ = ["PrecisionOptions", "apply_options"]
