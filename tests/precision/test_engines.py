"""Builds with the real TensorRT-RTX, which needs no GPU for it."""

import re

import numpy as np
import pytest

from boxwright.cuda import engines
from boxwright.cuda.engines import plan_cache, tensorrt_api
from boxwright.cuda.engines.shapes import shape_ranges
from boxwright.cuda.probe import Gpu
from boxwright.graph_files import GraphFiles
from boxwright.manifest import BuilderOptions, ShapeRange
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import PrecisionOptions, apply_options
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.cli.precision_flags import builder_options
from tests.precision.tiny import cell_detector
from tests.support.graphs import parse_graph

ADA, TURING = Gpu(0, "Card A", (8, 9), 1 << 33), Gpu(0, "Card T", (7, 5), 1 << 33)
PLAIN = BuilderOptions()
ANY_SIZE = parse_graph("g (float[B,3,H,W] x) => (float[B,3,H,W] y) { y = Relu(x) }").SerializeToString()


@pytest.fixture
def graph_file(tmp_path):
    cell_detector().save(tmp_path)
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_each_precision_builds(rtx, precision, pictures):
    if precision == "int8" and rtx < (1, 7):
        pytest.skip("TensorRT-RTX builds INT8 convolutions from 1.7 on")
    options = PrecisionOptions(precision=precision, calibration=pictures if precision == "int8" else None)
    graph = reduce_precision(cell_detector(), options).graphs["model.onnx"]
    builder = BuilderOptions(workspace_mib=256, usual_batch=2, sparse_weights=True, timing_cache=True)
    assert engines.build_plan(graph.SerializeToString(), 4, builder)[1:4] == b"trt"


def test_the_key_covers_graph_shape_batches_options_and_gpu(rtx, graph_file, monkeypatch):
    monkeypatch.setattr(engines.plans, "build_plan", lambda *_: b"plan")
    first = engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, ADA)
    assert engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, ADA._replace(index=1)) == first
    others = [
        engines.ensure_engine(GraphFiles(graph_file), 4, PLAIN, ADA),
        engines.ensure_engine(GraphFiles(graph_file), 2, BuilderOptions(workspace_mib=64), ADA),
        engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, TURING),
        engines.ensure_engine(GraphFiles(graph_file, graph_file), 2, PLAIN, ADA),
        engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, ADA, [1, 2]),
    ]
    cell_detector(gain=2).save(graph_file.parent)
    assert len({first, *others, engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, ADA)}) == 7


def test_an_engine_built_with_no_gpu_is_taken_over_except_by_turing(rtx, graph_file):
    portable, ada, turing = (
        engines.ensure_engine(GraphFiles(graph_file), 2, PLAIN, gpu) for gpu in (None, ADA, TURING)
    )
    assert ada.runtime_cache != portable.runtime_cache
    assert ada.plan.read_bytes() == portable.plan.read_bytes() != turing.plan.read_bytes()


def test_a_foreign_plan_is_refused_with_both_versions(rtx, graph_file, tmp_path):
    plan = bytearray(engines.build_plan(graph_file, 2))
    assert tuple(plan[24:27]) == rtx[:3]
    plan[:4], plan[24:28] = b"ftrt", bytes([10, 3, 0, 26])
    (tmp_path / "foreign.plan").write_bytes(plan)
    with pytest.raises(
        BoxwrightError, match=rf"10\.3\.0\.26.*this machine has {re.escape(tensorrt_api.version())}"
    ):
        engines.load_engine(tmp_path / "foreign.plan")


