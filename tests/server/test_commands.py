"""`probe`, `doctor`, `install-backend`, and what `serve` does before it starts anything."""

import os
import shutil
import socket
from types import SimpleNamespace

import numpy as np
import pytest

from boxwright.manifest import Recipe, Serving
from boxwright.sizing import MIB
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository import publish
from boxwright_tools.server import arguments, diagnostics, memory_needs
from boxwright_tools.server.installation import STUB, assemble_backends, find_triton
from boxwright_tools.server.memory_needs import shared_memory_need
from boxwright_tools.server.supervisor import free_ports
from tests.support.graphs import blob_detector
from tests.support.programs import port_flags


@pytest.fixture
def run(boxwright, monkeypatch, tmp_path):
    monkeypatch.setenv("BOXWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return boxwright


@pytest.fixture
def repo(tmp_path):
    publish(tmp_path / "repo", "blobs", blob_detector(serving=Serving(layout="fused", max_batch=8)))
    return tmp_path / "repo"


@pytest.fixture
def triton_on_path(tmp_path, monkeypatch):
    """An installation laid out as in NVIDIA's container. It is never started."""
    root = tmp_path / "tritonserver"
    for folder in ("bin", "backends/python", "backends/tensorrt"):
        (root / folder).mkdir(parents=True)
    (root / "bin/tritonserver").touch(0o755)
    (root / "TRITON_VERSION").write_text("2.71.0\n")
    (root / "backends/python" / STUB).touch()
    monkeypatch.setenv("PATH", f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return root


def test_probe_runs_every_public_model(run, shared_server, shared_repo):
    http = ["--url", shared_server.http_url]
    for options in (http, [*http, "--repo", shared_repo], ["--url", shared_server.grpc_url]):
        result = run("probe", *options)
        assert result.status == 0
        names = ["blobs_ensemble", "blobs_fused", "known_ensemble", "known_fused", "short_queue"]
        assert result.out.splitlines() == [f"{name} answers" for name in names]


def test_probe_fails_for_a_missing_model_or_a_silent_server(run, shared_server, repo):
    missing = run("probe", "--url", shared_server.http_url, "--repo", repo)
    assert (missing.status, "'blobs'" in missing.err) == (1, True)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        result = run("probe", "--url", f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", 0.1)
    assert (result.status, "timed out" in result.err) == (1, True)


def test_doctor_passes_a_machine_that_can_serve(run, repo):
    result = run("doctor", "--repo", repo, *port_flags(*free_ports(3)))
    assert result.status == 0
    assert all(
        f" {subject}:" in result.out for subject in ("Triton", "NumPy", "ports", "TensorRT", "/dev/shm")
    )


@pytest.mark.parametrize("command", ["doctor", "serve"])
def test_a_port_in_use_is_named_with_its_option(run, repo, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, (http, metrics) = taken.getsockname()[1], free_ports(2)
        result = run(command, "--repo", repo, *port_flags(http, port, metrics))
    assert result.status == 1
    assert f":{port}: Address already in use; free it, or change --grpc-port" in result.out + result.err


@pytest.mark.parametrize("command", ["doctor", "serve"])
def test_a_gpu_model_with_no_gpu_is_an_error(run, repo, monkeypatch, command):
    def no_gpu():
        raise BoxwrightError("there is no driver")

    for module in (diagnostics, arguments):
        monkeypatch.setattr(module, "find_gpus", no_gpu)
    publish(repo.with_name("gpu"), "fast", blob_detector(serving=Serving(device="gpu")))
    result = run(command, "--repo", repo.with_name("gpu"), *port_flags(*free_ports(3)))
    assert (result.status, "--device cpu" in result.out + result.err) == (1, True)


def test_doctor_refuses_numpy_2_beside_the_triton_wheel(run, repo, monkeypatch):
    if not find_triton().from_wheel:
        pytest.skip("this Triton is not the wheel's")
    monkeypatch.setattr(np, "__version__", "2.1.0")
    result = run("doctor", "--repo", repo, *port_flags(*free_ports(3)))
    assert (result.status, "numpy<2" in result.out) == (1, True)


def test_dockers_small_shm_gets_a_warning_with_the_size_needed(run, repo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 * MIB))
    result = run("serve", "--repo", repo, "--print-command")
    size = int(result.err.partition("--shm-size=")[2].partition("m")[0])
    assert 8 * 3840 * 2160 * 3 < size * MIB < 9 * 3840 * 2160 * 3
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size * MIB))
    assert run("serve", "--repo", repo, "--print-command").err == ""


def test_the_users_allocator_settings_come_last_and_so_win(run, repo, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.top_pad=4096")
    words = run("serve", "--repo", repo, "--print-command").out.split()
    assert f"GLIBC_TUNABLES={memory_needs.GLIBC_TUNABLES}:glibc.malloc.top_pad=4096" in words


def test_triton_gets_no_pools_unless_another_backend_may_need_them(run, repo):
    assert "--pinned-memory-pool-byte-size=0" in run("serve", "--repo", repo, "--print-command").out
    (repo / "theirs" / "1").mkdir(parents=True)
    (repo / "theirs" / "config.pbtxt").write_text('backend: "python"')
    assert "pool-byte-size" not in run("serve", "--repo", repo, "--print-command").out


def test_shared_memory_has_room_for_the_tensors_between_a_released_cpu_ensembles_steps():
    def need(layout):
        model = blob_detector(Recipe(height=640, width=640), serving=Serving(layout=layout, max_batch=64))
        return shared_memory_need([model.manifest], gpu_count=0)

    assert need("ensemble") > need("fused") + 2 * 64 * 640 * 640 * 3


def test_serve_says_what_to_do_with_no_model(run, tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        result = run("serve", "--repo", folder, *port_flags(*free_ports(3)))
        assert (result.status, "boxwright build" in result.err) == (1, True)


def test_half_of_the_tls_options_is_wrong_usage(run, repo):
    assert run("serve", "--repo", repo, "--tls-cert", __file__).status == 2


def test_the_triton_on_path_keeps_its_backends_and_is_left_untouched(triton_on_path, tmp_path):
    assemble_backends(find_triton(), tmp_path / "ours")
    folders = {path.name for path in (tmp_path / "ours").iterdir() if path.is_dir()}
    assert folders == {"boxwright", "python", "tensorrt"}
    assert not (triton_on_path / "backends/boxwright").exists()


def test_install_backend_defaults_to_the_triton_on_path_and_checks_its_python(run, triton_on_path):
    assert run("install-backend").status == 0
    assert (triton_on_path / "backends/boxwright/model.py").is_file()
    (triton_on_path / "backends/python" / STUB).write_bytes(b"\0libpython3.8.so.1.0\0")
    result = run("install-backend")
    assert (result.status, "runs Python 3.8" in result.err) == (1, True)


def test_versions_lists_moves_and_removes(run, repo):
    publish(repo, "blobs", blob_detector())

    def marks(*options):
        return [line[:3] for line in run("versions", "blobs", "--repo", repo, *options).out.splitlines()]

    assert marks() == ["  1", "* 2"]
    assert marks("--use", 1) == ["* 1", "  2"]
    assert marks("--remove", 2) == ["* 1"]
    assert "it has: blobs" in run("versions", "blob", "--repo", repo).err
