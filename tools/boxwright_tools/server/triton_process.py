"""One run of `tritonserver`: its log, its Python workers, and what it leaves behind."""

import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from boxwright_client.errors import BoxwrightError
from boxwright_tools.server import arguments, exit_with_parent
from boxwright_tools.server.control import Control
from boxwright_tools.server.exit_status import describe_exit
from boxwright_tools.server.guard.library import guard_environment, write_limits
from boxwright_tools.server.installation import STUB, Triton
from boxwright_tools.server.settings import Settings
from boxwright_tools.server.worker_health import brief, with_descendants

SHARED_MEMORY = Path("/dev/shm")
MISSING_LIBRARY = "error while loading shared libraries: "
# Newer Tritons refuse a client that tries to register a file whose name starts so.
_RESERVED_SHM_PREFIX = "triton_python_backend_shm_region_"
_EXIT_TIMEOUT_S = 5
_LOG_LINES_KEPT = 2000
_LOG_PREFIX = re.compile(r'^[EWI]\d{4} \S+ \d+ \S+\] "?|"$')
# What Triton says on every machine that has no GPU, whether or not any model wants one.
_NO_GPU_NOISE = re.compile(
    r"CUDA driver version is insufficient|no CUDA-capable device|CudaDriverHelper|no pinned memory pool"
)
_TRACEBACK = re.compile(r"At:$|;$|  /.*\(\d+\): ")


class TritonProcess:
    def __init__(
        self,
        triton: Triton,
        backends: Path,
        settings: Settings,
        local_ports: Mapping[str, int],
        models: Collection[str],
        on_log: Callable[[str], None],
    ) -> None:
        key = secrets.token_hex(16)
        self._shm_prefix = f"{_RESERVED_SHM_PREFIX}boxwright_{secrets.token_hex(6)}_"
        self.control = Control(settings, key, local_ports["http"])
        self._backends, self._repo = backends, settings.repo
        self.follow_limits()
        self._log: deque[str] = deque(maxlen=_LOG_LINES_KEPT)
        self._child = subprocess.Popen(
            [
                *(sys.executable, "-I", "-S", exit_with_parent.__file__, triton.executable),
                *arguments.plain_arguments(settings, backends, key, local_ports),
                *arguments.supervised_arguments(settings, models, self._shm_prefix),
                *settings.triton_args,
            ],
            env=os.environ | triton.environment() | guard_environment(backends),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
        )
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._read_log, args=(on_log, settings.verbose), daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        return self._child.poll() is None

    @property
    def ending(self) -> str:
        """How it ended. Only for one that is not `running`."""
        return describe_exit(self._child.wait())

    def follow_limits(self) -> None:
        """Tells the guard what the repository's models now accept."""
        with suppress(BoxwrightError, OSError):
            write_limits(self._backends, self._repo)

    def family(self) -> list[psutil.Process]:
        """Triton, its workers and the processes that they have started."""
        with suppress(psutil.NoSuchProcess):
            return list(with_descendants([psutil.Process(self.pid)]))
        return []

    def workers(self, group: str) -> list[psutil.Process]:
        """The living Python workers of the instance groups whose names match a regular expression."""
        instance = re.compile(rf"(?:{group})(?:_\d+)+")
        found = []
        for child in self.family():
            with suppress(psutil.NoSuchProcess):
                words = child.cmdline()
                if words and words[0].endswith(STUB) and any(map(instance.fullmatch, words)):
                    found.append(child)
        return found

    def lacks_a_library(self) -> bool:
        """Triton then waits for ever on a worker that never ran."""
        return any(MISSING_LIBRARY in line for line in list(self._log))

    def complaint(self) -> str | None:
        """The log's most telling error. The whole log has been read only after `stop`."""
        lines = [_LOG_PREFIX.sub("", line) for line in list(self._log)]
        for sign in (
            MISSING_LIBRARY,
            "failed to load",
            "Poll failed",
            "failed",
            "rror",
        ):
            if telling := [line for line in lines if sign in line]:
                return brief(telling[0])
        return None

    def stop(self, *, gently: bool) -> None:
        if gently:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        self._reader.join(_EXIT_TIMEOUT_S)  # the pipe closes when the last worker has gone
        for path in SHARED_MEMORY.glob(f"{self._shm_prefix}*"):
            path.unlink(missing_ok=True)

    def _read_log(self, on_log: Callable[[str], None], verbose: bool) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in map(str.rstrip, lines):
                if line and not _NO_GPU_NOISE.search(line):
                    self._log.append(line)
                    if verbose or not _TRACEBACK.match(line):
                        on_log(line if verbose else brief(line))
