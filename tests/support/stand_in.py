"""A tiny file with the layout and metadata of a stock YOLOv8 export, for tests that start from `build`."""

import numpy as np
import onnx
from PIL import Image

from boxwright_tools.datasets.label_files import COCO
from tests.support.graphs import blob_picture, parse_graph

_SIDE = 640
_STRIDES = (8, 16, 32)


def save_yolov8(path):
    """Each cell of stride 32 that is mostly red is a person of the cell's size. Nothing else is found."""
    weights = np.zeros((80, 3, 1, 1), np.float32)
    weights[0, :, 0, 0] = (16, -8, -8)
    levels = "\n".join(
        f"""cells{stride} = AveragePool<kernel_shape=[{stride},{stride}], strides=[{stride},{stride}]>(images)
        map{stride} = Conv(cells{stride}, weights, bias{stride})
        logits{stride} = Reshape(map{stride}, flat)"""
        for stride in _STRIDES
    )
    model = parse_graph(
        f"""yolov8 (float[batch,3,{_SIDE},{_SIDE}] images) => (float[batch,84,8400] output0) {{
            {levels}
            logits = Concat<axis=2>(logits8, logits16, logits32)
            scores = Sigmoid(logits)
            best = ReduceMax<axes=[1]>(scores)
            nothing = Mul(best, zero)
            boxes = Add(nothing, cells)
            output0 = Concat<axis=1>(boxes, scores)
        }}""",
        weights=weights,
        flat=np.array([0, 80, -1]),
        zero=np.float32(0),
        cells=np.concatenate([_cells(stride) for stride in _STRIDES], axis=1)[None],
        **{f"bias{stride}": np.full(80, -12 if stride == 32 else -30, np.float32) for stride in _STRIDES},
    )
    for index, node in enumerate(model.graph.node):
        node.name = f"/model/{node.op_type}_{index}"
    metadata = {
        "author": "Ultralytics",
        "description": "Ultralytics YOLOv8n model",
        "task": "detect",
        "stride": "32",
        "imgsz": str([_SIDE, _SIDE]),
        "names": str(dict(enumerate(COCO))),
    }
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def save_photo(path, column=3):
    """A 640x512 JPEG in which the stand-in finds one person. Returns that box's corners."""
    box = (column * 32, 64, column * 32 + 32, 96)
    Image.fromarray(blob_picture(512, _SIDE, (box, (255, 0, 0)))).save(path, quality=95)
    return box


def _cells(stride):
    """[4,N]: the centre and size of each cell, row by row."""
    centres = (np.arange(_SIDE // stride, dtype=np.float32) + 0.5) * stride
    x, y = (grid.ravel() for grid in np.meshgrid(centres, centres))
    return np.stack([x, y, np.full_like(x, stride), np.full_like(x, stride)])
