import os
import sys
from collections import namedtuple
from pathlib import Path

import pytest

from boxwright_client.errors import BoxwrightError
from boxwright_tools import cli

CHECKOUT = Path(__file__).resolve().parents[1]
Ended = namedtuple("Ended", ["status", "out", "err"])


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the long checks")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU and TensorRT")
    config.addinivalue_line("markers", "slow: a long check, run with --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("a long check; run it with --slow")
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")


def why_no_gpu():
    from boxwright.cuda.probe import find_gpus

    try:
        find_gpus()
    except BoxwrightError as error:
        return str(error)
    return None


@pytest.fixture
def no_gpu():
    if not why_no_gpu():
        pytest.skip("is about machines with no GPU")


@pytest.fixture
def gpu():
    """The machine's GPU, or else the emulator, which other processes do not see."""
    if not why_no_gpu():
        yield
        return
    pytest.importorskip("cuda.bindings")
    from tests.support.emulator import emulated_gpu

    with emulated_gpu():
        yield


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """For models that run in this process."""
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture(scope="session")
def data_dir():
    """Real models and labelled images, which are not part of the project: see docs/validation.md."""
    folder = Path(os.environ.get("BOXWRIGHT_TEST_DATA", CHECKOUT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real models and images; set BOXWRIGHT_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def clients_repo(tmp_path_factory):
    return tmp_path_factory.mktemp("clients_repo")


@pytest.fixture(scope="session")
def clients_server(clients_repo):
    """It is here because pytest would start one for each conftest that imported it."""
    from boxwright.manifest import Serving
    from tests.support.graphs import blob_detector, known_detector
    from tests.support.server import serving

    fused = Serving(layout="fused", max_batch=8)
    models = {
        "blobs": blob_detector(serving=fused),
        "seg": blob_detector(masks=True, serving=Serving(layout="ensemble", max_batch=8)),
        "known": known_detector([[8, 24, 56, 56, 0.9, 0]], labels=("行人",), serving=fused),
    }
    with serving(clients_repo, models, allow_shared_memory=True) as running:
        yield running


@pytest.fixture
def boxwright(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["boxwright", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Ended(stop.value.code, *capsys.readouterr())

    return run
