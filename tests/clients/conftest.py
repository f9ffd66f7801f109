import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from boxwright.manifest import Serving
from boxwright_client import Client
from tests.support.graphs import blob_detector, known_detector
from tests.support.server import serving


@pytest.fixture(scope="session")
def clients_repo(tmp_path_factory):
    return tmp_path_factory.mktemp("clients_repo")


@pytest.fixture(scope="session")
def server(clients_repo):
    fused = Serving(layout="fused", max_batch=8)
    models = {
        "blobs": blob_detector(serving=fused),
        "seg": blob_detector(masks=True, serving=Serving(layout="ensemble", max_batch=8)),
        "known": known_detector([[8, 24, 56, 56, 0.9, 0]], labels=("行人",), serving=fused),
    }
    with serving(clients_repo, models, allow_shared_memory=True, drain=False) as running:
        yield running


@pytest.fixture(params=["grpc", "http"])
def url(request, server):
    return server.grpc_url if request.param == "grpc" else f"http://{server.http_url}"


@pytest.fixture
def client(url):
    with Client(url) as connected:
        yield connected


@pytest.fixture
def boxwright(server, tmp_path, monkeypatch, capfd):
    """Runs a command in `tmp_path` against the server, and gives its status, stdout and stderr."""
    from boxwright_tools.cli import main

    def run(subcommand, *words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(
            sys, "argv", ["boxwright", subcommand, "--url", server.grpc_url, *map(str, words)]
        )
        with pytest.raises(SystemExit) as ended:
            main()
        return subprocess.CompletedProcess(words, ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def chinese_font():
    fonts = sorted(Path("/usr/share/fonts").rglob("wqy-*.ttc"))
    if not fonts:
        pytest.skip("needs a Chinese font: Debian's fonts-wqy-microhei")
    return fonts[0]


@pytest.fixture(scope="session")
def nginx():
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    if program is None:
        pytest.skip("needs nginx")
    return program
