"""A new engine against ONNX Runtime, and the turns that builds take. The emulator plays TensorRT."""

import re
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
from msgspec import structs

from boxwright import progress
from boxwright.cuda.engines import plan_cache, plans, tensorrt_api
from boxwright.cuda.engines.differences import detector_differences, tensor_differences
from boxwright.cuda.probe import find_gpus
from boxwright.devices import open_lanes, open_workspace
from boxwright.graph_files import GraphFiles
from boxwright.manifest import (
    CANDIDATES,
    COEFFICIENTS,
    PROTOTYPES,
    Graph,
    Select,
    Serving,
    Tensors,
)
from boxwright.serving.tensor_handler import open_tensor_model
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.prepared_model import Prepared
from tests.support.field_graphs import with_stage
from tests.support.graphs import blob_detector, known_detector, parse_graph
from tests.support.waiting import wait_until

pytest.importorskip("cuda.bindings")

from boxwright.cuda.driver import cu
from boxwright.cuda.engines import verification
from tests.support.emulator import emulate_builds, emulated_gpu

ON_GPU = Serving(device="gpu", max_batch=4)
BLOBS = blob_detector(masks=True, serving=ON_GPU)


@pytest.fixture
def emulator():
    with emulated_gpu() as driver, pytest.MonkeyPatch.context() as patch:
        emulate_builds(patch, driver)
        yield patch, driver


@pytest.fixture
def load(emulator, tmp_path):
    def load_(prepared, *spoil):
        emulate_builds(*emulator, *spoil)
        prepared.save(tmp_path)
        opener = open_tensor_model if isinstance(prepared.manifest.model, Tensors) else open_workspace
        opener(prepared.manifest, tmp_path).close()

    return load_


def only(output, change):
    return lambda name, values: change(values) if name == output else values


def with_model(prepared, graphs, **changes):
    model = structs.replace(prepared.manifest.model, **changes)
    return Prepared(structs.replace(prepared.manifest, model=model), {**prepared.graphs, **graphs})


def as_tensors(text, **constants):
    model = Tensors(network=Graph(file="model.onnx"), inputs=(), outputs=())
    graphs = {"model.onnx": parse_graph(text, **constants)}
    return Prepared(structs.replace(BLOBS.manifest, model=model), graphs)


@pytest.mark.parametrize(
    ("output", "change", "batch"),
    [
        (CANDIDATES, lambda rows: rows * np.float32([1, 1, 1, 1, 0.7, 1]), r"\d"),
        (CANDIDATES, lambda rows: rows + np.float32([20, 0, 20, 0, 0, 0]), r"\d"),
        (CANDIDATES, lambda rows: rows[:, :, [0, 1, 2, 3, 4, 4]] + np.float32([0, 0, 0, 0, 0, 7]), r"\d"),
        (CANDIDATES, lambda rows: rows * np.nan, r"\d"),
        (CANDIDATES, np.zeros_like, r"\d"),
        (PROTOTYPES, lambda planes: planes[[0, 1, 2, 0]] if len(planes) == 4 else planes, "4"),
        (COEFFICIENTS, np.negative, r"\d"),
        (PROTOTYPES, lambda planes: planes.swapaxes(2, 3), r"\d"),
    ],
    ids=["scores", "boxes", "classes", "NaN", "nothing", "one slot", "coefficients", "prototypes"],
)
def test_a_wrong_engine_is_refused_and_not_cached(load, cache, output, change, batch):
    with pytest.raises(
        BoxwrightError, match=rf"built a wrong engine .* at batch {batch}, '{output}' differs"
    ):
        load(BLOBS, only(output, change))
    assert not [*cache.rglob("engine.plan"), *cache.rglob("engine.plan.json")]


def test_a_right_engine_is_checked_once(load, emulator, cache, capsys):
    load(BLOBS, only(CANDIDATES, lambda rows: rows.astype(np.float16)))
    assert "passed its check" in capsys.readouterr().err
    assert list(cache.rglob("engine.plan.json"))
    emulator[0].delattr(verification, "compare_engine")
    load(BLOBS)
    assert not capsys.readouterr().err


def test_a_warm_start_imports_nothing_of_the_check():
    script = "import sys, boxwright.cuda.workspace; print({'onnx', 'onnxruntime'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_check_can_be_switched_off(load, cache, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_ENGINE_CHECK", "off")
    load(BLOBS, only(CANDIDATES, np.zeros_like))
    assert list(cache.rglob("engine.plan.json"))


