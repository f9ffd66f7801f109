"""Ready engines and unchanged graphs in TensorRT."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from boxwright.cuda.engines import tensorrt_api
from boxwright.pipeline.detection import open_pipeline
from boxwright_client.errors import BoxwrightError
from boxwright_tools.building import BuildOptions, build_model
from boxwright_tools.building.source_options import SourceOptions
from boxwright_tools.building.tensors import prepare_tensors
from boxwright_tools.building.tensors.engine_file import read_engine_file
from boxwright_tools.building.tensors.engine_ports import read_ports
from boxwright_tools.repository import current_folder
from boxwright_tools.server.supervisor import running_server
from tests.tensors.models import (
    BOXES,
    NAMES,
    call,
    end_to_end,
    from_version,
    plan_of,
    ports_of,
    save,
    with_header,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def server(plan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu_tensors")
    (folder / "engine").write_bytes(with_header(plan))
    text = "graph (float[b,3,h,w] x) => (float[b,3,h,w] y) { y = Add(x, x) }"
    graph = save(folder, text, {"imgsz": "[64, 96]", "stride": "32"})
    options = BuildOptions(source=SourceOptions(tensors=True), device="gpu", max_batch=2, instances={"": 1})
    for path in (folder / "engine", graph):
        build_model(str(path), path.stem, folder / "repo", options)
    with running_server(folder / "repo") as running:
        yield running


def test_an_engines_tensors_and_ranges_are_read_from_behind_its_header(engine_file):
    found, expected = read_ports(read_engine_file(engine_file).plan), ports_of(end_to_end())
    assert found.ranges == expected.ranges
    assert [set(specs) for specs in found.signature] == [set(specs) for specs in expected.signature]


def test_an_engine_from_another_tensorrt_is_refused_with_both_versions(plan, tmp_path):
    path = tmp_path / "old.engine"
    # TensorRT ignores those four bytes, so the rest has to be unreadable as well, as an old engine's is.
    path.write_bytes(from_version(plan, (8, 6, 1, 6))[:64])
    with pytest.raises(BoxwrightError, match=rf"8\.6\.1\.6.*{tensorrt_api.version()}"):
        prepare_tensors(path, SourceOptions(tensors=True))


def test_an_engine_is_served_unchanged(server):
    images = np.random.default_rng(0).random((2, 3, 32, 64), np.float32)
    reply = call(server, "engine", images=images)
    np.testing.assert_array_equal(reply["det_scores"], images.max(axis=(2, 3)))
    assert (reply["num_dets"].tolist(), reply["det_classes"].tolist()) == ([[2]] * 2, [[0, 1, 2]] * 2)


def test_a_graph_takes_any_size_in_its_range_and_refuses_others(server):
    with pytest.raises(InferenceServerException, match=r"\[2, 3, 64, 96\]"):
        call(server, "graph", x=np.zeros((1, 3, 128, 96), np.float32))
    for shape in ((2, 3, 64, 96), (1, 3, 32, 64)):
        x = np.random.default_rng(0).random(shape, np.float32)
        np.testing.assert_array_equal(call(server, "graph", x=x)["y"], 2 * x)


@pytest.mark.parametrize(("batch", "element"), [("batch", "float"), (1, "float16")])
def test_an_end_to_end_engine_is_a_detector(tmp_path, batch, element):
    path = tmp_path / "colours.engine"
    path.write_bytes(with_header(plan_of(end_to_end(batch, element))))
    options = BuildOptions(source=SourceOptions(family="yolov6"), max_batch=2)
    built = build_model(str(path), "colours", tmp_path / "repo", options)
    pictures = [
        np.full((64, 128, 3), (102, 204, 255), np.uint8),
        np.full((96, 192, 3), (255, 0, 0), np.uint8),
    ]
    with open_pipeline(current_folder(tmp_path / "repo", "colours")) as pipeline:
        first, second = pipeline.detect(pictures)
    assert built.manifest.detector.labels == NAMES
    assert (first.class_ids.tolist(), second.class_ids.tolist()) == ([1, 0], [0])
    np.testing.assert_allclose(first.scores, [0.8, 0.4], atol=1e-3)
    np.testing.assert_allclose(first.boxes, BOXES[[1, 0]] * 2)
    np.testing.assert_allclose(second.boxes, BOXES[:1] * 3)
