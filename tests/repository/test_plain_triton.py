"""Repositories on a `tritonserver` with nothing of ours around it."""

import os
import shlex
import subprocess
import venv
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from boxwright_client import Client
from boxwright_tools.repository import publish
from boxwright_tools.repository.changes import use_version
from boxwright_tools.server.installation import find_triton
from boxwright_tools.server.supervisor import free_ports, running_server
from tests.packaging.environments import pip_install
from tests.server.exposure import assert_command_line_opens_nothing, shared_memory_modes
from tests.server.serve_process import BOXWRIGHT, http_status
from tests.support.graphs import blob_detector, blob_picture
from tests.support.processes import is_gone, runners_of
from tests.support.programs import port_flags
from tests.support.server import infer, with_serving
from tests.support.waiting import wait_until

PICTURE = blob_picture(64, 128, ((16, 8, 48, 40), (255, 0, 0)))


@contextmanager
def plain_triton(command, ports, env=None):
    http_url, grpc_url = (f"127.0.0.1:{port}" for port in ports[:2])
    with subprocess.Popen(command, env=env) as triton:
        try:
            wait_until(
                lambda: triton.poll() is not None or http_status(http_url, "/v2/health/ready") == 200, 120
            )
            yield SimpleNamespace(http_url=http_url, grpc_url=grpc_url, triton=triton)
        finally:
            triton.terminate()


def test_the_printed_command_works_by_itself_after_versions_and_a_killed_build(tmp_path):
    repo, ports = tmp_path / "it's a repo", free_ports(3)
    publish(repo, "blobs", blob_detector())
    publish(repo, "blobs", with_serving(blob_detector(masks=True), layout="fused"))
    use_version(repo, "blobs", 1)
    (repo / "blobs/.staging/blobs").mkdir(parents=True)
    printed = subprocess.check_output(
        [*BOXWRIGHT, "serve", f"--repo={repo}", *port_flags(*ports), "--print-command"],
        env=os.environ | {"BOXWRIGHT_CACHE_DIR": str(tmp_path / "cache")},
        text=True,
    )
    with plain_triton(shlex.split(printed), ports, env={"PATH": os.defpath}) as server:
        found = infer(server, "blobs", [PICTURE])
        assert shared_memory_modes(server.triton.pid) == {0o600}
        assert_command_line_opens_nothing(server.triton.pid, server.http_url, server.grpc_url)
    assert found["det_boxes"].tolist() == [[[16, 8, 48, 40]]]
    assert "det_masks" not in found


@pytest.fixture
def container(tmp_path):
    """The wheel's Triton laid out as in NVIDIA's container, whose own Python has NumPy and no Boxwright."""
    wheel = find_triton()
    if not wheel.from_wheel:
        pytest.skip("needs the Triton wheel")
    root = tmp_path / "tritonserver"
    venv.create(root, symlinks=True)
    (packages,) = root.glob("lib/*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    libraries = f"LD_LIBRARY_PATH={wheel.environment()['LD_LIBRARY_PATH']}"
    launch = shlex.join(["env", libraries, str(wheel.executable), f"--backend-directory={root / 'backends'}"])
    (root / "bin/tritonserver").write_text(f'#!/bin/sh\nexec {launch} "$@"\n')
    (root / "bin/tritonserver").chmod(0o755)
    environment = {"PATH": f"{root / 'bin'}{os.pathsep}{os.defpath}"}
    subprocess.run([*BOXWRIGHT, "install-backend"], env=environment, check=True)
    publish(tmp_path / "repo", "blobs", with_serving(blob_detector(), layout="fused"))
    return environment


def bare_command(repo, ports):
    loopback = [f"--{endpoint}-address=127.0.0.1" for endpoint in ("http", "grpc", "metrics")]
    return ["tritonserver", f"--model-repository={repo}", *loopback, *port_flags(*ports)]


def test_after_install_backend_triton_needs_only_the_repository(tmp_path, container):
    ports = free_ports(3)
    with plain_triton(bare_command(tmp_path / "repo", ports), ports, env=container) as server:
        assert infer(server, "blobs", [PICTURE])["det_boxes"].tolist() == [[[16, 8, 48, 40]]]
        assert shared_memory_modes(server.triton.pid) == {0o600}


def test_a_plain_triton_replaces_a_runner_and_is_not_outlived_by_it(tmp_path, container):
    ports = free_ports(3)
    with (
        plain_triton(bare_command(tmp_path / "repo", ports), ports, env=container) as server,
        Client(server.grpc_url) as client,
    ):
        expected = client.detect("blobs", PICTURE).boxes.tolist()
        (first,) = runners_of(server.triton.pid, "blobs")
        first.kill()
        assert client.detect("blobs", PICTURE).boxes.tolist() == expected == [[16, 8, 48, 40]]
        (second,) = runners_of(server.triton.pid, "blobs")
        family = psutil.Process(server.triton.pid).children(recursive=True)
        server.triton.kill()
        try:
            wait_until(lambda: is_gone(second), 10)
        finally:
            for process in family:  # Triton's own stubs can outlive it
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_serve_runs_the_triton_on_path(tmp_path, container, monkeypatch):
    monkeypatch.setenv("PATH", container["PATH"])
    assert not find_triton().from_wheel
    with running_server(tmp_path / "repo", drain=False) as server:
        assert infer(server, "blobs", [PICTURE])["det_boxes"].tolist() == [[[16, 8, 48, 40]]]


@pytest.mark.slow
def test_a_triton_that_corrupts_tensors_under_numpy_2_loads_no_model(tmp_path, container):
    root = tmp_path / "tritonserver"
    for link in root.glob("lib/*/site-packages/numpy*"):
        link.unlink()
    pip_install(root / "bin/python", "numpy>=2")
    command = bare_command(tmp_path / "repo", free_ports(3))
    triton = subprocess.run(command, env=container, capture_output=True, text=True, timeout=60)
    assert triton.returncode == 1
    assert "corrupts tensors under NumPy 2" in triton.stderr + triton.stdout
