"""`--version`, `list`, `remove`, `BOXWRIGHT_URL`, and an address with the wrong port."""

import json
import shutil
from importlib import metadata

import pytest

from boxwright_client import Client, ServerError, ServerUnavailableError
from boxwright_tools.building.tensors.native import native_config
from boxwright_tools.repository import configs, list_models, publish
from tests.support.commands import subcommands
from tests.support.graphs import blob_detector
from tests.support.server import with_serving

SERVED = ["blobs_ensemble", "blobs_fused", "known_ensemble", "known_fused", "short_queue"]


def files(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def add_foreign_model(repo, name, config):
    (repo / name / "1").mkdir(parents=True)
    (repo / name / "config.pbtxt").write_bytes(config)


def test_version(boxwright):
    assert boxwright("--version") == (0, f"boxwright {metadata.version('boxwright')}\n", "")


def test_a_server_lists_what_its_repository_does(boxwright, shared_server, shared_repo):
    built = json.loads(boxwright("list", "--repo", shared_repo, "--json").out)
    assert [row["name"] for row in built] == SERVED
    assert [row["task"] for row in built] == ["segment"] * 2 + ["detect"] * 3
    assert (built[0]["layout"], built[0]["versions"], built[2]["labels"][1]) == ("ensemble", [1], "行人 🚶")
    for url in (shared_server.grpc_url, f"http://{shared_server.http_url}"):
        served = json.loads(boxwright("list", "--url", url, "--json").out)
        assert all(row.items() <= whole.items() for row, whole in zip(served, built, strict=True))
        assert {"name", "version", "task", "labels", "input_size", "max_batch"} <= served[0].keys()


def test_the_table_shows_the_current_version_and_a_damaged_model_hides_no_other(boxwright, tmp_path):
    repo = tmp_path / "model_repository"
    for name in ("blobs", "blobs", "cut"):
        publish(repo, name, blob_detector())
    (repo / "cut" / "1" / "manifest.json").write_text("{")
    add_foreign_model(repo, "theirs", b'backend: "python"')
    listed = boxwright("list")
    rows = [[cell.strip() for cell in line.split("|")[1:4]] for line in listed.out.splitlines()[2:]]
    assert rows == [["blobs", "2", "detect"], ["cut", "", "damaged"], ["theirs", "", "tensors"]]
    assert (listed.status, "cut/1/manifest.json" in listed.err) == (0, True)


def test_list_with_nothing_to_list(boxwright, tmp_path):
    assert boxwright("list", "--repo", tmp_path, "--json").out == "[]\n"
    assert "has no model" in boxwright("list", "--repo", tmp_path).err
    assert "there is no model repository" in boxwright("list").err
    assert boxwright("list", "--repo", tmp_path, "--url", "127.0.0.1:1").status == 2


def test_every_url_defaults_to_the_variable():
    options = [option for each in subcommands().values() for option in each.params if "--url" in option.opts]
    assert len(options) >= 5 and {option.envvar for option in options} == {"BOXWRIGHT_URL"}


def test_a_flag_wins_over_the_variable(boxwright, shared_server, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_URL", shared_server.grpc_url)
    assert [row["name"] for row in json.loads(boxwright("list", "--json").out)] == SERVED
    assert boxwright("probe", "blobs_fused").out == "blobs_fused answers\n"
    assert boxwright("list", "--repo", tmp_path, "--json").out == "[]\n"
    assert "it speaks HTTP" in boxwright("list", "--url", shared_server.http_url).err


def test_a_client_at_the_wrong_port_is_told_so_without_retrying(shared_server):
    for url, error, words in [
        (shared_server.http_url, ServerUnavailableError, "wrong port, since it speaks HTTP, not gRPC"),
        (f"http://{shared_server.grpc_url}", ServerUnavailableError, "it speaks gRPC, not HTTP"),
        (f"http://{shared_server.metrics_url}", ServerError, "does not answer as Triton does"),
    ]:
        with Client(url, retries=10**6, timeout_s=1000) as client, pytest.raises(error, match=words):
            client.describe("blobs_fused")


@pytest.mark.parametrize("layout", ["ensemble", "fused"])
def test_remove_takes_all_that_the_builds_added_and_nothing_else(boxwright, tmp_path, layout):
    repo, model = tmp_path / "model_repository", with_serving(blob_detector(masks=True), layout=layout)
    for neighbour in ("yolo2", "yolo_v1", "my_yolo", "yolo.old"):
        publish(repo, neighbour, model)
    before = files(repo)
    for _ in range(2):
        publish(repo, "yolo", model)
    assert boxwright("remove", "yolo") == (0, "Removed yolo from model_repository.\n", "")
    assert files(repo) == before


def test_remove_takes_the_last_model_a_damaged_one_a_native_one_and_steps_left_behind(boxwright, tmp_path):
    repo = tmp_path / "model_repository"
    for name in ("cut", "half", "last"):
        publish(repo, name, blob_detector())
    (repo / "cut" / "config.pbtxt").write_text("name: {")
    shutil.rmtree(repo / "half")
    add_foreign_model(repo, "native", configs.render(native_config("native", None, {}, None)))
    assert [boxwright("remove", name).status for name in ("cut", "half", "native", "last")] == [0] * 4
    assert [path.name for path in repo.iterdir() if path.is_dir()] == []


def test_of_a_linked_model_only_the_link_is_removed(boxwright, tmp_path):
    publish(tmp_path / "store", "yolo", with_serving(blob_detector(), layout="fused"))
    before = files(tmp_path / "store")
    (tmp_path / "model_repository").mkdir()
    (tmp_path / "model_repository" / "yolo").symlink_to("../store/yolo")
    assert boxwright("remove", "yolo").status == 0
    assert (list_models(tmp_path / "model_repository"), files(tmp_path / "store")) == ([], before)


@pytest.mark.parametrize("name", ["yol", "theirs", "yolo_v1_engine", "..", "yolo/1", ""])
def test_remove_refuses_what_is_no_model_of_ours(boxwright, tmp_path, name):
    publish(tmp_path / "model_repository", "yolo", blob_detector())
    add_foreign_model(tmp_path / "model_repository", "theirs", b'backend: "python"')
    before = files(tmp_path)
    refused = boxwright("remove", name)
    assert (refused.status, files(tmp_path)) == (1, before)
    assert "it has: yolo" in refused.err or "cannot name a model" in refused.err
