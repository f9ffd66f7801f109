"""Runs each page's `bash` and `python` blocks as one script, with Triton's usual ports moved to free ones."""

import json
import os
import re
import shlex
import shutil
import sysconfig
from pathlib import Path

import pytest

from boxwright_tools.server.supervisor import free_ports
from tests.docs.pages import PAGES, blocks
from tests.support.commands import subcommands
from tests.support.programs import CHECKOUT, in_background, is_listening, port_flags, run
from tests.support.stand_in import save_photo, save_yolov8

BOXWRIGHT = str(Path(sysconfig.get_path("scripts"), "boxwright"))
_USUAL_PORT = re.compile(r"\b800([012])\b")
_SERVE = re.compile(r"\bboxwright serve\b(?!.*--(?:print-command|help))([^&#\n]*)&?")
_PRELUDE = """set -eo pipefail
stop_server() { if [ -n "$server" ]; then kill "$server"; wait "$server"; fi; }
trap stop_server EXIT
start_server() {
  stop_server
  "$BOXWRIGHT" serve --http-port=8000 --grpc-port=8001 --metrics-port=8002 "$@" &
  server=$!
  until (: </dev/tcp/127.0.0.1/8002) 2>/dev/null; do kill -0 "$server"; sleep 0.1; done
  boxwright probe
}
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The files that the pages speak of, and `yolo` built from them."""
    folder = tmp_path_factory.mktemp("workspace")
    save_yolov8(folder / "yolov8n.onnx")
    save_photo(folder / "street.jpg")
    (folder / "labels.txt").write_text("".join(f"thing {number}\n" for number in range(80)))
    (folder / "photos").mkdir()
    boxes = {number: save_photo(folder / "photos" / f"{number}.jpg", number) for number in range(1, 9)}
    shutil.copytree(folder / "photos", folder / "coco" / "val")
    instances = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in boxes],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [
            {"id": number, "image_id": number, "category_id": 1, "bbox": [left, top, 32, 32]}
            for number, (left, top, _, _) in boxes.items()
        ],
    }
    (folder / "coco" / "instances.json").write_text(json.dumps(instances))
    for name in ("backends", "benchmarks", "clients"):
        (folder / name).symlink_to(CHECKOUT / name)
    # The README activates an environment. The test's own is already on PATH.
    (folder / ".venv" / "bin").mkdir(parents=True)
    (folder / ".venv" / "bin" / "activate").touch()
    run(BOXWRIGHT, "build", "yolov8n.onnx", "--name=yolo", "--device=cpu", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def shared_ports(workspace):
    ports = free_ports(3)
    with in_background(
        [BOXWRIGHT, "serve", *port_flags(*ports)], lambda: is_listening(ports[2]), cwd=workspace
    ):
        yield ports


def spelling_out_default_ports():
    """A shell function that stands for the command. A flag that the page gives comes later, and wins."""
    cases = ""
    for name, command in subcommands().items():
        defaults = [f"{p.opts[0]}={p.default}" for p in command.params if _USUAL_PORT.search(str(p.default))]
        cases += f'{name}) "$BOXWRIGHT" {name} {shlex.join(defaults)} "${{@:2}}";;\n'
    return f'boxwright() {{ case $1 in\n{cases}*) "$BOXWRIGHT" "$@";;\nesac; }}\n'


def script_of(page):
    """Python blocks build on one another, so they run together, where the last one stands."""
    found = blocks(page, "bash", "python")
    steps = [_SERVE.sub(r"start_server \1", code) if kind == "bash" else "" for kind, code in found]
    if places := [place for place, (kind, _) in enumerate(found) if kind == "python"]:
        program = "".join(found[place][1] for place in places).replace("Client()", "Client('localhost:8001')")
        steps[places[-1]] = f"python -c {shlex.quote(program)}\n"
    return "".join(steps)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash", "python")])
def test_commands_succeed(page, workspace, tmp_path, request):
    script = script_of(page)
    ports = free_ports(3) if "start_server" in script else request.getfixturevalue("shared_ports")
    script = _PRELUDE + spelling_out_default_ports() + script
    shutil.copytree(workspace, tmp_path, symlinks=True, dirs_exist_ok=True)
    environment = os.environ | {
        "BOXWRIGHT": BOXWRIGHT,
        "BOXWRIGHT_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    moved = _USUAL_PORT.sub(lambda usual: str(ports[int(usual[1])]), script)
    run("bash", "-c", moved, cwd=tmp_path, env=environment)
