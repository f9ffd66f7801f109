import os
import sys

import onnx
import urllib3

from boxwright_tools.server.supervisor import free_ports
from tests.support.programs import in_background
from tests.support.task_exports import classifier_export

# The demo, with a tiny model in place of the download.
DEMO = """
from boxwright_tools import cli
from boxwright_tools.demo import walkthrough
walkthrough.MODEL = "tiny.onnx"
cli.main()
"""


def test_the_demo_opens_a_browser_on_its_model_and_cleans_up(tmp_path):
    onnx.save(classifier_export(), tmp_path / "tiny.onnx")
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text('#!/bin/sh\nprintf %s "$1" > url && mv url opened\n')
    browser.chmod(0o755)
    (port,) = free_ports(1)
    command = [sys.executable, "-c", DEMO, "demo", "--web", "--device=cpu", f"--port={port}"]
    environment = os.environ | {
        "BROWSER": str(browser),
        "TMPDIR": str(tmp_path),
        "BOXWRIGHT_CACHE_DIR": "cache",
    }
    with in_background(command, opened.exists, cwd=tmp_path, env=environment) as process:
        page = f"http://127.0.0.1:{port}/"
        assert opened.read_text() == f"{page}?score_threshold=0.7"
        coffee = urllib3.request("GET", f"{page}page/samples/0", timeout=60).data
        answer = urllib3.request("POST", f"{page}detect/detr", body=coffee, timeout=60).json()
        assert (answer["width"], answer["detections"][0]["label"]) == (600, "red")
        assert list(tmp_path.glob("boxwright-serve-*"))
    assert process.returncode == 0
    assert not list(tmp_path.glob("boxwright-serve-*"))
