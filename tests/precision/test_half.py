import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from msgspec import structs
from onnx import TensorProto

from boxwright.cpu.network import open_session
from boxwright.manifest import Graph, Plan, RoiAlign, Select, Tensors, TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.precision import PrecisionOptions, cpu_inference, half_policy
from boxwright_tools.building.precision.conversion import for_cpu
from boxwright_tools.building.precision.layers import element_types
from boxwright_tools.building.precision.reduction import reduce_precision
from boxwright_tools.repository.prepared_model import Prepared
from tests.precision.tiny import LAYERS, cell_detector
from tests.support.graphs import blob_picture, parse_graph

FP16 = PrecisionOptions(precision="fp16")
PICTURE = blob_picture(64, 64, ((8, 8, 16, 16), (255, 0, 0)), ((32, 40, 40, 48), (0, 0, 230)))

# Squares of values near 300 pass 65,504.
LAYER_NORM = """
    mean = ReduceMean<axes=[1]>(mixed)
    centred = Sub(mixed, mean)
    squared = {square}
    variance = ReduceMean<axes=[1]>(squared)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    normal = Div(centred, deviation)
    stirred = Mul(normal, back)"""


def half_nodes(prepared):
    found = set()
    for graph in prepared.graphs.values():
        onnx.checker.check_model(graph, full_check=True)
        types = element_types(graph)
        found |= {node.name for node in graph.graph.node if types[node.output[0]] == TensorProto.FLOAT16}
    return found


def candidates(prepared):
    return next(cpu_inference.run_all(for_cpu(prepared), [PICTURE]))["candidates"][0]


def as_tensors(model):
    """A --tensors model with one input `x` of four values."""
    spec = Tensors(network=Graph(file="model.onnx"), inputs=(TensorSpec("x", "float32", (4,)),), outputs=())
    manifest = cell_detector(device="gpu").manifest
    return Prepared(structs.replace(manifest, model=spec), {"model.onnx": model})


def test_the_front_the_layers_and_the_class_maximum_are_fp16_and_boxes_are_not():
    fp32 = cell_detector()
    reduced = reduce_precision(fp32, FP16)
    half = half_nodes(reduced)
    assert half >= {"values", "planes", "image", *LAYERS, "best"}
    assert half.isdisjoint({"nudged", "boxes", "columns"})
    before, after = (prepared.graphs["model.onnx"].graph for prepared in (fp32, reduced))
    assert (after.input, after.output) == (before.input, before.output)
    assert (fp32.manifest.precision, reduced.manifest.precision) == ("fp32", "fp16")
    assert not half_nodes(fp32)


def test_coordinates_past_1024_keep_their_fractions():
    fp32 = cell_detector(offset=1280.3)
    np.testing.assert_allclose(
        candidates(reduce_precision(fp32, FP16))[:, :5], candidates(fp32)[:, :5], atol=0.005
    )


def test_a_product_that_only_rearranges_boxes_stays_fp32():
    fp32 = cell_detector(offset=1280.3, rearrange=np.eye(4))
    nodes = fp32.graphs["model.onnx"].graph.node
    at = next(index for index, node in enumerate(nodes) if node.name == "boxes")
    nodes[at].output[0] = "sides"
    for node in (
        onnx.helper.make_node("Transpose", ["product"], ["boxes"], "back", perm=[0, 2, 1]),
        onnx.helper.make_node("MatMul", ["rows", "rearrange"], ["product"], "product"),
        onnx.helper.make_node("Transpose", ["sides"], ["rows"], "rows", perm=[0, 2, 1]),
    ):
        nodes.insert(at + 1, node)
    assert half_nodes(reduce_precision(fp32, FP16)).isdisjoint({"boxes", "product"})


