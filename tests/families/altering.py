"""Changes to a finished export."""

import numpy as np
import onnx

from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import GraphBuilder


def restated(export, **changes):
    """None removes a key, and with no changes all of them go."""
    metadata = {entry.key: entry.value for entry in export.metadata_props} | changes if changes else {}
    onnx.helper.set_model_props(export, {key: value for key, value in metadata.items() if value is not None})
    return export


def rewritten(export, change):
    builder = GraphBuilder(export, "/changed/")
    surgery.keep_outputs(export, [change(builder, "output0")])
    return export


def scaled(export, factors):
    """A raw head with each of its rows multiplied."""
    factors = np.array(factors, np.float32)[:, None]
    return rewritten(export, lambda builder, head: builder.op("Mul", head, factors))