def test_a_later_graph_is_tried_on_what_the_earlier_steps_give(load):
    first = blob_detector(serving=ON_GPU)
    graph = first.graphs["model.onnx"].graph
    graph.output[0].name = graph.node[-1].output[0] = "rough"
    later = parse_graph("g (float[B,2,6] best) => (float[B,2,6] candidates) { candidates = Identity(best) }")
    steps = (
        Graph(file="model.onnx"),
        Select(candidates="rough", output="best", count=2),
        Graph(file="2.onnx"),
    )
    outputs = (structs.replace(first.manifest.model.outputs[0], shape=(2, 6)),)
    two_graphs = with_model(first, {"2.onnx": later}, network=steps, outputs=outputs)
    with pytest.raises(BoxwrightError, match=r"wrong engine of \S+/2\.onnx"):
        load(two_graphs, only(CANDIDATES, lambda rows: rows / 2))
    load(two_graphs)


def test_a_second_stage_is_tried_at_its_own_size(load):
    classifier = known_detector([[0, 0, 64, 64, 0.9, 0], [0, 0, 64, 64, 0.1, 1]])
    both = with_stage(BLOBS, classifier)
    with pytest.raises(BoxwrightError, match=r"wrong engine of \S+/stage1_model\.onnx"):
        load(both, lambda _, values: values / 2 if values.shape[1:] == (2, 6) else values)
    load(both)


def test_a_graph_served_unchanged_is_tried_on_noise(load):
    doubling = as_tensors("g (float[B,500] x) => (float[B,500] y) { y = Add(x, x) }")
    with pytest.raises(BoxwrightError, match="at batch 3, 'y' differs"):
        load(doubling, lambda _, values: np.roll(values, 1, axis=0))
    load(doubling)


def test_a_graph_that_makes_much_of_rounding_is_not_refused_for_that(load, capsys):
    text = "g (float[B,500] x) => (float[B,500] y) { z = Mul(x, gain)\ny = Sin(z) }"
    load(as_tensors(text, gain=np.float32(200)), lambda _, values: values * 0.88)
    difference, tolerance = map(float, re.search(r"by (\S+), and (\S+) is", capsys.readouterr().err).groups())
    assert 0.08 < difference < tolerance < 0.5


def test_a_graph_that_makes_much_of_its_weights_rounding_is_not_refused_for_that(load):
    """As a network that expects 0 to 255, and so hardly feels the made-up input."""
    text = "g (float[B,500] x) => (float[B,500] y) { z = Add(x, weights)\ny = Sin(z) }"
    weights = np.random.default_rng(0).uniform(100, 200, (1, 500)).astype(np.float32)
    load(as_tensors(text, weights=weights), lambda _, values: values * 0.88)


def test_a_graph_that_onnx_runtime_cannot_run_is_served_with_a_word(load, emulator, cache, capsys):
    emulator[0].setattr(verification, "open_session", MagicMock(side_effect=RuntimeError("no MyPlugin")))
    load(BLOBS)
    assert "is not checked, since ONNX Runtime cannot run it (no MyPlugin)" in capsys.readouterr().err
    assert list(cache.rglob("engine.plan.json"))


def test_a_graph_that_draws_random_numbers_is_served_with_a_word(load, capsys):
    text = "g (float[B,500] x) => (float[B,500] y) { y = RandomUniformLike<seed=1.0>(x) }"
    load(as_tensors(text), lambda _, values: 1 - values)
    assert "is not checked, since it draws random numbers" in capsys.readouterr().err


def ranked(scores, order):
    """The best 100 of these boxes and their coefficients, with ties broken in `order`."""
    random = np.random.default_rng(0)
    corners, coefficients = random.uniform(0, 600, (len(scores), 2)), random.normal(size=(len(scores), 8))
    rows = np.column_stack([corners, corners + 40, scores, np.zeros(len(scores))])
    best = order[np.argsort(-scores[order], kind="stable")[:100]]
    return {CANDIDATES: rows[best], COEFFICIENTS: coefficients[best]}


@pytest.mark.parametrize(
    "scores", [np.ones(900), np.r_[np.linspace(0.3, 0.9, 5), np.full(895, 0.1)], np.linspace(0, 1, 900) ** 9]
)
def test_rows_may_be_reordered_and_a_topk_may_break_ties_as_it_likes(scores):
    rounded = scores * np.random.default_rng(1).uniform(0.997, 1.003, 900)
    expected, found = ranked(scores, np.arange(900)), ranked(rounded, np.arange(900)[::-1])
    assert max(detector_differences(expected, found, {CANDIDATES}).values()) < 0.01
    assert tensor_differences(expected, {CANDIDATES: found[CANDIDATES][::-1]}, ranks=True)[CANDIDATES] < 0.1


