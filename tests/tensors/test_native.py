"""`tensorrt_plan` models. The Triton that pip installs cannot load them, so only their files are checked."""

import ast
import sys

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from boxwright_client.errors import BoxwrightError
from boxwright_tools.building.tensors import publish_native
from boxwright_tools.building.tensors.native import native_config
from boxwright_tools.repository import publish
from tests.support.graphs import blob_detector
from tests.support.programs import run
from tests.tensors.models import HEADER, end_to_end, ports_of


def read_config(repo):
    return text_format.Parse((repo / "colours" / "config.pbtxt").read_bytes(), schema.ModelConfig())


def files(repo):
    return {path.relative_to(repo).as_posix() for path in repo.rglob("*") if path.is_file()}


def test_build_writes_a_bare_plan_and_a_config_in_tritons_schema(engine_file, plan, tmp_path):
    repo = tmp_path / "repo"
    run(sys.executable, "-m", "boxwright_tools", "build", engine_file, "--native", "--repo", repo)
    config = read_config(repo)
    assert files(repo) == {"colours/config.pbtxt", "colours/1/model.plan"}
    assert (repo / "colours/1/model.plan").read_bytes() == plan
    assert (config.name, config.platform, config.backend) == ("colours", "tensorrt_plan", "")
    metadata = ast.literal_eval(config.parameters["metadata"].string_value)
    assert ast.literal_eval(metadata["names"]) == HEADER["names"]


def test_with_no_gpu_the_tensors_are_left_for_triton_to_fill_in(engine_file, tmp_path, no_gpu, capsys):
    publish_native(engine_file, tmp_path, "colours")
    config = read_config(tmp_path)
    assert (config.max_batch_size, len(config.input), len(config.output)) == (0, 0, 0)
    assert "for Triton to fill in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batch", "asked", "limit", "dims"),
    [("batch", None, 8, [3, 32, 64]), ("batch", 4, 4, [3, 32, 64]), (2, None, 0, [2, 3, 32, 64])],
)
def test_dims_leave_out_the_batch_axis_exactly_when_triton_batches(batch, asked, limit, dims):
    config = native_config("m", ports_of(end_to_end(batch), (1, 8)), {}, asked)
    assert (config.max_batch_size, config.HasField("dynamic_batching")) == (limit, limit > 0)
    assert [(port.name, port.data_type, port.dims) for port in config.input] == [
        ("images", schema.TYPE_FP32, dims)
    ]
    assert (config.output[0].name, config.output[0].data_type) == ("num_dets", schema.TYPE_INT32)


def test_a_batch_past_the_engines_limit_is_refused():
    with pytest.raises(BoxwrightError, match="limit is 2"):
        native_config("m", ports_of(end_to_end()), {}, 3)


def test_building_again_adds_a_version_and_serves_only_that(engine_file, tmp_path):
    repo = tmp_path / "repo"
    assert [publish_native(engine_file, repo, "colours") for _ in range(2)] == [1, 2]
    assert read_config(repo).version_policy.specific.versions == [2]
    assert {"colours/1/model.plan", "colours/2/model.plan"} < files(repo)


def test_another_kind_of_model_is_not_overwritten(engine_file, tmp_path):
    publish(tmp_path, "colours", blob_detector())
    before = files(tmp_path), read_config(tmp_path)
    with pytest.raises(BoxwrightError, match="choose another name"):
        publish_native(engine_file, tmp_path, "colours")
    assert (files(tmp_path), read_config(tmp_path)) == before