@pytest.mark.parametrize("square", ["Pow(centred, two)", "Mul(centred, centred)"])
def test_a_decomposed_layer_norm_near_300_stays_accurate(square, monkeypatch):
    fp32 = cell_detector(LAYER_NORM.format(square=square), gain=700, two=2, epsilon=1e-5, back=200)
    expected = candidates(fp32)[[9, 44], 4]
    np.testing.assert_allclose(candidates(reduce_precision(fp32, FP16))[[9, 44], 4], expected, atol=0.005)

    # The same graph with every node in FP16 is silently wrong, so the case is a real one.
    monkeypatch.setattr(half_policy, "out_of_range", lambda *_: [])
    monkeypatch.setattr(half_policy, "_convertible", lambda *_: True)
    assert (np.abs(candidates(reduce_precision(fp32, FP16))[[9, 44], 4] - expected) > 0.5).all()


def test_nodes_that_overflow_stay_fp32_and_are_reported(capsys):
    fp32 = cell_detector("large = Mul(mixed, k)\nstirred = Div(large, k)", gain=100, k=5000)
    reduced = reduce_precision(fp32, FP16)
    assert half_nodes(reduced).isdisjoint({"large", "stirred"})
    np.testing.assert_allclose(candidates(reduced)[:, :5], candidates(fp32)[:, :5], atol=0.005)
    report = capsys.readouterr().err
    assert "range: 2 of the nodes, first large" in report
    assert "says little about accuracy" in report


def test_an_overflow_that_the_survey_missed_fails_the_build(monkeypatch):
    monkeypatch.setattr(half_policy, "out_of_range", lambda *_: [])
    fp32 = cell_detector("large = Mul(mixed, k)\nstirred = Div(large, k)", gain=100, k=5000)
    with pytest.raises(BoxwrightError, match="'candidates' holds infinities or NaNs"):
        reduce_precision(fp32, FP16)


def test_with_no_images_fp16_is_compared_with_fp32_on_the_trial_photos(capsys):
    reduce_precision(cell_detector("stirred = Mul(mixed, k)", k=4), FP16)
    assert re.search(r"FP16 agrees with FP32 to (0.99\d|1.000) on \d+ objects", capsys.readouterr().err)


def test_rounding_that_changes_what_the_photos_show_fails_the_build():
    # Beside 4096, FP16 counts in fours.
    fp32 = cell_detector(
        "high = Add(mixed, lift)\nlow = Sub(high, lift)\nstirred = Mul(low, k)", lift=4096, k=4
    )
    with pytest.raises(BoxwrightError, match=r"loses .* of agreement with FP32 on the trial photos"):
        reduce_precision(fp32, FP16)
    assert reduce_precision(fp32, replace(FP16, skip_photos=True)).manifest.precision == "fp16"


def test_a_tiny_epsilon_is_not_rounded_to_zero():
    between = (
        "size = Abs(mixed)\nsafe = Add(size, epsilon)\nunit = Div(size, safe)\nstirred = Mul(mixed, unit)"
    )
    fp32 = cell_detector(between, epsilon=1e-12)
    np.testing.assert_allclose(
        candidates(reduce_precision(fp32, FP16))[:, :5], candidates(fp32)[:, :5], atol=0.005
    )


def test_a_limit_that_stands_for_infinity_does_not_force_fp32():
    reduced = reduce_precision(cell_detector("stirred = Max(mixed, lowest)", lowest=-3.4e38), FP16)
    assert "stirred" in half_nodes(reduced)


def test_masked_attention_stays_in_fp16():
    between = """padding = Less(mixed, zero)
        mask = Where(padding, lowest, zero)
        masked = Add(mixed, mask)
        attention = Softmax<axis=1>(masked)
        stirred = Add(mixed, attention)"""
    fp32 = cell_detector(between, lowest=np.finfo(np.float32).min, zero=0)
    reduced = reduce_precision(fp32, FP16)
    assert half_nodes(reduced) >= {"masked", "attention"}
    np.testing.assert_allclose(candidates(reduced)[[9, 44], :5], candidates(fp32)[[9, 44], :5], atol=0.005)


def test_pinned_layers_stay_fp32():
    half = half_nodes(reduce_precision(cell_detector(), replace(FP16, keep_fp32=("s*d", "last"))))
    assert half.intersection(LAYERS) == {"stem", "first", "third"}


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(BoxwrightError, match=r"--keep-fp32 'head\*' matches no layer.*'stem'"):
        reduce_precision(cell_detector(), replace(FP16, keep_fp32=("head*",)))


