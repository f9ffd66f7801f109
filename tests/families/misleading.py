"""Tiny graphs whose shapes are a known family's, and whose meaning may not be."""

import numpy as np
from onnx import TensorProto, helper

from tests.families import exports
from tests.families.exports import ULTRALYTICS, Network

# Of `red_spotter`, whose picture needs room to move.
HEIGHT, WIDTH = 128, 192
_SWAP = (1, 0, 3, 2)


def _unchanged(_, tensor):
    return tensor


def with_nms(
    y_first=False,
    fractions=False,
    gives="x1y1x2y2",
    batch=1,
    threshold=0.25,
    supplied_threshold=False,
    hidden_class=None,
    boxes=_unchanged,
    scores=_unchanged,
    classes=_unchanged,
):
    """Ends in ONNX's NMS, and gives rows of picture, class, score and box. Functions act after the NMS."""
    net = Network(batch=batch)
    corners, table = exports.corners(), net.emit(exports.scores().T)
    fed = corners / ([exports.WIDTH, exports.HEIGHT] * 2) if fractions else corners
    least = net.constant([threshold])
    if supplied_threshold:
        least = "score_threshold"
        net.model.graph.input.append(helper.make_tensor_value_info(least, TensorProto.FLOAT, [1]))
    limits = (net.integers(100), net.constant([0.5]), least)
    kept = net.op("NonMaxSuppression", net.emit(fed[:, _SWAP] if y_first else fed), table, *limits)
    if hidden_class is not None:
        shown = net.op("Not", net.op("Equal", net.slice(kept, 1, 1, 2), net.integers(hidden_class)))
        kept = net.op("Compress", kept, net.reshape(shown, -1), axis=0)
    given = {"x1y1x2y2": corners, "y1x1y2x2": corners[:, _SWAP], "cxcywh": exports.centred(corners)}[gives]
    columns = [
        net.cast(net.slice(kept, 1, 0, 1)),
        classes(net, net.cast(net.slice(kept, 1, 1, 2))),
        scores(net, net.reshape(net.op("GatherND", table, kept), -1, 1)),
        boxes(net, net.op("GatherND", net.emit(given), net.op("Gather", kept, net.integers(0, 2), axis=1))),
    ]
    return net.finish(**{f"batch_class_score_{gives}": net.concat(columns, 1)})


def red_spotter(form):
    """YOLOv8's layout with no metadata. Each cell of stride 8 scores its redness, and is its own box."""
    net = Network(size=(HEIGHT, WIDTH))
    maps, cells = [], []
    for stride in exports.STRIDES:
        weights = np.zeros((3, 3, stride, stride), np.float32)
        weights[0] = np.reshape([12, -6, -6], (3, 1, 1)) / stride**2
        bias = np.float32([-8 if stride == 8 else -30, -30, -30])
        maps.append(net.reshape(net.op("Conv", "images", weights, bias, strides=[stride] * 2), 0, 3, -1))
        cells += [
            (x, y, x + stride, y + stride) for y in range(0, HEIGHT, stride) for x in range(0, WIDTH, stride)
        ]
    corners = np.array(cells, np.float32)
    centred, sides = exports.centred(corners), [WIDTH, HEIGHT] * 2
    boxes = {
        "cxcywh": centred,
        "cycxhw": centred[:, _SWAP],
        "x1y1x2y2": corners,
        "fractions": centred / sides,
        "y-first fractions": (centred / sides)[:, _SWAP],
        "offsets": np.full_like(corners, 0.5),
    }[form]
    return net.finish(output0=net.concat([net.emit(boxes.T), net.op("Sigmoid", net.concat(maps, 2))], 1))


def light_meter(element, grey, channels_last):
    """Its one object scores the mean of the first channel. With an integer input it divides by 255 itself."""

    def planes(net, picture):
        shape = (exports.HEIGHT, exports.WIDTH, 1 if grey else 3)
        del net.model.graph.input[:]
        net.input(picture, *(shape if channels_last else (shape[2], *shape[:2])), element=element)
        values = net.cast(net.transpose(picture, 0, 3, 1, 2) if channels_last else picture)
        values = values if element == TensorProto.FLOAT else net.op("Div", values, 255.0)
        return net.concat([values] * 3, 1) if grey else values

    net = Network(prepare=planes)
    table, slope = np.zeros((2, 7, exports.CELLS))
    table[:4, 0], slope[4, 0] = [20, 20, 10, 10], 1
    return net.finish(ULTRALYTICS, output0=net.emit(table, slope))
