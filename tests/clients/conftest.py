import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from boxwright_client import Client


@pytest.fixture(scope="session")
def server(clients_server):
    return clients_server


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
        url = [] if "--url" in words else ["--url", server.grpc_url]
        monkeypatch.setattr(sys, "argv", ["boxwright", subcommand, *url, *map(str, words)])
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
