from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from boxwright_client.errors import BoxwrightError
from tests.families import exports
from tests.families.exports import HEIGHT, WIDTH, Network
from tests.support.server import infer, serving, statistics, with_serving

PICTURE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)


def counting_export():
    """Like PicoDet, it takes one picture and gives no batch axis. Brighter pictures hold more objects."""
    net = Network("image", batch=1, opset=11)
    left, top = np.arange(50) % 10 * 9, np.arange(50) // 10 * 12
    factors = net.reshape(net.input("scale_factor", 2), 1, 1, 2)
    boxes = net.op("Div", net.emit(np.stack([left, top, left + 8, top + 8], 1)), net.concat([factors] * 2, 2))
    table = np.zeros((3, 50))
    table[0] = 0.245 - 0.01 * np.arange(50)
    return net.finish(rows=exports.standard_nms(net, boxes, net.emit(table, [[0.01], [0], [0]])))


def test_concurrent_pictures_through_an_export_with_no_batch_axis_get_their_solo_results(prepare, tmp_path):
    prepared = prepare(counting_export(), recipe={"mean": (0, 0, 0), "std": (1, 1, 1)})
    counts = [0, 1, 50] * 4
    model = with_serving(prepared, layout="fused", max_batch=len(counts), queue_delay_us=300_000)

    with serving(tmp_path / "repository", {"counter": model}) as server:

        def ask(count):
            return infer(server, "counter", [PICTURE + count])

        alone = {count: ask(count) for count in set(counts)}
        with ThreadPoolExecutor(len(counts)) as pool:
            together = list(pool.map(ask, counts))
        counted = statistics(server, "counter", at_least=len(alone) + len(together))

    assert prepared.manifest.steps[0].batched
    assert counted.execution_count < counted.inference_count
    for count, reply in zip(counts, together, strict=True):
        assert reply["num_dets"].item() == count
        np.testing.assert_equal(reply, alone[count])


def test_thresholds_come_from_the_request_and_not_from_the_export(prepare, detect):
    prepared = prepare(exports.yolov6_ort(), family="yolov6")

    (loose,) = detect(prepared, [PICTURE], score_threshold=0.1, iou_threshold=0.99)
    (strict,) = detect(prepared, [PICTURE], score_threshold=0.85)

    assert (len(loose.scores), len(strict.scores)) == (3, 1)


@pytest.mark.parametrize("plugin", ["EfficientNMS_TRT", "BatchedNMSDynamic_TRT", "TRTBatchedNMS"])
def test_nms_plugins_leave_no_trace(plugin, prepare):
    graph = prepare(exports.end_to_end(plugin), family="yolov6").graphs["model.onnx"]

    assert plugin not in {node.op_type for node in graph.graph.node}
    assert [entry.domain for entry in graph.opset_import] == [""]


@pytest.mark.parametrize("domain", ["mmdeploy", ""])
def test_any_other_plugin_is_refused_with_its_name_and_a_remedy(domain, prepare):
    net = Network()
    net.plugin("MMCVDeformConv2d", [exports.columns(net)], ["output0"], domain)
    if not domain:
        del net.model.opset_import[-1]

    with pytest.raises(
        BoxwrightError, match=r"plugins for MMCVDeformConv2d; export it with standard operators"
    ):
        prepare(net.finish(output0="output0"))


def test_nms_with_a_background_class_is_not_cut_wrongly(prepare):
    with pytest.raises(BoxwrightError, match=r"cannot cut off EfficientNMS_TRT.*background.*without NMS"):
        prepare(exports.end_to_end(background_class=0), family="yolov6")


def test_an_nms_inside_a_branch_stays_and_limits_iou_threshold(prepare):
    net = exports.Network(batch=1)
    boxes, table = net.emit(exports.corners()), net.emit(exports.scores().T)
    limits = net.integers(10), net.constant([0.45]), net.constant([0.3])
    branch = onnx.helper.make_graph(
        [onnx.helper.make_node("NonMaxSuppression", [boxes, table, *limits], ["picks"])],
        "branch",
        [],
        [onnx.helper.make_tensor_value_info("picks", onnx.TensorProto.INT64, None)],
    )
    picks = net.op("If", net.constant(True, bool), then_branch=branch, else_branch=branch)
    nothing = net.op("Mul", net.op("ReduceSum", net.cast(picks)), 0.0)
    export = net.finish(rows=net.op("Add", net.emit(exports.OBJECTS[[0, 2]]), nothing))

    detector = prepare(export, family="yolo-e2e").manifest.detector

    assert (detector.nms, detector.own_iou_threshold, detector.own_score_threshold) == (True, 0.45, 0.3)


def test_an_nms_of_plain_operators_limits_iou_threshold(prepare):
    net = exports.Network(batch=1)
    overlaps = net.cast(net.op("Greater", net.emit(np.zeros((2, 2))), 0.4))
    kept = net.cast(net.op("LessOrEqual", net.op("ReduceSum", overlaps), 0.0))
    export = net.finish(rows=net.op("Mul", net.emit(exports.OBJECTS[[0, 2]]), kept))

    detector = prepare(export, family="yolo-e2e").manifest.detector

    assert (detector.nms, detector.own_iou_threshold) == (True, 0.4)