def test_a_plan_from_another_machines_cache_is_refused_with_its_gpu(rtx):
    entry = plan_cache.find_or_build("key", plan_cache.Origin("TensorRT 10.3", "Orin"), lambda: bytes(99))
    with pytest.raises(
        BoxwrightError, match=r"built by TensorRT 10\.3 for Orin, and this machine has TensorRT-RTX"
    ):
        engines.load_engine(entry.plan)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            "EfficientNMS_TRT(x, s)",
            "no EfficientNMS_TRT operator: export the model without it, or .* --plugin",
        ),
        ("NonMaxSuppression(x, s)", "no NonMaxSuppression operator: use full TensorRT or --device cpu"),
    ],
)
def test_a_missing_operator_is_named_with_a_remedy(rtx, node, message):
    graph = parse_graph(f"g (float[1,3,4] x, float[1,1,3] s) => (int64[N,3] y) {{ y = {node} }}")
    with pytest.raises(BoxwrightError, match=message):
        engines.build_plan(graph.SerializeToString(), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (BuilderOptions(dla_core=0), "--dla-core 0: TensorRT-RTX .* finds 0 DLA cores"),
        (BuilderOptions(plugin_libraries=("missing.so",)), "cannot load the plugin library missing.so"),
    ],
)
def test_an_option_that_tensorrt_lacks_is_named(rtx, graph_file, options, message):
    with pytest.raises(BoxwrightError, match=message):
        engines.build_plan(graph_file, 1, options)


def test_a_failed_build_gives_tensorrts_reason_and_prints_nothing(rtx, capfd):
    tensorrt_api.load_tensorrt().Runtime(tensorrt_api.logger())
    graph = parse_graph("g (float[B,3] x) => (float[5,3] y) { y = Reshape(x, five) }", five=np.array([5, 3]))
    capfd.readouterr()
    with pytest.raises(BoxwrightError, match=r"could not build an engine: .*(?i:reshape)"):
        engines.build_plan(graph.SerializeToString(), 4)
    assert capfd.readouterr() == ("", "")


def test_every_missing_operator_is_listed(rtx):
    nodes = "a = Relu(x)\nb = NonZero(a)\nc = TRTBatchedNMS(b)\ny = NonMaxSuppression(c, x)"
    graph = parse_graph(f"g (float[1,3,4] x) => (int64[N,3] y) {{ {nodes} }}")
    named = [problem.split()[3] for problem in engines.unsupported(graph.SerializeToString())]
    assert named == ["NonZero", "TRTBatchedNMS", "NonMaxSuppression"]


def test_sides_that_vary_need_a_range(rtx):
    with pytest.raises(BoxwrightError, match=r"'x' has the shape \[-1, 3, -1, -1\].*--shape x="):
        engines.build_plan(ANY_SIZE, 4)
    assert engines.build_plan(ANY_SIZE, 4, builder_options(shapes=["x=1x3x8x8:2X3X16X16:4x3x32x32"]))


def test_the_batch_runs_from_one_to_the_largest():
    ranges = shape_ranges({"x": (-1, 3), "fixed": (1, 3)}, 8, BuilderOptions(usual_batch=2))
    assert ranges == {"x": ShapeRange((1, 3), (2, 3), (8, 3)), "fixed": ShapeRange((1, 3), (1, 3), (1, 3))}


@pytest.mark.parametrize("text", ["x=1x3:1x3:1x4", "x=2x3:1x3:4x3", "x=1:2:3", "y=1x3:1x3:1x3"])
def test_a_range_that_does_not_fit_is_refused(text):
    with pytest.raises(BoxwrightError, match="--shape"):
        shape_ranges({"x": (-1, 3)}, 4, builder_options(shapes=[text]))


@pytest.mark.parametrize(
    ("device", "builder", "message"),
    [
        ("cpu", BuilderOptions(sparse_weights=True), "no effect on the CPU"),
        ("gpu", BuilderOptions(usual_batch=3), "--usual-batch 3 is more than --max-batch 2"),
        ("gpu", BuilderOptions(dla_core=0), "DLA takes only FP16 and fixed shapes"),
    ],
)
def test_a_build_refuses_options_that_would_be_ignored(device, builder, message):
    with pytest.raises(BoxwrightError, match=message):
        apply_options(cell_detector(device=device), PrecisionOptions(), builder)
