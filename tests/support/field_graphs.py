"""Tiny models with fields or a second stage, whose right answers are known."""

import numpy as np
from msgspec.structs import replace
from onnx import compose

from boxwright.manifest import CANDIDATES, ChainStage, Detector, Field, Graph, Recipe, TensorSpec
from boxwright_client import contract
from boxwright_tools.repository.prepared_model import Prepared, join_stage
from tests.support.graphs import parse_graph

SHADES = ("dark", "bright, or white")
CORNER_POINTS = Field(output=contract.DET_KEYPOINTS, shape=(2, 3), geometry="points")
ORIENTED = Field(output=contract.DET_ORIENTED, shape=(5,), geometry="oriented_box")
# What each field's values are made of: a row for each of x1, y1, x2, y2, score and class.
_MIXES = {
    CORNER_POINTS: np.eye(6)[:, [0, 1, 4, 2, 3, 4]],
    ORIENTED: [
        [0.5, 0, -1, 0, 0],
        [0, 0.5, 0, -1, 0],
        [0.5, 0, 1, 0, 0],
        [0, 0.5, 0, 1, 0],
        [0] * 5,
        [0] * 5,
    ],
}


def with_fields(prepared, *fields):
    """Its points are its box's two corners, and its oriented box is its box."""
    detector = prepared.manifest.detector
    mix = np.hstack([np.eye(6), *[_MIXES[field] for field in fields]]).astype(np.float32)
    shape = (detector.outputs[0].shape[0], mix.shape[1])
    widen = parse_graph(
        f"""widen (float[batch,{shape[0]},6] rows) => (float[batch,{shape[0]},{shape[1]}] wide) {{
            wide = MatMul(rows, mix)
        }}""",
        mix=mix,
    )
    widen.graph.node[0].name += "/widen"
    model = compose.merge_models(prepared.graphs["model.onnx"], widen, [(CANDIDATES, "rows")])
    swapped = {CANDIDATES: "wide", "wide": CANDIDATES}
    for names in [names for node in model.graph.node for names in (node.input, node.output)]:
        names[:] = [swapped.get(name, name) for name in names]
    for port in (*model.graph.output, *model.graph.value_info):
        port.name = swapped.get(port.name, port.name)
    outputs = (TensorSpec(CANDIDATES, "float32", shape), *detector.outputs[1:])
    return _changed(prepared, {"model.onnx": model}, fields=fields, outputs=outputs)


def with_shade_classifier(prepared, class_ids=None, **settings):
    return with_stage(prepared, shade_classifier(prepared.manifest), class_ids, **settings)


def shade_classifier(manifest):
    """A picture's strongest channel is its score for "bright", and the rest is for "dark"."""
    graph = parse_graph(
        """shades (uint8[batch,8,8,3] pixels) => (float[batch,2,6] candidates) {
            values = Cast<to=1>(pixels)
            means = ReduceMean<axes=[1], keepdims=0>(values)
            strongest = ReduceMax<axes=[2]>(means)
            brightness = ReduceMean<axes=[1]>(strongest)
            scores = Mul(brightness, slopes)
            candidates = Add(scores, rows)
        }""",
        slopes=np.float32([[[0, 0, 0, 0, -1, 0], [0, 0, 0, 0, 1, 0]]]) / np.float32(255),
        rows=np.float32([[[-99, -99, 99, 99, 1, 0], [-99, -99, 99, 99, 0, 1]]]),
    )
    classifier = Detector(
        recipe=Recipe(height=8, width=8, resize="cover", short_side=8, interpolation="antialiased_bicubic"),
        network=(Graph(file="shades.onnx"),),
        outputs=(TensorSpec(CANDIDATES, "float32", (2, 6)),),
        labels=SHADES,
        nms=False,
        classifies=True,
    )
    return Prepared(replace(manifest, model=classifier), {"shades.onnx": graph})


def with_stage(prepared, network, class_ids=None, name="second", most_objects=1000, **settings):
    class_ids = tuple(range(len(prepared.manifest.detector.labels))) if class_ids is None else class_ids
    stage = ChainStage(
        name=name, model=network.manifest.detector, class_ids=class_ids, most_objects=most_objects, **settings
    )
    return join_stage(prepared, stage, network)


def _changed(prepared, graphs, **changes):
    manifest = replace(prepared.manifest, model=replace(prepared.manifest.detector, **changes))
    return Prepared(manifest, prepared.graphs | graphs)