def test_a_model_that_finds_nothing_in_the_photos_is_still_checked():
    expected = ranked(np.linspace(0, 1, 900) ** 9 / 1000, np.arange(900))
    found = {CANDIDATES: expected[CANDIDATES] * [1, 1, 1, 1, 0, 1]}
    assert detector_differences(expected, found, {CANDIDATES})[CANDIDATES] > 0.5


def test_builds_on_one_gpu_take_turns_and_say_how_long_they_have_taken(emulator, tmp_path, capsys):
    patch, _ = emulator
    patch.setattr(progress, "_FIRST_REPORT_S", 0.01)
    said, builds, build, (gpu,) = [], [], plans.build_plan, find_gpus()

    def hear(words):
        wait_until(lambda: said.append(capsys.readouterr().err) or re.search(words, "".join(said)))

    def slow_build(*arguments):
        builds.append(plan_cache.is_building_on(gpu))
        hear(r"building the engine of \S+model\.onnx: \d+ s so far")
        return build(*arguments)

    patch.setattr(plans, "build_plan", slow_build)
    BLOBS.save(tmp_path)
    loading = threading.Thread(target=lambda: open_workspace(BLOBS.manifest, tmp_path).close())
    with plan_cache.turn_on(gpu):
        loading.start()
        hear(r"waiting for another engine's build on GPU 0: \d+ s so far")
        assert not builds and not plan_cache.is_building_on(gpu._replace(uuid="another"))
    loading.join()
    assert builds == [True] and not plan_cache.is_building_on(gpu)


def lanes_of(prepared, folder):
    manifest = structs.replace(prepared.manifest, serving=Serving(device="gpu", max_batch=1))
    replace(prepared, manifest=manifest).save(folder)
    lanes = 0
    for workspace in open_lanes(manifest, folder):
        with closing(workspace):
            lanes += 1
    return lanes


def test_free_memory_is_read_after_the_build(emulator, cache, tmp_path):
    def others_load_meanwhile():
        return cu.CUresult.CUDA_SUCCESS, 600 << 20 if any(cache.rglob("engine.plan")) else 16 << 30, 16 << 30

    emulator[0].setattr(cu, "cuMemGetInfo", others_load_meanwhile)
    assert lanes_of(BLOBS, tmp_path) == 1


def test_a_cached_model_waits_for_anothers_build_only_if_that_has_taken_its_memory(emulator, tmp_path):
    usual, (gpu,), lanes = lanes_of(BLOBS, tmp_path), find_gpus(), []
    free = MagicMock(return_value=(cu.CUresult.CUDA_SUCCESS, 600 << 20, 16 << 30))
    loading = threading.Thread(target=lambda: lanes.append(lanes_of(BLOBS, tmp_path)))
    with plan_cache.turn_on(gpu):
        assert lanes_of(BLOBS, tmp_path) == usual > 1
        emulator[0].setattr(cu, "cuMemGetInfo", free)
        loading.start()
        wait_until(lambda: free.called)
        free.return_value = (cu.CUresult.CUDA_SUCCESS, 16 << 30, 16 << 30)
    loading.join()
    assert lanes == [usual]


def test_full_tensorrt_keeps_its_timings_unasked_unless_they_gave_a_wrong_engine(monkeypatch, tmp_path):
    """Its builder needs a GPU, so a mock stands in. Another test checks these names against its bindings."""
    trt, gpu = MagicMock(__name__="tensorrt", __version__="10.13"), plans.Gpu(0, "Card", (8, 9), 1 << 33)
    monkeypatch.setattr(tensorrt_api, "load_tensorrt", lambda: trt)
    monkeypatch.setattr(tensorrt_api, "logger", MagicMock())
    trt.Builder().create_network.return_value = MagicMock(num_layers=0, num_inputs=0)
    trt.Builder().build_serialized_network.return_value = b"plan"
    create = trt.Builder().create_builder_config().create_timing_cache
    create.return_value.serialize.return_value = b"timings"
    BLOBS.save(tmp_path)

    def build(max_batch, check=None):
        plans.ensure_engine(
            GraphFiles(tmp_path / "model.onnx"), max_batch, BLOBS.manifest.builder, gpu, (), check
        )

    build(1)
    with pytest.raises(BoxwrightError, match="wrong"):
        build(2, MagicMock(side_effect=BoxwrightError("wrong")))
    build(2)
    assert [call.args for call in create.call_args_list] == [(b"",), (b"timings",), (b"",)]