@pytest.mark.parametrize(("device", "expected"), [("gpu", "fp16"), ("cpu", "fp32")])
def test_the_default_follows_the_device(device, expected):
    assert reduce_precision(cell_detector(device=device), PrecisionOptions()).manifest.precision == expected


def test_a_flag_that_would_do_nothing_is_refused(pictures):
    with pytest.raises(BoxwrightError, match="--calibration has no effect"):
        reduce_precision(cell_detector(), PrecisionOptions(calibration=pictures))


def test_an_engines_precision_cannot_be_changed(tmp_path):
    manifest = cell_detector(device="gpu").manifest
    model = structs.replace(manifest.model, network=(Plan(file="model.plan"),))
    engine = Prepared(structs.replace(manifest, model=model), plans={"model.plan": tmp_path})
    assert reduce_precision(engine, PrecisionOptions()) is engine
    with pytest.raises(BoxwrightError, match="fixed when it was built"):
        reduce_precision(engine, FP16)


def test_tensors_change_only_on_request_and_keep_their_ports():
    weights = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    text = """g (float[batch,4] x, bool flag) => (float[batch,8] y, float[batch,8] product) {
        product = MatMul(x, weights)
        y = If(flag) <then_branch = a () => (float[batch,8] r) { r = Relu(product) },
                      else_branch = b () => (float[batch,8] n) { n = Neg(product) }>
    }"""
    model = parse_graph(text, weights=weights)
    for node in model.graph.node:
        node.name = ""
    fp32 = as_tensors(model)
    assert reduce_precision(fp32, PrecisionOptions()) is fp32
    reduced = reduce_precision(fp32, FP16)
    assert len(half_nodes(reduced)) == 2  # the cast of x, and the product
    x = np.float32([[0.1, -0.2, 0.3, 0.4]])
    session = open_session(reduced.graphs["model.onnx"].SerializeToString())
    y, product = session.run(None, {"x": x, "flag": np.array(False)})
    assert y.dtype == product.dtype == np.float32
    np.testing.assert_allclose(y, -x @ weights, atol=0.002)


def test_only_roi_aligns_tensors_cross_between_graphs_in_fp16():
    one_stage = cell_detector()
    first = one_stage.graphs["model.onnx"]
    first.graph.node[-1].output[0] = first.graph.output[0].name = "proposals"
    first.graph.node.append(onnx.helper.make_node("Transpose", ["third"], ["features"], perm=[0, 2, 3, 1]))
    first.graph.output.append(
        onnx.helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", 8, 8, 16])
    )
    second = parse_graph(
        """head (float[batch,64,2,2,16] pooled, float[batch,64,6] chosen) => (float[batch,64,6] candidates) {
            rows = Reshape(pooled, by_box)
            deltas = MatMul(rows, weights)
            candidates = Add(chosen, deltas)
        }""",
        by_box=np.array([0, 64, 64]),
        weights=np.random.default_rng(0).normal(0, 0.01, (64, 6)).astype(np.float32),
    )
    second.graph.node[1].name = "deltas"
    steps = (
        Graph(file="model.onnx"),
        Select(candidates="proposals", output="chosen", count=64, score_threshold=0.5),
        RoiAlign(features=("features",), strides=(8,), boxes="chosen", output="pooled", size=2),
        Graph(file="second.onnx"),
    )
    manifest = structs.replace(
        one_stage.manifest, model=structs.replace(one_stage.manifest.model, network=steps)
    )
    fp32 = Prepared(manifest, {"model.onnx": first, "second.onnx": second})
    reduced = reduce_precision(fp32, FP16)
    assert "deltas" in half_nodes(reduced)
    tensors = next(cpu_inference.run_all(reduced, [PICTURE]))
    assert {name for name, values in tensors.items() if values.dtype == np.float16} == {"features", "pooled"}
    np.testing.assert_allclose(tensors["candidates"][0], candidates(fp32), atol=0.005)
