"""A load whose work, or whose wait for another's build, is in a process that the worker starts."""

import sys

import psutil
import pytest

from boxwright_tools.repository import publish
from tests.server.serve_process import serve
from tests.support.graphs import blob_detector
from tests.support.server import with_serving
from tests.support.waiting import wait_until

# It works for three hang timeouts, waits idly for two, says so, and then hangs.
CHILD = """
import os, pathlib, threading, time
import filelock
from boxwright import progress
end = time.monotonic() + 6
while time.monotonic() < end:
    pass
build = filelock.FileLock(pathlib.Path(__file__).with_name("build.lock"), thread_local=False)
build.acquire()
threading.Timer(4.5, build.release).start()
waiter = threading.Thread(target=progress.turn_at(build.lock_file, "a build").__enter__)
waiter.start()
waiter.join()
pathlib.Path(__file__).with_name("worked").write_text(str(os.getpid()))
time.sleep(120)
"""
MODEL = """
import subprocess
subprocess.run([{python!r}, {child!r}])
"""


@pytest.mark.slow
def test_a_load_lasts_while_a_workers_child_works_or_waits_and_the_child_ends_with_it(tmp_path):
    repo, model = tmp_path / "repo", with_serving(blob_detector(), layout="fused")
    publish(repo, "blobs", model)
    (tmp_path / "child.py").write_text(CHILD)
    with serve(repo, "--hang-timeout=2") as server:
        (option,) = (word for word in server.triton().cmdline() if word.startswith("--backend-directory="))
        entry = tmp_path / option.partition("=")[2] / "boxwright" / "model.py"
        entry.write_text(MODEL.format(python=sys.executable, child=str(tmp_path / "child.py")))
        publish(repo, "blobs", model)
        wait_until(lambda: server.said("version 1 serves on: loading did nothing"))
        assert server.said("boxwright: waiting for a build: ")
        child = int((tmp_path / "worked").read_text())
        wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 10)
