"""Starts a hub, and sees that it ends with its parent.

The hub cannot be a thread of a worker: Triton's stub holds Python's lock while a batch's responses are sent.
"""

import os
import subprocess
import sys
import sysconfig
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

from boxwright_client.errors import BoxwrightError

# In Triton's stub, `sys.executable` is the first python3 on PATH, which may be of another version.
_PYTHON = Path(sys.prefix, "bin", f"python{sysconfig.get_python_version()}")
# As `python -m`, but nothing is imported from the current folder, which relative paths still need.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
_EXIT_TIMEOUT_S = 5


class HubProcess:
    def __init__(self, name: str, folder: Path, gpu_index: int, module: str = "boxwright.hub.main") -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [_PYTHON, "-c", _RUN_MODULE, module, name, folder, str(gpu_index), str(theirs.fileno())],
                # `install-backend` extends the path in the worker alone.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def wait_until_ready(self) -> None:
        try:
            problem = self._line.recv_bytes().decode()
        except EOFError:
            problem = f"the hub ended with status {self._child.wait()} as it started; see the server's log"
        if problem:
            raise BoxwrightError(problem)

    def is_running(self) -> bool:
        return self._child.poll() is None

    def close(self) -> None:
        self._line.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_TIMEOUT_S)
        self._child.kill()
        self._child.wait()
