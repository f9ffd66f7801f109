"""Tiny graphs in each framework's output layout. All of them report the same three boxes."""

from functools import partial

import numpy as np
import onnx
from onnx import helper

from boxwright_tools.building.graphs.builder import GraphBuilder
from boxwright_tools.building.graphs.surgery import declare

HEIGHT, WIDTH = 64, 96
STRIDES = (8, 16, 32)
CELLS = sum((HEIGHT // stride) * (WIDTH // stride) for stride in STRIDES)
NAMES = ("cat", "dog", "bird")
# x1, y1, x2, y2, score, class. The second overlaps the first, so NMS removes it.
OBJECTS = np.array([[8, 8, 40, 32, 0.9, 1], [9, 8, 41, 32, 0.8, 1], [50, 20, 90, 60, 0.6, 2]], np.float32)
# Which candidates they are: one in each feature map.
SLOTS = [14, 100, 124]
V5_METADATA = {"stride": "32", "names": repr(dict(enumerate(NAMES)))}
ULTRALYTICS = V5_METADATA | {"task": "detect", "imgsz": f"[{HEIGHT}, {WIDTH}]", "end2end": "False"}


class Network(GraphBuilder):
    """`brightness` is the mean of the first input channel, [B,1,1]."""

    def __init__(self, picture="images", batch="batch", size=(HEIGHT, WIDTH), opset=13, prepare=None):
        graph = helper.make_graph([], "export", [], [])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        super().__init__(model, "/model/")
        self.batch = batch
        self.input(picture, 3, *size)
        planes = prepare(self, picture) if prepare else picture
        first = self.op("Conv", planes, np.array([1, 0, 0], np.float32).reshape(1, 3, 1, 1))
        lead = batch if isinstance(batch, int) else 0
        self.brightness = self.reshape(self.op("GlobalAveragePool", first), lead, 1, 1)

    def input(self, name, *shape, element=onnx.TensorProto.FLOAT):
        self.model.graph.input.append(helper.make_tensor_value_info(name, element, [self.batch, *shape]))
        return name

    def emit(self, values, slope=0.0):
        """`values` plus `slope` times the brightness, for each picture."""
        values = np.asarray(values, np.float32)
        lifted = self.reshape(self.brightness, 0, *[1] * values.ndim)
        return self.op("Add", self.op("Mul", lifted, np.asarray(slope, np.float32)), values)

    def plugin(self, op_type, inputs, outputs, domain="TRT", **attributes):
        self.model.opset_import.append(helper.make_opsetid(domain, 1))
        self.model.graph.node.append(helper.make_node(op_type, inputs, outputs, domain=domain, **attributes))

    def finish(self, metadata=None, **outputs):
        for name, tensor in outputs.items():
            if tensor != name:
                self.op("Identity", tensor, output=name)
            self.model.graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
        helper.set_model_props(self.model, metadata or {})
        return self.model


def corners(count=CELLS, slots=SLOTS):
    boxes = np.tile(np.array([20, 20, 24, 24], np.float32), (count, 1))
    boxes[slots] = OBJECTS[:, :4]
    return boxes


def centred(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def scores(count=CELLS, slots=SLOTS):
    table = np.full((count, len(NAMES)), 1e-4, np.float32)
    table[slots, OBJECTS[:, 5].astype(int)] = OBJECTS[:, 4]
    return table


def logit(probabilities):
    return np.log(probabilities / (1 - probabilities))


def rows(count, boxes=None):
    """Objectness and class score multiply to the score."""
    boxes = centred(corners(count)) if boxes is None else boxes
    return np.hstack([boxes, np.full((count, 1), 0.95), scores(count) / 0.95])


def coefficients(count, slots=SLOTS):
    """The first two objects take the first prototype, and the third the second."""
    table = np.zeros((count, 2))
    table[slots, [0, 0, 1]] = 1
    return table


def prototype_planes():
    """The first is lit left of x = 24, and the second above y = 40."""
    planes = np.full((2, HEIGHT // 4, WIDTH // 4), -8.0)
    planes[0, :, :6] = planes[1, :10] = 8
    return planes


def prototypes(net):
    return net.emit(prototype_planes())


def columns(net, boxes=None, *more):
    boxes = centred(corners()) if boxes is None else boxes
    classes = net.op("Sigmoid", net.emit(logit(scores()).T))
    return net.concat([net.emit(boxes.T), classes, *(net.emit(table.T) for table in more)], 1)


def ranked(net, boxes, *more):
    """The best five pairs of a candidate and a class, chosen in the graph."""
    flat = net.op("Flatten", net.emit(scores()))
    net.model.graph.node.append(helper.make_node("TopK", [flat, net.integers(5)], ["best", "pair"]))
    pair = net.reshape("pair", 0, 5, 1)
    number = net.op("Div", pair, net.integers(len(NAMES)))
    picked = [
        net.op("Gather", table.astype(np.float32), net.reshape(number, 0, 5)) for table in (boxes, *more)
    ]
    classes = net.op("Sub", pair, net.op("Mul", number, net.integers(len(NAMES))))
    return [picked[0], net.reshape("best", 0, 5, 1), net.cast(classes), *picked[1:]]


def yolov5(metadata=V5_METADATA):
    net = Network()
    return net.finish(metadata, output0=net.emit(rows(3 * CELLS)))


def yolov5_seg():
    net = Network()
    table = np.hstack([rows(3 * CELLS), coefficients(3 * CELLS)])
    return net.finish(V5_METADATA, output0=net.emit(table), output1=prototypes(net))


def yolov6():
    net = Network(batch=1)
    return net.finish(outputs=net.emit(np.hstack([centred(corners()), np.ones((CELLS, 1)), scores()])))


def end_to_end(plugin="EfficientNMS_TRT", prepare=None, **attributes):
    net = Network(batch=1, prepare=prepare)
    if plugin == "EfficientNMS_TRT":
        boxes, attributes = centred(corners()), {"box_coding": 1, "background_class": -1} | attributes
    else:
        boxes = corners()[:, None]
    table = logit(scores()) if attributes.get("score_activation") else scores()
    names = ["num_dets", "det_boxes", "det_scores", "det_classes"]
    net.plugin(plugin, [net.emit(boxes), net.emit(table)], names, **attributes)
    return net.finish(**dict(zip(names, names, strict=True)))


def standard_nms(net, boxes, table):
    limits = (net.integers(100), net.constant([0.45]), net.constant([0.7]))
    return net.cast(net.op("NonMaxSuppression", boxes, table, *limits))


def yolov6_ort():
    net = Network()
    return net.finish(
        det_boxes=standard_nms(net, net.emit(corners()), net.transpose(net.emit(scores()), 0, 2, 1))
    )


def yolov7_max_wh():
    net = Network()
    table = net.emit(scores())
    shift = net.op("Mul", net.cast(net.op("ArgMax", table, axis=2)), 640.0)
    best = net.transpose(net.reduce_max(table, 2), 0, 2, 1)
    return net.finish(output=standard_nms(net, net.op("Add", net.emit(corners()), shift), best))


def yolov8(metadata=ULTRALYTICS, **network):
    net = Network(**network)
    return net.finish(metadata, output0=columns(net))


def yolov8_seg():
    net = Network(size=("height", "width"))
    head = columns(net, None, coefficients(CELLS))
    return net.finish(ULTRALYTICS | {"task": "segment"}, output0=head, output1=prototypes(net))


def yolov8_with_nms(as_corners):
    net = Network(batch=1)
    head = net.transpose(columns(net, corners() if as_corners else None), 0, 2, 1)
    best = net.reduce_max(net.slice(head, 2, 4, 7), 2)
    passing = net.reshape(net.op("NonZero", net.op("Greater", net.reshape(best, -1), 0.25)), -1)
    boxes, best = (net.op("Gather", tensor, passing, axis=1) for tensor in (net.slice(head, 2, 0, 4), best))
    return net.finish(ULTRALYTICS, output0=standard_nms(net, boxes, net.transpose(best, 0, 2, 1)))


def yolov9_dual():
    net = Network(batch=1)
    return net.finish(output0=columns(net, centred(corners()) / 2), main=columns(net))


def yolo_e2e(metadata=ULTRALYTICS | {"end2end": "True"}):
    net = Network()
    return net.finish(metadata, output0=net.concat(ranked(net, corners()), 2))


def yolo_e2e_seg():
    net = Network()
    head = net.concat(ranked(net, corners(), coefficients(CELLS)), 2)
    metadata = ULTRALYTICS | {"task": "segment", "end2end": "True"}
    return net.finish(metadata, output0=head, output1=prototypes(net))


def yolox(decoded):
    net = Network(batch=1, opset=11)
    if decoded:
        table = rows(CELLS)
        parts = [
            net.emit(table[:, :2]),
            net.op("Exp", net.emit(np.log(table[:, 2:4]))),
            net.emit(table[:, 4:]),
        ]
        return net.finish(output=net.concat(parts, 2))
    return net.finish(output=net.emit(rows(CELLS, from_cells())))


def from_cells():
    """SLOTS are cell (2, 1) at stride 8, cell (4, 0) at stride 16, and cell (1, 1) at stride 32."""
    boxes, raw = centred(corners()), np.zeros((CELLS, 4))
    for slot, cell, stride in zip(SLOTS, ((2, 1), (4, 0), (1, 1)), STRIDES, strict=True):
        raw[slot] = [*(boxes[slot, :2] / stride - cell), *np.log(boxes[slot, 2:] / stride)]
    return raw


def yunet():
    net = Network("input", opset=11)
    tables = {"cls": scores() ** 2 / 0.9, "obj": np.full((CELLS, 1), 0.9), "bbox": from_cells()}
    ends = np.cumsum([(HEIGHT // stride) * (WIDTH // stride) for stride in STRIDES[:-1]])
    outputs = {
        f"{kind}_{stride}": net.emit(part)
        for kind, table in (tables | {"kps": np.zeros((CELLS, 10))}).items()
        for stride, part in zip(STRIDES, np.split(table, ends), strict=True)
    }
    return net.finish(**outputs)


def fractions(count=CELLS, slots=SLOTS):
    return centred(corners(count, slots)) / [WIDTH, HEIGHT, WIDTH, HEIGHT]


def detr(masked=False):
    net = Network("pixel_values", opset=18)
    table = scores(10, [1, 4, 7])
    logits = net.emit(np.log(np.hstack([table, 1 - table.sum(axis=1, keepdims=True)])))
    if masked:
        # Every logit is scaled by twice the share of the input that the mask covers.
        mask = net.cast(net.input("pixel_mask", HEIGHT, WIDTH, element=onnx.TensorProto.INT64))
        share = net.op("GlobalAveragePool", net.reshape(mask, 0, 1, -1))
        logits = net.op("Mul", logits, net.op("Mul", share, 2.0))
    return net.finish(logits=logits, pred_boxes=net.emit(fractions(10, [1, 4, 7])))


def rtdetr_hugging_face():
    net = Network("pixel_values")
    metadata = {"boxwright.family": "rtdetr", "names": '["cat", "dog", "bird"]'}
    return net.finish(metadata, logits=net.emit(logit(scores())), pred_boxes=net.emit(fractions()))


def rtdetr_authors(layers=None):
    net = Network(prepare=layers)
    sizes = net.reshape(net.cast(net.input("orig_target_sizes", 2, element=onnx.TensorProto.INT64)), 0, 1, 2)
    boxes, best, classes = ranked(net, corners() / [WIDTH, HEIGHT, WIDTH, HEIGHT])
    boxes = net.op("Mul", boxes, net.concat([sizes, sizes], 2))
    labels = net.cast(net.reshape(classes, 0, 5), onnx.TensorProto.INT64)
    return net.finish(labels=labels, boxes=boxes, scores=net.reshape(best, 0, 5))


def rtdetr_ultralytics(old=False):
    net = Network()
    metadata = ULTRALYTICS | {"head": "RTDETRDecoder"}
    if old:
        return net.finish(metadata, output0=net.emit(np.hstack([fractions(), scores()])))
    return net.finish(metadata, output0=net.concat(ranked(net, fractions()), 2))


def rfdetr(background=False, masks=False, metadata=None):
    """Its background column, which no trained model raises, here outscores every class."""
    net = Network("input", opset=17)
    table = np.hstack([scores(10, [1, 4, 7]), np.full((10, int(background)), 0.99)])
    outputs = {"dets": net.emit(fractions(10, [1, 4, 7])), "labels": net.emit(logit(table))}
    if masks:
        outputs["masks"] = net.emit(np.tensordot(coefficients(10, [1, 4, 7]), prototype_planes(), 1))
    model = net.finish(metadata, **outputs)
    model.graph.output[1].CopyFrom(declare("labels", "float32", table.shape))
    return model


def shortlisted(net, count):
    """The best `count` boxes and their scores, indexed as PyTorch does: in the rows of all pictures."""
    boxes, table = net.emit(corners()), net.emit(scores())
    _, best = net.top_k(net.op("ReduceMax", table, axes=[-1], keepdims=0), count, 1)
    return [net.op("Gather", net.op("Flatten", tensor, axis=2), best) for tensor in (boxes, table)]


def cspnext(net, picture):
    wide = np.zeros((3, 1, 5, 5), np.float32)
    gate = net.op("HardSigmoid", net.op("GlobalAveragePool", picture))
    planes = net.op("Conv", net.op("Mul", picture, gate), wide, group=3, kernel_shape=[5, 5])
    return net.op("Sigmoid", planes)


def mmdeploy(layers=cspnext):
    net = Network("input", batch=1, opset=11, prepare=layers)
    boxes, table = shortlisted(net, 20)
    kept = standard_nms(net, boxes, net.transpose(table, 0, 2, 1))
    return net.finish(dets=kept, labels=kept)


def yolo_nas(nms=True, divides=False):
    def layers(net, picture):
        ones = np.ones((3, 3, 1, 1), np.float32)
        planes = net.op("Conv", net.op("Mul", picture, 1 / 255) if divides else picture, ones)
        return net.op("Softmax", net.op("ConvTranspose", net.op("Relu", planes), ones))

    net = Network("input", batch=1, prepare=layers)
    if not nms:
        return net.finish(boxes=net.emit(corners()), scores=net.emit(scores()))
    boxes, table = shortlisted(net, 20)
    boxes = net.op("Identity", boxes, output="pre_nms_bboxes_xyxy")
    return net.finish(graph2_flat_predictions=standard_nms(net, boxes, net.transpose(table, 0, 2, 1)))


def paddle_boxes(net):
    """In source pixels. Both side inputs are given as y, then x."""
    factors = net.reshape(net.input("scale_factor", 2), 0, 1, 2)
    return net.op("Div", net.emit(corners()), net.op("Gather", factors, net.integers(1, 0, 1, 0), axis=2))


def paddle_yolov3():
    net = Network("image", batch=1, opset=11)
    source_size = net.reshape(net.op("Div", net.input("im_shape", 2), net.input("scale_factor", 2)), 1, 1, 2)
    sides = net.op("Gather", source_size, net.integers(1, 0, 1, 0), axis=2)
    boxes = net.op("Mul", net.emit(corners() / [WIDTH, HEIGHT, WIDTH, HEIGHT]), sides)
    net.model.graph.node.append(helper.make_node("Split", [boxes], ["x1", "y1", "x2", "y2"], axis=2))
    grown = net.concat(["x1", "y1", net.op("Add", "x2", 1.0), net.op("Add", "y2", 1.0)], 2)
    return net.finish(rows=standard_nms(net, grown, net.emit(scores().T)))


def paddle_without_nms():
    net = Network("image")
    return net.finish(boxes=paddle_boxes(net), scores=net.emit(scores().T))


def paddle_without_post_process():
    net = Network("image")
    return net.finish(rows=net.emit(np.hstack([corners(), scores()])))


# Each layout's graph, its family, and whether the file alone shows that family.
LAYOUTS = {
    "yolov5": (yolov5, "yolov5", True),
    "yolov5-seg": (yolov5_seg, "yolov5", True),
    "yolov6": (yolov6, "yolov6", False),
    "yolov6-efficient-nms": (end_to_end, "yolov6", False),
    "yolov6-batched-nms": (
        partial(end_to_end, "BatchedNMSDynamic_TRT", backgroundLabelId=-1),
        "yolov6",
        False,
    ),
    "yolov6-ort": (yolov6_ort, "yolov6", False),
    "yolov7": (partial(yolov5, None), "yolov7", False),
    "yolov7-max-wh": (yolov7_max_wh, "yolov7", False),
    "yolov8": (yolov8, "yolov8", True),
    "yolov8-seg": (yolov8_seg, "yolov8", True),
    "yolov8-nms-on-corners": (partial(yolov8_with_nms, True), "yolov8", True),
    "yolov8-nms-on-centres": (partial(yolov8_with_nms, False), "yolov8", True),
    "yolov8-nms-on-logits": (partial(end_to_end, score_activation=1), "yolov8", False),
    "yolov9": (partial(yolov8, None, batch=1), "yolov8", True),
    "yolov9-dual": (yolov9_dual, "yolov8", True),
    "yolo-e2e": (yolo_e2e, "yolo-e2e", True),
    "yolo-e2e-seg": (yolo_e2e_seg, "yolo-e2e", True),
    "yolox": (partial(yolox, False), "yolox", False),
    "yolox-decoded": (partial(yolox, True), "yolox", False),
    "yolox-mmdeploy-nms": (partial(end_to_end, "TRTBatchedNMS", domain="mmdeploy"), "yolox", False),
    "yunet": (yunet, "yunet", True),
    "yolo-nas": (yolo_nas, "yolo-nas", True),
    "yolo-nas-without-nms": (partial(yolo_nas, False), "yolo-nas", True),
    "rtmdet": (mmdeploy, "rtmdet", True),
    "detr": (detr, "detr", True),
    "rtdetr-hugging-face": (rtdetr_hugging_face, "rtdetr", True),
    "rtdetr-authors": (rtdetr_authors, "rtdetr", True),
    "rtdetr-ultralytics": (rtdetr_ultralytics, "rtdetr", True),
    "rtdetr-ultralytics-old": (partial(rtdetr_ultralytics, True), "rtdetr", True),
    "rfdetr": (rfdetr, "rfdetr", True),
    "rfdetr-background": (partial(rfdetr, background=True), "rfdetr", True),
    "rfdetr-masks": (partial(rfdetr, masks=True), "rfdetr", True),
    "paddle-yolov3": (paddle_yolov3, "paddle", True),
    "paddle-exclude-nms": (paddle_without_nms, "paddle", True),
    "paddle-exclude-post-process": (paddle_without_post_process, "paddle", False),
}
