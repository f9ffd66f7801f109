"""The accuracy figures of docs/validation.md. Run with --slow -s to see them."""

import pytest

from boxwright.cuda import engines
from boxwright_tools.building import sources
from boxwright_tools.building.precision import PrecisionOptions, cpu_inference, layers
from boxwright_tools.building.precision.checkset import open_checkset
from boxwright_tools.building.precision.conversion import for_cpu
from boxwright_tools.building.precision.default_check import made_up_pictures
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.building.source_options import SourceOptions

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


def ap_lost(fp32, reduced, data_dir):
    checkset = open_checkset(
        data_dir / "coco/val", data_dir / "coco/instances.json", fp32.manifest.serving.limits
    )
    before, after = (
        checkset.score(checkset.detect(prepared), fp32.manifest.detector).box
        for prepared in (fp32, for_cpu(reduced))
    )
    print(f"fp32: {before}\n{reduced.manifest.precision}: {after}")
    return before.ap - after.ap


def test_yolov8n_in_int8_loses_at_most_0_010_ap_and_builds(data_dir, rtx):
    fp32 = sources.prepare(str(data_dir / "models/yolov8n.onnx"), SourceOptions())
    int8 = reduce_precision(
        fp32, PrecisionOptions(precision="int8", calibration=data_dir / "coco/calibration")
    )
    assert ap_lost(fp32, int8, data_dir) <= 0.010

    graph = int8.graphs["model.onnx"]
    dequantised = {node.output[0] for node in graph.graph.node if node.op_type == "DequantizeLinear"}
    quantised = {node.name for node in graph.graph.node if dequantised.intersection(node.input)}
    survey = cpu_inference.survey(fp32, made_up_pictures(640, 640))["model.onnx"]
    work = {n.name: layers.multiplications(n, survey) for n in layers.layers_of(fp32.graphs["model.onnx"])}
    assert sum(work[name] for name in quantised) >= 0.8 * sum(work.values())
    if rtx >= (1, 7):
        assert engines.build_plan(graph.SerializeToString(), 32)


def test_detr_in_fp16_loses_at_most_0_003_ap(data_dir):
    pytest.importorskip("transformers")
    fp32 = sources.prepare("facebook/detr-resnet-50", SourceOptions())
    assert ap_lost(fp32, reduce_precision(fp32, PrecisionOptions(precision="fp16")), data_dir) <= 0.003
