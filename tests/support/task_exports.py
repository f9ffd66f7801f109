"""Tiny files with the layouts and metadata of Ultralytics' exports for its other tasks.

The detectors find what `blob_detector` finds: a box around the pixels of each of red, green and blue.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from boxwright.manifest import Recipe
from boxwright_tools.building import sources
from boxwright_tools.building.graphs import surgery
from boxwright_tools.building.graphs.builder import GraphBuilder
from boxwright_tools.building.source_options import SourceOptions
from tests.support.graphs import COLOURS, blob_detector, parse_graph

SIDE = 128
ANGLES = (0.5, 0.0, -2.0)  # of each colour's oriented box
_CELLS = sum((SIDE // stride) ** 2 for stride in (8, 16, 32))


def prepared_from(export, **options):
    """What `build` makes of an export, before its precision. The options are those of `SourceOptions`."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(export, Path(folder, "tiny.onnx"))
        return sources.prepare(str(Path(folder, "tiny.onnx")), SourceOptions(**options))


def keypoints_of(box, points=17, columns=3):
    """[points,3]: where `pose_export` puts them, evenly along the box's diagonal, and their confidences."""
    along = np.linspace(0, 1, points)[:, None]
    confidences = np.linspace(0.95, 0.55, points) if columns == 3 else np.ones(points)
    return np.column_stack([(1 - along) * box[:2] + along * box[2:], confidences]).astype(np.float32)


def pose_export(points=17, columns=3, end_to_end=False):
    net = _Blobs()
    offsets, *corners = (keypoints_of(box, points)[:, :columns] for box in (np.zeros(4), *np.eye(4)))
    weights = np.stack([(each - offsets).ravel() for each in corners])
    keypoints = net.op("Add", net.op("MatMul", net.corners, weights), offsets.ravel())
    head = net.ranked(net.corners, keypoints) if end_to_end else net.raw(keypoints)
    return _finished(net, head, task="pose", kpt_shape=[points, columns], end2end=end_to_end)


def oriented_export(end_to_end=False):
    """Each colour's box, turned about its centre by that colour's angle."""
    net = _Blobs()
    angles = net.op("Add", "nothing", np.array(ANGLES, np.float32)[:, None])
    head = net.ranked(net.centred, angles) if end_to_end else net.raw(angles)
    return _finished(net, head, task="obb", end2end=end_to_end)


def classifier_export(side=32, softmax=True):
    """The classes are the three colours. Each one's logit is 8 times its channel's mean, from 0 to 1."""
    model = parse_graph(f"classifier (float[batch,3,{side},{side}] images) => (float[batch,3] output0) {{}}")
    net = GraphBuilder(model, "/model/")
    planes = net.op("Conv", "images", 8 * np.eye(3, dtype=np.float32)[..., None, None])
    logits = net.op("Flatten", net.op("GlobalAveragePool", planes))
    return _finished(
        net, net.op("Softmax", logits) if softmax else logits, task="classify", imgsz=[side, side]
    )


class _Blobs(GraphBuilder):
    """`corners`, `centred` and `scores` have a row for each colour."""

    def __init__(self):
        blobs = blob_detector(Recipe(height=SIDE, width=SIDE)).graphs["model.onnx"]
        super().__init__(blobs, "/model/")
        body = [node for node in blobs.graph.node if node.output[0] not in ("values", "planes")]
        del blobs.graph.node[:]
        surgery.replace_all(blobs.graph.input, [surgery.declare("images", "float32", (3, SIDE, SIDE))])
        self.op("Conv", "images", 255 * np.eye(3, dtype=np.float32)[..., None, None], output="planes")
        blobs.graph.node.extend(body)
        for index, node in enumerate(blobs.graph.node):
            node.name = f"/model/blobs/{node.op_type}_{index}"
        near, far = self.concat(["x1", "y1"], 2), self.concat(["x2", "y2"], 2)
        self.corners, self.scores = self.concat([near, far], 2), "score"
        centres = self.op("Mul", self.op("Add", near, far), 0.5)
        self.centred = self.concat([centres, self.op("Sub", far, near)], 2)

    def ranked(self, boxes, further):
        return self.concat([boxes, self.scores, "class", further], 2)

    def raw(self, further):
        rows = self.concat(
            [self.centred, self.op("Mul", self.scores, np.eye(3, dtype=np.float32)), further], 2
        )
        return self.op("Pad", self.transpose(rows, 0, 2, 1), self.integers(0, 0, 0, 0, 0, _CELLS - 3))


def _finished(net, head, **metadata):
    net.op("Identity", head, output="output0")
    surgery.keep_outputs(net.model, ["output0"])
    metadata = {"author": "Ultralytics", "imgsz": [SIDE, SIDE], "names": dict(enumerate(COLOURS))} | metadata
    helper.set_model_props(net.model, {key: str(value) for key, value in metadata.items()})
    return net.model
