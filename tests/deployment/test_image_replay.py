"""Each Dockerfile's own commands, run without Docker: in a new virtual environment, with its paths moved."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import urllib3

from boxwright_tools.server.supervisor import free_ports
from tests.deployment.dockerfiles import Dockerfile
from tests.support.programs import CHECKOUT, in_background, is_listening, port_flags, require, run
from tests.support.stand_in import save_photo, save_yolov8

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_PATHS = re.compile(r"(?<![\w/])/(source|scratch|models|cache|opt|cameras(?=/)|state)\b")


@pytest.fixture
def root():
    """Stands for the image's `/`. Its /source has what .dockerignore lets through, and no more."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("source", "scratch", "models", "cache", "cameras", "state"):
            Path(folder, name).mkdir()
        for name in re.findall(r"^!(.*)", (CHECKOUT / ".dockerignore").read_text(), re.MULTILINE):
            run("cp", "-r", CHECKOUT / name, Path(folder, "source"))
        yield Path(folder)


def require_python(version):
    python = require(f"python{version}")
    # pyenv has a name on PATH for every version that it holds, active or not.
    if subprocess.run([python, "--version"], capture_output=True).returncode:
        pytest.skip(f"{python} does not run: activate that version")
    return python


def moved(text, root):
    return _PATHS.sub(rf"{root}/\1", text)


def install_steps(dockerfile, root):
    """Adding packages, users and their folders would change this machine, so those steps are left out."""
    steps = [re.sub(r"--mount=\S+", "", step) for step in dockerfile.all("RUN")]
    kept = [step for step in steps if not step.startswith(("apt-get", "useradd", "groupadd", "install -d"))]
    return [moved(step, root) for step in kept]


@pytest.mark.parametrize("image", ["cpu", "gpu"])
def test_image_installs_serves_and_stops(image, root):
    dockerfile = Dockerfile(image)
    run(require_python("3.12"), "-m", "venv", root / "usr")
    path, steps = f"{root}/usr/bin:/usr/bin:/bin", install_steps(dockerfile, root)
    if image == "gpu":  # the base image has virtualenv, and the wheel stands in for its Triton
        path = moved(dockerfile.all("ENV")[0], root).removeprefix("PATH=").replace("$PATH", path)
        steps[:1] = ["pip install virtualenv", steps[0], "pip install --no-deps nvidia-pytriton==0.7.0"]
    building = os.environ | {"PATH": path}
    for step in steps:
        run("sh", "-c", step, env=building)

    variable, _, value = moved(dockerfile.last("ENV"), root).partition("=")
    options = {"env": {"PATH": path, "HOME": "/nonexistent", variable: value}, "cwd": root}
    save_yolov8(root / "yolo.onnx")
    save_photo(root / "street.jpg")
    run("boxwright", "build", "yolo.onnx", "--repo=models", "--device=cpu", **options)
    ports = free_ports(3)
    start = [moved(word, root).replace("0.0.0.0", "127.0.0.1") for word in dockerfile.start_command]
    start += port_flags(*ports)
    with in_background(start, lambda: is_listening(ports[2]), **options) as server:
        health = [moved(word, root) for word in dockerfile.health_command]
        assert run(*health, f"--url=localhost:{ports[0]}", **options) == "yolo answers\n"
        reply = run(
            "boxwright", "detect", "yolo", "street.jpg", "--json", f"--url=localhost:{ports[1]}", **options
        )
    assert [found["label"] for found in json.loads(reply)["detections"]] == ["person"]
    assert server.returncode == 0


def test_watch_image_installs_serves_its_page_without_a_server_and_stops(root):
    dockerfile = Dockerfile("watch")
    run(require_python("3.12"), "-m", "venv", root / "usr")
    path = f"{root}/usr/bin:/usr/bin:/bin"
    for step in install_steps(dockerfile, root):
        run("sh", "-c", step, env=os.environ | {"PATH": path})

    variable, _, value = moved(dockerfile.last("ENV"), root).partition("=")
    options = {"env": {"PATH": path, "HOME": "/nonexistent", variable: value}, "cwd": root}
    port, absent_server = free_ports(2)
    start = [moved(word, root).replace("0.0.0.0", "127.0.0.1") for word in dockerfile.start_command]
    start += [f"--port={port}", f"--url=127.0.0.1:{absent_server}"]
    with in_background(start, lambda: is_listening(port), **options) as watch:
        run(
            *[word.replace(dockerfile.last("EXPOSE"), str(port)) for word in dockerfile.health_command],
            **options,
        )
        assert b"main.js" in urllib3.request("GET", f"http://127.0.0.1:{port}/watch/", timeout=60).data
    assert watch.returncode == 0
    assert (root / "cameras" / "cameras.yaml").is_file() and any(Path(value).iterdir())


def test_jetson_images_packages_exist_for_its_python_and_processor(root):
    step = install_steps(Dockerfile("jetson"), root)[0]
    platforms = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 36))]
    dry_run = ["--dry-run", "--python-version=3.10", "--only-binary=:all:", f"--target={root}/site"]
    dry_run += [f"--platform={platform}" for platform in platforms]
    # pip reads the lock's markers for the Python that runs it, whatever --python-version says.
    python = [sys.executable, "-m", "pip", "--python", require_python("3.10")]
    listing = run("sh", "-c", f"{step.replace('python3 -m pip', shlex.join(python))} {shlex.join(dry_run)}")
    installed = listing.partition("Would install")[2]
    assert re.search(r"cuda.bindings-12\.", installed)
    assert " numpy-1." in installed
