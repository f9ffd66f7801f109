import ast
import os
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import numpy_helper

from boxwright.manifest import Graph, Plan, Recipe, Serving, Tensors, TensorSpec
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import default_serving
from boxwright_tools.repository.configs import model_config, render, schema, step_configs
from boxwright_tools.repository.prepared_model import Prepared
from tests.support.graphs import blob_detector, known_detector

EXAMPLE = Path(__file__).parents[2] / "model_repository" / "example.md"
MANIFEST = blob_detector(masks=True).manifest


def tensors_manifest(network, **fields):
    ports = (TensorSpec("x", "float16", (3, -1)), TensorSpec("scale", "float32", ()))
    return replace(MANIFEST, model=Tensors(network=network, inputs=ports, outputs=ports, **fields))


def test_gpu_steps_run_on_every_gpu_and_never_take_tritons_gpu_tensors():
    steps = step_configs("m", 1, replace(MANIFEST, serving=Serving(device="gpu")))
    groups = [group for config in steps.values() for group in config.instance_group]
    assert [(group.kind, list(group.gpus)) for group in groups] == [
        (schema.ModelInstanceGroup.KIND_GPU, [])
    ] * 4
    assert not any("FORCE_CPU_ONLY_INPUT_TENSORS" in config.parameters for config in steps.values())
    assert all(config.HasField("dynamic_batching") for config in steps.values())


def test_jetson_has_no_gpu_instance_and_no_gpu_tensor():
    manifest = replace(MANIFEST, serving=default_serving(None, "gpu", "jetson", None, Prepared(MANIFEST)))
    config = model_config("m", 1, manifest)
    assert not step_configs("m", 1, manifest)
    assert [group.kind for group in config.instance_group] == [schema.ModelInstanceGroup.KIND_CPU]
    assert "FORCE_CPU_ONLY_INPUT_TENSORS" not in config.parameters
    assert config.max_batch_size <= 8
    with pytest.raises(BoxwrightError, match="fused"):
        default_serving("ensemble", "gpu", "jetson", None, Prepared(MANIFEST))


def test_tensors_keep_their_types_and_metadata():
    metadata = {"names": "{0: '行人 🚶'}"}
    config = model_config("m", 1, tensors_manifest(Graph(file="m.onnx"), metadata=metadata))
    assert [(port.data_type, port.dims, port.HasField("reshape")) for port in config.input] == [
        (schema.TYPE_FP16, [3, -1], False),
        (schema.TYPE_FP32, [1], True),
    ]
    assert ast.literal_eval(config.parameters["metadata"].string_value) == metadata


def test_a_graph_with_no_batch_axis_is_not_batched():
    config = model_config("m", 1, tensors_manifest(Graph(file="m.onnx", batched=False)))
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (0, False)


def test_a_ready_engine_keeps_its_batch_limit_and_needs_a_gpu():
    engine = Prepared(replace(tensors_manifest(Plan(file="m.plan")), serving=Serving(max_batch=2)))
    assert default_serving(None, "gpu", "server", None, engine).max_batch == 2
    with pytest.raises(BoxwrightError, match="up to 2"):
        default_serving(None, "gpu", "server", 3, engine)
    with pytest.raises(BoxwrightError, match="only on a GPU"):
        default_serving(None, "cpu", "server", None, engine)


def test_only_a_small_fused_box_detector_gets_the_larger_batch():
    def batch(model, layout="fused", device="gpu"):
        return default_serving(layout, device, "server", None, model).max_batch

    small, large = blob_detector(), blob_detector()
    (graph,) = large.graphs.values()
    graph.graph.initializer.append(numpy_helper.from_array(np.zeros(6_000_000, np.float32), "weights"))
    assert batch(small) == 64
    assert [batch(large), batch(blob_detector(masks=True)), batch(small, "ensemble")] == [32] * 3
    assert batch(small, device="cpu") == 8


@pytest.mark.parametrize("layout", ["ensemble", "fused"])
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_machine_that_builds_leaves_no_trace(monkeypatch, layout, device):
    def built_on(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
        return default_serving(layout, device, "server", None, blob_detector())

    assert built_on(2) == built_on(16) == built_on(64)
    assert (built_on(2).lanes, built_on(2).lane_batch) == (0, 0)


def test_the_example_is_current():
    model = known_detector(
        [[0] * 6] * 8400, Recipe(height=640, width=640), labels=("person", "bicycle", "car")
    )
    manifest = replace(model.manifest, serving=default_serving(None, "gpu", "server", None, model))
    page = (
        "# The configs of one model\n\n"
        "What `boxwright build` writes for a 640x640 YOLOv8 detector with three classes, on a machine\n"
        "with a GPU. `UPDATE_EXAMPLE=1 pytest tests/repository` generates this page.\n"
    )
    for config in [model_config("yolo", 1, manifest), *step_configs("yolo", 1, manifest).values()]:
        page += f"\n## {config.name}/config.pbtxt\n\n```text\n{render(config).decode()}```\n"
    if os.environ.get("UPDATE_EXAMPLE"):
        EXAMPLE.write_text(page)
    assert EXAMPLE.read_text() == page, "run this test with UPDATE_EXAMPLE=1"
