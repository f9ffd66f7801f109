"""One run of `tritonserver`: its log, its Python workers, and what it leaves behind."""

import os
import re
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import psutil

from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.contents import readable_manifests
from boxwright_tools.server import arguments
from boxwright_tools.server.control import ModelControl
from boxwright_tools.server.guard.library import guard_environment, write_limits
from boxwright_tools.server.installation import STUB, Triton
from boxwright_tools.server.janitor import janitor_command
from boxwright_tools.server.launcher import EXIT_WITH_PARENT, PRIVATE_FILES, launcher_command
from boxwright_tools.server.process_health import StoppedWatch, describe_exit, with_descendants
from boxwright_tools.server.run_folder import SHARED_MEMORY, RunFolder, remove_shared_memory
from boxwright_tools.server.settings import HTTP_ENDPOINTS, ServerSettings

MISSING_LIBRARY = "error while loading shared libraries: "
_EXIT_TIMEOUT_S = 5
_LOG_LINES_KEPT = 2000
_LOG_DELAY_S = 0.2
_LOG_PREFIX = re.compile(r'^[EWI]\d{4} \S+ \d+ \S+\] "?|"$')
# Triton says these on any machine whose GPU it cannot use, so they are kept until a model wants one.
_NO_GPU_CAUSE = re.compile(r"(CUDA driver version is insufficient|no CUDA-capable device)[^\"]*")
_NO_GPU_FOR_MODEL = re.compile(r"no GPUs are available|unsupported gpu id")
_GPU_REMEDY = (
    "A GPU model needs NVIDIA driver 580 or later and a Turing or later card (T4, RTX 20): upgrade them, "
    "or build it with --device cpu"
)
_NOISE = re.compile(r"CudaDriverHelper|no pinned memory pool|NODELAY NOT SUPPORTED")
_UNREADABLE_MODEL = re.compile(r"failed to load '(.+)', failed to poll")
_TRACEBACK = re.compile(r"At:$|;$|  /.*\(\d+\): ")


def _without_traceback(triton_error: str) -> str:
    """The first line of an error, less Triton's prefixes."""
    first = re.split(r"\n|\\n", triton_error)[0]
    return re.sub(r"(version \d+ is at UNAVAILABLE state: )?Internal: (BoxwrightError: )?", "", first)


class TritonProcess:
    def __init__(
        self,
        triton: Triton,
        folder: RunFolder,
        settings: ServerSettings,
        models: Collection[str],
        on_log: Callable[[str], None],
    ) -> None:
        self.folder, self._repo = folder, settings.repo
        self.control = ModelControl(settings, folder)
        self._shm_prefix = f"{folder.shm_prefix}{secrets.token_hex(3)}_"
        self._can_exit_gently, self._is_stopped = True, False
        self._no_gpu_cause = "Triton sees no card that it supports"
        self.follow_limits()
        for endpoint in HTTP_ENDPOINTS:
            Path(folder.socket(endpoint)).unlink(missing_ok=True)  # the last run's
        self._log: deque[str] = deque(maxlen=_LOG_LINES_KEPT)
        self._child = subprocess.Popen(
            [
                *launcher_command(EXIT_WITH_PARENT, PRIVATE_FILES),
                triton.executable,
                *arguments.supervised_arguments(
                    settings, folder, models, self._shm_prefix, self.control.http_key
                ),
                *settings.triton_args,
            ],
            env=os.environ
            | triton.environment()
            | guard_environment(folder.backends)
            | arguments.supervised_environment(settings, folder, self.control.grpc_key),
            pass_fds=[folder.descriptor],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
        )
        self.pid = self._child.pid
        self._janitor = None
        if settings.is_private:  # no later `serve` may come to clear up after it
            command = janitor_command(self.pid, folder.path, SHARED_MEMORY / f"{self._shm_prefix}*")
            self._janitor = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        self.stopped = StoppedWatch(psutil.Process(self.pid))
        self._reader = threading.Thread(target=self._read_log, args=(on_log, settings.verbose), daemon=True)
        self._reader.start()

    @property
    def running(self) -> bool:
        """False from the moment of `stop`, since its workers may die before it does."""
        return not self._is_stopped and self._child.poll() is None

    @property
    def ending(self) -> str:
        """How it ended. Only for one that is not `running`."""
        return describe_exit(self._child.wait())

    def follow_limits(self) -> None:
        """Tells the guard what the repository's models now accept."""
        with suppress(BoxwrightError, OSError):
            manifests = readable_manifests(self._repo)
            write_limits(self.folder.backends, manifests, len(arguments.gpus_in_use(manifests.values())))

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

    def runners(self, model: str, version: int) -> list[psutil.Process]:
        """A version's runners, found by process group, since the worker that started one may be gone."""
        folder = re.compile(rf".*/{re.escape(model)}(/{version}|_v{version}_engine/1)")
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) == self.pid and any(map(folder.fullmatch, process.cmdline())):
                    found.append(process)
        return found

    def dismiss(self, worker: psutil.Process) -> None:
        """Ends a worker of a model that Triton cannot finish unloading, and would wait for at its exit."""
        self._can_exit_gently = False
        with suppress(psutil.NoSuchProcess):
            regions = [word for word in worker.cmdline() if word.startswith(self._shm_prefix)]
            worker.kill()
            for region in regions:
                remove_shared_memory(region)

    def explained(self, load_error: str) -> str:
        """Triton's error for a failed load, with the cause that it gives only in its log."""
        if unreadable := _UNREADABLE_MODEL.search(load_error):
            time.sleep(_LOG_DELAY_S)
            for line in reversed(list(self._log)):
                if f"Poll failed for model directory '{unreadable[1]}'" in line:
                    return _without_traceback(_LOG_PREFIX.sub("", line))
        return self._with_gpu_remedy(_without_traceback(load_error))

    def lacks_a_library(self) -> bool:
        """Whether a worker could not start for lack of a library. Triton then waits for it for ever."""
        return any(MISSING_LIBRARY in line for line in list(self._log))

    def complaint(self) -> str | None:
        """The log's most telling error. The whole log has been read only after `stop`."""
        lines = [_LOG_PREFIX.sub("", line) for line in list(self._log)]
        for sign in (MISSING_LIBRARY, "failed to load", "Poll failed", "failed", "rror"):
            if telling := [line for line in lines if sign in line]:
                return _without_traceback(telling[0])
        return None

    def stop(self, *, gently: bool) -> None:
        self._is_stopped = True
        if gently and self._can_exit_gently:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_TIMEOUT_S)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()
        self._reader.join(_EXIT_TIMEOUT_S)  # the pipe closes when the last worker has gone
        remove_shared_memory(self._shm_prefix)
        if self._janitor:
            self._janitor.kill()
            self._janitor.wait()

    def _with_gpu_remedy(self, line: str) -> str:
        return _NO_GPU_FOR_MODEL.sub(lambda found: f"{found[0]} ({self._no_gpu_cause}. {_GPU_REMEDY})", line)

    def _read_log(self, on_log: Callable[[str], None], verbose: bool) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as lines:
            for line in map(str.rstrip, lines):
                if cause := _NO_GPU_CAUSE.search(line):
                    self._no_gpu_cause = cause[0]
                elif line and not _NOISE.search(line):
                    line = self._with_gpu_remedy(line)
                    self._log.append(line)
                    if verbose or not _TRACEBACK.match(line):
                        on_log(line if verbose else _without_traceback(line))
