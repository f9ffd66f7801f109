"""Tiny detectors whose right answers are known."""

from dataclasses import replace

import numpy as np
import onnx
from msgspec import structs
from onnx import numpy_helper

from boxwright.manifest import (
    CANDIDATES,
    COEFFICIENTS,
    PROTOTYPES,
    Detector,
    Graph,
    Manifest,
    Provenance,
    Recipe,
    Serving,
    Shape,
    TensorSpec,
)
from boxwright_tools.repository.prepared_model import Prepared

COLOURS = ("red", "green", "blue")
_HEADER = '<ir_version: 8, opset_import: ["": 17]>'


def parse_graph(text, **constants):
    """A model from ONNX's text syntax, with arrays as its initialisers."""
    model = onnx.parser.parse_model(f"{_HEADER}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    for index, node in enumerate(model.graph.node):
        node.name = f"boxwright/head/{index}"
    return model


def known_detector(candidates, recipe=None, labels=COLOURS, nms=True, serving=None):
    """Emits the same [A,6] rows (x1, y1, x2, y2, score, class in network pixels) for every picture."""
    recipe = recipe or Recipe(height=64, width=64)
    rows = np.asarray(candidates, np.float32).reshape(1, -1, 6)
    model = parse_graph(
        f"""known (uint8[batch,{recipe.height},{recipe.width},3] pixels)
            => (float[batch,{rows.shape[1]},6] candidates) {{
            values = Cast<to=1>(pixels)
            largest = ReduceMax<axes=[1,2], keepdims=0>(values)
            one_each = ReduceMax<axes=[1], keepdims=1>(largest)
            lifted = Unsqueeze(one_each, last_axis)
            nothing = Min(lifted, zero)
            candidates = Add(nothing, rows)
        }}""",
        rows=rows,
        zero=np.float32(0),
        last_axis=np.array([2]),
    )
    outputs = (TensorSpec(CANDIDATES, "float32", rows.shape[1:]),)
    return _prepared(model, serving, recipe=recipe, outputs=outputs, labels=tuple(labels), nms=nms)


def blob_detector(recipe=None, masks=False, serving=None):
    """Finds one box around all strongly red pixels (class 0), one around green (1), one around blue (2).

    A pixel is red where red leads both other channels by over 64. The score is the largest lead over 255,
    so (204, 0, 0) scores 0.8. With `masks`, those pixels are the mask.
    """
    recipe = recipe or Recipe(height=128, width=128)
    height, width = recipe.height, recipe.width
    outputs = [TensorSpec(CANDIDATES, "float32", (3, 6))]
    ports = mask_nodes = ""
    if masks:
        outputs += [
            TensorSpec(COEFFICIENTS, "float32", (3, 3)),
            TensorSpec(PROTOTYPES, "float32", (3, height, width)),
        ]
        ports = f", float[batch,3,3] coefficients, float[batch,3,{height},{width}] prototypes"
        mask_nodes = "prototypes = Sub(lit, half)\ncoefficients = Add(nothing, identity)"
    model = parse_graph(
        f"""blobs (uint8[batch,{height},{width},3] pixels) => (float[batch,3,6] candidates{ports}) {{
            values = Cast<to=1>(pixels)
            planes = Transpose<perm=[0,3,1,2]>(values)
            next = Gather<axis=1>(planes, next_channel)
            previous = Gather<axis=1>(planes, previous_channel)
            rival = Max(next, previous)
            lead = Sub(planes, rival)
            is_lit = Greater(lead, least_lead)
            lit = Cast<to=1>(is_lit)
            lit_lead = Mul(lit, lead)
            row_leads = ReduceMax<axes=[3], keepdims=0>(lit_lead)
            best_lead = ReduceMax<axes=[2]>(row_leads)
            score = Div(best_lead, full)
            {_extent_nodes("x", axis=2)}
            {_extent_nodes("y", axis=3)}
            nothing = Min(score, zero)
            class = Add(nothing, classes)
            candidates = Concat<axis=2>(x1, y1, x2, y2, score, class)
            {mask_nodes}
        }}""",
        next_channel=np.array([1, 2, 0]),
        previous_channel=np.array([2, 0, 1]),
        least_lead=np.float32(64),
        full=np.float32(255),
        zero=np.float32(0),
        classes=np.arange(3, dtype=np.float32).reshape(1, 3, 1),
        **_extent_constants("x", width),
        **_extent_constants("y", height),
        **({"half": np.float32(0.5), "identity": np.eye(3, dtype=np.float32)[None]} if masks else {}),
    )
    kind = "prototypes" if masks else None
    return _prepared(model, serving, recipe=recipe, outputs=tuple(outputs), labels=COLOURS, masks=kind)


def with_wide_shape(make, side=128, **options):
    """The square detector that `make` gives, with a further shape that is half as high."""
    square, wide = (make(Recipe(height=height, width=side), **options) for height in (side, side // 2))
    (constants,) = wide.graphs.values()
    del constants.graph.node[:]
    shape = Shape(height=side // 2, width=side, file="wide.onnx", outputs=wide.manifest.detector.outputs)
    model = structs.replace(square.manifest.detector, shapes=(shape,))
    return replace(
        square, manifest=structs.replace(square.manifest, model=model), constants={shape.file: constants}
    )


def blob_picture(height, width, *blobs):
    """A grey RGB picture with a rectangle for each ((x1, y1, x2, y2), (red, green, blue))."""
    picture = np.full((height, width, 3), 114, np.uint8)
    for (x1, y1, x2, y2), colour in blobs:
        picture[y1:y2, x1:x2] = colour
    return picture


def _extent_nodes(name, axis):
    return f"""{name}_lit = ReduceMax<axes=[{axis}], keepdims=0>(lit)
        {name}_ends = Mul({name}_lit, {name}_rising)
        {name}2 = ReduceMax<axes=[2]>({name}_ends)
        {name}_rests = Mul({name}_lit, {name}_falling)
        {name}_rest = ReduceMax<axes=[2]>({name}_rests)
        {name}1 = Sub({name}_length, {name}_rest)"""


def _extent_constants(name, length):
    rising = np.arange(1, length + 1, dtype=np.float32).reshape(1, 1, -1)
    return {
        f"{name}_rising": rising,
        f"{name}_falling": rising[..., ::-1],
        f"{name}_length": np.float32(length),
    }


def _prepared(model, serving, **detector):
    manifest = Manifest(
        model=Detector(network=(Graph(file="model.onnx"),), **detector),
        serving=serving or Serving(),
        provenance=Provenance(source="generated", sha256="", family="test", boxwright_version="0"),
    )
    return Prepared(manifest, {"model.onnx": model})
