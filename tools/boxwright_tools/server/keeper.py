"""Keeps one model at its current version, with all its workers alive, and drains it at the end."""

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import get_args

import psutil

from boxwright.manifest import Stage
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.names import CONFIG_FILE, step_owner
from boxwright_tools.repository.reading import list_versions
from boxwright_tools.server.control import ModelState
from boxwright_tools.server.process import TritonProcess
from boxwright_tools.server.settings import Settings
from boxwright_tools.server.vitals import HangWatch, WorkerWatch, brief

CHECK_INTERVAL_S = 0.2
_RETRY_INTERVAL_S = 5
# A damaged model gets this long to finish its requests before the whole server is started again.
_UNLOAD_TIMEOUT_S = 12

Stamp = tuple[int, int] | None


def config_stamp(repo: Path, name: str) -> Stamp:
    """Changes whenever the model's config is written or replaced."""
    with suppress(OSError):
        status = (repo / name / CONFIG_FILE).stat()
        return status.st_ino, status.st_mtime_ns
    return None


class Keeper(threading.Thread):
    """Runs until `leave` is set. If it ends sooner, only starting Triton again will help."""

    def __init__(
        self,
        triton: TritonProcess,
        settings: Settings,
        model: str,
        loaded: Stamp,
        leave: threading.Event,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(daemon=True)
        self._triton, self._control = triton, triton.control
        self._settings = settings
        self._model = model
        self._stamp = loaded
        self._leave = leave
        self._say = say
        self._workers = WorkerWatch([], 0)

    def run(self) -> None:
        try:
            self._adopt_workers()
            while not self._leave.wait(CHECK_INTERVAL_S):
                if fault := self._workers.fault():
                    self._recover(fault)
                elif config_stamp(self._settings.repo, self._model) not in (None, self._stamp):
                    self._switch()
            self._unload(self._settings.drain_timeout_s)
        except BoxwrightError as error:
            if self._triton.running:
                self._say(f"{self._model}: {error}")

    def _switch(self) -> None:
        self._say(f"{self._model}: loading a new version")
        failure = self._load()
        self._retire_leftovers()
        version = self._served_version()
        if failure is None:
            self._adopt_workers()
            self._say(f"{self._model}: serving version {version}")
        else:
            outcome = f"version {version} serves on" if version else "it is not served"
            self._say(f"{self._model}: the new version did not load, and {outcome}: {failure}")

    def _recover(self, fault: str) -> None:
        # Triton never replaces a worker, and goes on calling the model ready.
        self._say(f"{self._model}: {fault}; loading the model again")
        self._unload(_UNLOAD_TIMEOUT_S)
        while failure := self._load():
            self._say(f"{self._model}: not ready, and will be tried again: {failure}")
            self._unload(_UNLOAD_TIMEOUT_S)
            if self._leave.wait(_RETRY_INTERVAL_S):
                return
        self._adopt_workers()
        self._say(f"{self._model}: serving version {self._served_version()}")

    def _load(self) -> str | None:
        """Load what the repository now holds. Returns why that failed, if it did."""
        self._stamp = config_stamp(self._settings.repo, self._model)
        old = set(self._find_workers())
        watch = HangWatch(self._settings.hang_timeout_s)
        pool = ThreadPoolExecutor(1)
        loading = pool.submit(self._control.load, self._model)
        pool.shutdown(wait=False)
        while not wait([loading], CHECK_INTERVAL_S).done:
            new = set(self._find_workers()) - old
            # Another backend's model loads inside Triton itself.
            busy = new if self._is_ours() else self._triton.family()
            if self._leave.is_set() or watch.has_hung(busy):
                self._abandon(loading, old)
                return "its load was ended" if self._leave.is_set() else watch.verdict
        error = loading.exception()
        return brief(str(error)) if error else None

    def _abandon(self, loading: Future[None], spared: set[psutil.Process]) -> None:
        deadline = time.monotonic() + _UNLOAD_TIMEOUT_S
        while not wait([loading], CHECK_INTERVAL_S).done:
            if time.monotonic() > deadline:
                raise BoxwrightError("a load hangs inside Triton")
            for worker in set(self._find_workers()) - spared:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()

    def _unload(self, timeout_s: float) -> None:
        """The model first: Triton fails an ensemble's requests if their steps stop under them."""
        deadline = time.monotonic() + timeout_s
        self._control.unload(self._model)
        self._wait_until_gone(lambda row: row.name == self._model, deadline)
        for step in {row.name for row in self._resident()}:
            self._control.unload(step)
        self._wait_until_gone(lambda row: True, deadline)

    def _retire_leftovers(self) -> None:
        """Unload the steps of every version but the served one. A request under way keeps its own steps."""
        kept = f"{self._model}_v{self._served_version()}_"
        with suppress(BoxwrightError):
            deadline = time.monotonic() + self._settings.drain_timeout_s
            self._wait_until_gone(lambda row: row.name == self._model and row.state == "UNLOADING", deadline)
        for row in self._resident():
            if row.name != self._model and not row.name.startswith(kept):
                self._control.unload(row.name)

    def _wait_until_gone(self, matches: Callable[[ModelState], bool], deadline: float) -> None:
        while any(map(matches, self._resident())):
            if time.monotonic() > deadline:
                raise BoxwrightError("its requests did not finish in time")
            time.sleep(CHECK_INTERVAL_S / 4)

    def _adopt_workers(self) -> None:
        ready = {row.name for row in self._resident() if row.state == "READY"}
        if self._model in ready and self._is_ours():
            expected = sum(map(self._control.instance_count, ready))
            self._workers = WorkerWatch(self._find_workers(str(self._served_version())), expected)

    def _find_workers(self, version: str = r"\d+") -> list[psutil.Process]:
        return self._triton.workers(rf"{re.escape(self._model)}_v{version}_({'|'.join(get_args(Stage))})")

    def _resident(self) -> list[ModelState]:
        return [row for row in self._control.resident() if self._model in (row.name, step_owner(row.name))]

    def _served_version(self) -> int | None:
        rows = self._resident()
        return max(
            (row.version for row in rows if (row.name, row.state) == (self._model, "READY")), default=None
        )

    def _is_ours(self) -> bool:
        return bool(list_versions(self._settings.repo, self._model))
