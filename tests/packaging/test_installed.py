import json
import subprocess
import sys
import zipfile

import pytest
import urllib3

from boxwright_tools.server.supervisor import free_ports
from tests.packaging.environments import install_offline, new_environment, pip_install
from tests.support.programs import CHECKOUT, in_background, is_listening, port_flags, require, run
from tests.support.stand_in import save_photo, save_yolov8

HEAVY = {"onnx", "onnxruntime", "tensorrt", "tensorrt_rtx", "torch"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", folder, cwd=CHECKOUT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def base_install(wheel, tmp_path_factory):
    python = new_environment(tmp_path_factory.mktemp("base"))
    install_offline(python, wheel, extra="")
    return python.parent


@pytest.fixture(scope="module")
def web_install(wheel, tmp_path_factory):
    python = new_environment(tmp_path_factory.mktemp("web"))
    install_offline(python, wheel, extra="web")
    return python.parent


def test_wheel_holds_every_source_file_and_kernel(wheel):
    sources = {
        str(path.relative_to(package.parent))
        for package in CHECKOUT.glob("[bct]*/boxwright*/")
        for path in package.rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert any(name.endswith(".cu") for name in sources)
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


@pytest.mark.parametrize("install", ["base_install", "web_install"])
def test_clients_installs_have_nothing_heavy(install, request):
    listing = "import pkgutil; print(*(module.name for module in pkgutil.iter_modules()))"
    modules = set(run(request.getfixturevalue(install) / "python", "-I", "-c", listing).split())
    assert "boxwright_client" in modules
    assert not HEAVY & modules


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "boxwright_tools", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {*HEAVY, "cuda", "cv2", "grpc", "matplotlib", "numpy", "PIL", "tritonclient"}


@pytest.mark.parametrize("arguments", [["build", "model.onnx"], ["serve"], ["demo"], ["web"]])
def test_base_install_names_the_extra_that_a_command_needs(base_install, tmp_path, arguments):
    done = subprocess.run(
        [base_install / "boxwright", *arguments], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "extra" in line
    assert "pip install" in line


def from_wheel_offline(python, wheel):
    install_offline(python, wheel, extra="server,web")


def from_wheel(python, wheel):
    pip_install(python, f"{wheel}[server,web]")


def from_git(python, _):
    require("git")
    # Older pips refuse a URL that has no host.
    url = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
    pip_install(python, f"boxwright[server,web] @ {url}")


def through_gateway(boxwright, url, photo):
    """What it answers for the photo, once it has served the page and drawn a picture."""
    (port,) = free_ports(1)
    page, fields = f"http://127.0.0.1:{port}/", {"image": (photo.name, photo.read_bytes())}
    command = [boxwright, "web", url, f"--port={port}"]
    with in_background(command, lambda: is_listening(port), cwd=photo.parent) as process:
        assert b'src="page/main.js"' in urllib3.request("GET", page, timeout=60).data
        assert (
            "javascript" in urllib3.request("GET", f"{page}page/main.js", timeout=60).headers["Content-Type"]
        )
        drawn, answer = (
            urllib3.request("POST", f"{page}detect/yolo?format={kind}", fields=fields, timeout=60)
            for kind in ("jpeg", "json")
        )
    assert process.returncode == 0
    assert drawn.data.startswith(b"\xff\xd8")
    return answer.json()["detections"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "install",
    [from_wheel_offline, *(pytest.param(way, marks=pytest.mark.slow) for way in (from_wheel, from_git))],
)
def test_extras_build_and_serve_for_a_client_and_a_gateway(
    install, wheel, base_install, web_install, tmp_path
):
    python = new_environment(tmp_path / "my environment")
    install(python, wheel)
    boxwright = python.with_name("boxwright")
    save_yolov8(tmp_path / "yolov8n.onnx")
    box = save_photo(tmp_path / "street.jpg")
    run(boxwright, "build", "yolov8n.onnx", "--name", "yolo", cwd=tmp_path)
    ports = free_ports(3)
    detect = ["detect", "yolo", "street.jpg", f"--url=localhost:{ports[1]}"]
    with in_background(
        [boxwright, "serve", *port_flags(*ports)], lambda: is_listening(ports[2]), cwd=tmp_path
    ):
        (found,) = json.loads(run(boxwright, *detect, "--json", cwd=tmp_path))["detections"]
        run(base_install / "boxwright", *detect, "-o", "out.jpg", cwd=tmp_path)
        for program in (boxwright, web_install / "boxwright"):
            assert through_gateway(program, detect[-1], tmp_path / "street.jpg") == [found]
    assert (found["label"], found["box"]) == ("person", pytest.approx(box, abs=0.01))
    assert (tmp_path / "out.jpg").read_bytes().startswith(b"\xff\xd8")
