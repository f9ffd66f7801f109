"""Tiny exports of a text reader, an embedding, and a classifier with two heads."""

import numpy as np
from onnx import helper

from tests.support.graphs import parse_graph

_LAYOUTS = {
    "steps": ("batch,8,3", "Transpose<perm=[0,2,1]>(columns)"),
    "classes first": ("batch,3,8", "Identity(columns)"),
    "steps first": ("8,batch,3", "Transpose<perm=[2,0,1]>(columns)"),
    "flat": ("batch,24", "Flatten(steps)"),
}


def strip(codes, height=64):
    """A picture that `reader_export` reads as these eight classes: red is 0, green 1 and blue 2."""
    return np.tile(255 * np.eye(3, dtype=np.uint8)[codes].repeat(8, axis=0), (height, 1, 1))


def reader_export(layout="steps"):
    """Each of its eight steps has a logit for each channel of an eighth of the picture."""
    shape, last = _LAYOUTS[layout]
    return _named(
        parse_graph(
            f"""reader (float[batch,3,16,64] images) => (float[{shape}] logits) {{
                cells = Conv<strides=[16,8]>(images, weights)
                columns = ReduceMax<axes=[2], keepdims=0>(cells)
                steps = Transpose<perm=[0,2,1]>(columns)
                logits = {last}
            }}""",
            weights=np.tile(np.eye(3, dtype=np.float32)[..., None, None] / 8, (1, 1, 16, 8)),
        )
    )


def embedding_export():
    """Its vector is the picture's mean colour."""
    return _named(
        parse_graph(
            """embedding (float[batch,3,32,32] images) => (float[batch,3,1,1] features) {
                planes = Conv(images, weights)
                features = GlobalAveragePool(planes)
            }""",
            weights=np.eye(3, dtype=np.float32)[..., None, None],
        )
    )


def heads_export():
    """`colour` has each channel's mean as a logit, and `mood` has twice those of blue and red."""
    model = parse_graph(
        """heads (float[batch,3,32,32] images) => (float[batch,3] colour, float[batch,2] mood) {
            colour = ReduceMean<axes=[2,3], keepdims=0>(images)
            pair = Gather<axis=1>(colour, blue_and_red)
            mood = Add(pair, pair)
        }""",
        blue_and_red=np.array([2, 0]),
    )
    helper.set_model_props(
        model, {"task": "classify", "names": str(["red", "green", "blue", "cold", "warm"])}
    )
    return _named(model)


def _named(model):
    for index, node in enumerate(model.graph.node):
        node.name = f"/model/{index}"
    return model
