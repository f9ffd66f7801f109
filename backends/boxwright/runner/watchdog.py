"""Each front watches its runner, ends one that is stuck, and starts one that is missing.

The runner cannot be a thread of a front: Triton's stub holds Python's lock while it sends responses.
"""

import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from boxwright.manifest import MANIFEST_FILE
from boxwright.runner import messages, sockets
from boxwright.runner.connection import open_connection
from boxwright.runner.messages import AskStatus, Status
from boxwright.runner.sockets import Channel
from boxwright.usage import Usage
from boxwright_client.back_off import BackOff
from boxwright_client.errors import BoxwrightError

# In Triton's stub, `sys.executable` is the first python3 on PATH, which may be of another version.
_PYTHON = Path(sys.prefix, "bin", f"python{sysconfig.get_python_version()}")
# As `python -m`, but nothing is imported from the current folder, which relative paths still need.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)
_POLL_S = 0.1
_STOPPED_LIMIT_S = 1
_EXIT_S = 2
# A runner that keeps ending within `_STEADY_S` of loading is started again after longer and longer pauses.
_IMMEDIATE_RESTARTS = 2
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _PAUSE_GROWTH = 1, 30, 2
_STEADY_S = 30


def start_module(
    words: list[str], link: socket.socket, variables: Mapping[str, str] | None = None
) -> "subprocess.Popen[bytes]":
    """Runs a module of ours, named by the first word. Its last argument is the descriptor of `link`."""
    # `install-backend` extends the path in the front alone.
    path = os.pathsep.join(filter(os.path.isabs, sys.path))
    return subprocess.Popen(
        [_PYTHON, "-c", _RUN_MODULE, *words, str(link.fileno())],
        env={**os.environ, "PYTHONPATH": path, **(variables or {})},
        stdin=subprocess.DEVNULL,
        pass_fds=[link.fileno()],
    )


class Watchdog:
    def __init__(
        self,
        address: str,
        model: str,
        folders: Sequence[Path],
        device: int,
        server_pid: int,
        max_batch_seconds: float,
    ) -> None:
        """A runner loads the first of `folders` that exists. If none does, another front must start it."""
        self.video_streams = 0
        self._address, self._model, self._folders = address, model, folders
        self._arguments = [str(device), str(server_pid)]
        self._max_batch_seconds = max_batch_seconds
        self._connection: Channel | None = None
        self._child: subprocess.Popen[bytes] | None = None  # if this front started it
        self._asked_at: float | None = None
        self._process: psutil.Process | None = None
        self._loaded_at: float | None = None
        self._problem = ""
        self._back_off = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, immediate_retries=_IMMEDIATE_RESTARTS)
        self._next_start = 0.0

    def wait_until_loaded(self) -> None:
        """Raises if the runner does not load. Returns at once if starting it is left to another front."""
        while self._loaded_at is None and self._folder():
            self.check()
            if self._problem:
                self.close()
                raise BoxwrightError(self._problem)
            time.sleep(_POLL_S)

    def check(self, take_usage: bool = True) -> Usage:
        """To be called several times a second. Gives the runner's usage since any front last took it."""
        if self._connection is None:
            self._connect_or_start()
        try:
            status = self._ask(self._connection, take_usage) if self._connection else None
        except (EOFError, OSError):
            self._note_loss()
            return Usage()
        if status:
            self._note(status)
        self._end_if_stuck(status)
        return status.usage if status else Usage()

    def close(self) -> None:
        """The runner ends by itself when its last front has gone."""
        if self._connection:
            self._connection.close()
        self._connection = self._child = self._asked_at = self._process = self._loaded_at = None
        self.video_streams = 0

    def _folder(self) -> Path | None:
        return next((folder for folder in self._folders if (folder / MANIFEST_FILE).exists()), None)

    def _connect_or_start(self) -> None:
        self._connection = open_connection(self._address)
        if self._connection or time.monotonic() < self._next_start or not (folder := self._folder()):
            return
        if (listener := sockets.listen(self._address)) is None:
            return
        with listener:
            self._connection = open_connection(self._address)
            self._child = start_module(
                ["boxwright.runner", self._model, str(folder), *self._arguments], listener
            )
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(self._child.pid)

    def _ask(self, connection: Channel, take_usage: bool) -> Status | None:
        if self._asked_at is None:
            connection.send(messages.encode(AskStatus(take_usage)))
            self._asked_at = time.monotonic()
        if not connection.poll(_POLL_S):
            return None
        self._asked_at = None
        status: Status = messages.decode_status(connection.receive())
        return status

    def _note(self, status: Status) -> None:
        self._problem, self.video_streams = status.problem, status.video_streams
        if self._process is None:
            with suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(status.pid)
        if status.phase == "loaded" and self._loaded_at is None:
            self._loaded_at = time.monotonic()

    def _end_if_stuck(self, status: Status | None) -> None:
        if self._process is None:
            return
        silent_s = 0.0 if self._asked_at is None else time.monotonic() - self._asked_at
        busy_s = status.busy_seconds if status else silent_s
        with suppress(psutil.NoSuchProcess):
            if silent_s > _STOPPED_LIMIT_S and self._process.status() == psutil.STATUS_STOPPED:
                self._kill("it has been stopped")
            elif self._loaded_at is not None and busy_s > self._max_batch_seconds:
                self._kill(f"a batch has taken over {self._max_batch_seconds} s")

    def _kill(self, reason: str) -> None:
        assert self._process is not None
        self._process.kill()
        self._log(f"ending its runner, because {reason}")

    def _note_loss(self) -> None:
        if self._process is None:  # it never answered: it was already exiting, after its last front left
            self.close()
            return
        if self._loaded_at is not None and time.monotonic() - self._loaded_at > _STEADY_S:
            self._back_off.reset()
        pause_s = self._back_off.next_pause_s(_PAUSE_GROWTH)
        self._next_start = time.monotonic() + pause_s
        ending = "its runner ended"
        if self._child:
            with suppress(subprocess.TimeoutExpired):
                ending += f" with status {self._child.wait(_EXIT_S)}"
            self._log(f"{ending}{self._problem and f' ({self._problem})'}; the next starts in {pause_s:g} s")
        self._problem = self._problem or f"{ending} as it started; see the server's log"
        self.close()

    def _log(self, text: str) -> None:
        print(f"boxwright: {self._model}: {text}", file=sys.stderr, flush=True)
