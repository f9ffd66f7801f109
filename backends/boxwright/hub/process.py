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
_EXIT_TIMEOUT_S = 5


class HubProcess:
    def __init__(self, name: str, folder: Path, gpu_index: int, module: str = "boxwright.hub.main") -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [_PYTHON, "-m", module, name, folder, str(gpu_index), str(theirs.fileno())],
                # `install-backend` extends the path in the worker alone. From "/", `-m` finds no user's file.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
                cwd="/",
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
