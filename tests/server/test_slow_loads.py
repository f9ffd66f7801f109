"""A load whose work is done by a process that the worker starts."""

import psutil

from boxwright_tools.repository import publish
from tests.server.serve_process import serve
from tests.support.graphs import blob_detector
from tests.support.server import with_serving
from tests.support.waiting import wait_until

# It works for three hang timeouts, says so, and then hangs.
CHILD = """
import os, pathlib, time
end = time.monotonic() + 6
while time.monotonic() < end:
    pass
pathlib.Path(__file__).with_name("worked").write_text(str(os.getpid()))
time.sleep(120)
"""
MODEL = """
import subprocess
subprocess.run(["python3", {child!r}])
"""


def test_a_load_lasts_while_a_workers_child_works_and_the_child_ends_with_it(tmp_path):
    repo, model = tmp_path / "repo", with_serving(blob_detector(), layout="fused")
    publish(repo, "blobs", model)
    (tmp_path / "child.py").write_text(CHILD)
    with serve(repo, "--hang-timeout=2") as server:
        (option,) = (word for word in server.triton().cmdline() if word.startswith("--backend-directory="))
        entry = tmp_path / option.partition("=")[2] / "boxwright" / "model.py"
        entry.write_text(MODEL.format(child=str(tmp_path / "child.py")))
        publish(repo, "blobs", model)
        wait_until(lambda: server.said("version 1 serves on: loading did nothing"))
        child = int((tmp_path / "worked").read_text())
        wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 10)
