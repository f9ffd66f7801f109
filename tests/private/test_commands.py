import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import urllib3

from boxwright_tools.cli.client_flags import Connection
from boxwright_tools.cli.model_argument import resolved_model
from boxwright_tools.server.run_folder import SHARED_MEMORY
from boxwright_tools.server.supervisor import free_ports
from tests.support.processes import is_gone
from tests.support.programs import run
from tests.support.waiting import wait_until

COMMAND = [sys.executable, "-m", "boxwright_tools"]


def test_two_at_once_build_once_and_a_killed_one_leaves_nothing(files, tmp_path):
    (port,) = free_ports(1)
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    pipes = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        psutil.Popen([*COMMAND, "web", "yolov8n.onnx", f"--port={port}", "--workers=2"], **pipes) as web,
        subprocess.Popen([*COMMAND, "detect", "yolov8n.onnx", "street.jpg"], **pipes) as detect,
    ):
        try:
            printed, said = detect.communicate()
            assert (printed, detect.returncode) == ("street.jpg: 1 person\n", 0), said
            for line in web.stderr:
                said += line
                if line.startswith("ready"):
                    break
            assert said.endswith(f"{port}/?model=yolov8n\n")
            assert said.count("into the cache") <= 1
            for _ in range(2):  # one for each process
                url, body = f"http://127.0.0.1:{port}/detect/yolov8n", Path("street.jpg").read_bytes()
                reply = urllib3.request("POST", url, body=body, headers={"Connection": "close"}, timeout=60)
                assert reply.json()["detections"][0]["label"] == "person"

            family = web.children(recursive=True)
            listening = [each for child in family for each in child.net_connections() if not each.raddr]
            assert listening == []
            (folder,) = tmp_path.glob("boxwright-serve-*")
            assert (stat.S_IMODE(folder.stat().st_mode), len(list(folder.glob("grpc.*")))) == (0o700, 1)
            pattern = f"*{folder.name.removeprefix('boxwright-serve-')}*"
            assert list(SHARED_MEMORY.glob(pattern))
        finally:
            web.kill()
    wait_until(lambda: all(map(is_gone, family)))
    assert not folder.exists()
    assert not list(SHARED_MEMORY.glob(pattern))


@pytest.mark.slow
def test_eval_takes_a_file(tmp_path):
    instances = {
        "images": [{"id": 1, "file_name": "street.jpg"}],
        "categories": [{"id": 1, "name": "person"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [96, 64, 32, 32]}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(instances))
    assert "1.000" in run(
        *COMMAND, "eval", "yolov8n.onnx", "--images=.", f"--annotations={tmp_path}/instances.json"
    )


@pytest.mark.parametrize(
    ("model", "url"),
    [("cache", "localhost:8001"), ("yolo", "localhost:8001"), ("absent.onnx", "gpu-box:8001")],
)
def test_a_name_stays_a_name(model, url):
    Path("cache").mkdir(exist_ok=True)
    with resolved_model(model, Connection(url)) as served:
        assert (served.name, served.connection.url) == (model, url)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("yolo8n.onnx", "there is no file yolo8n.onnx"), ("./", "holds no Paddle or Hugging Face")],
)
def test_a_wrong_file_is_named(boxwright, model, cause):
    ended = boxwright("detect", model, "street.jpg")
    assert (ended.status, cause in ended.err, "Building" in ended.err) == (1, True, False)
