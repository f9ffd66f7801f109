"""Keeps one model at its current version, watches its workers, and drains it at the end."""

import math
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import get_args

import psutil

from boxwright.manifest import Stage, read_manifest
from boxwright_client.errors import BoxwrightError
from boxwright_tools.repository.changes import link_steps, unlink_repeated_steps
from boxwright_tools.repository.claims import Claim
from boxwright_tools.repository.configs import ModelConfig, model_config, video_configs
from boxwright_tools.repository.contents import (
    current_folder,
    earlier_versions,
    list_versions,
    read_config,
    video_models,
)
from boxwright_tools.repository.names import CONFIG_FILE, step_owner, video_version
from boxwright_tools.server.arguments import usable_gpus
from boxwright_tools.server.control import ModelState
from boxwright_tools.server.process_health import HangWatch, WorkerWatch, with_descendants
from boxwright_tools.server.settings import ServerSettings
from boxwright_tools.server.triton_process import TritonProcess

CHECK_INTERVAL_S = 0.2
_RETRY_INTERVAL_S = 10
_ABANDON_TIMEOUT_S = 5
# Long enough for a folder to be swapped for another.
_DELETED_AFTER_S = 2
# Longer than Triton takes to dismiss a worker by itself.
_ABANDONED_AFTER_S = 3

Stamp = tuple[int, int] | None


def config_stamp(repo: Path, name: str) -> Stamp:
    """Changes whenever the model's config is written or replaced."""
    with suppress(OSError):
        status = (repo / name / CONFIG_FILE).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _device_of(folder: Path) -> int | None:
    with suppress(OSError):
        return folder.stat().st_dev
    return None


class _UnloadedVideo:
    """The workers of a video model that Triton has been told to unload.

    A stream's malformed request holds on to the model, out of the guard's reach, so Triton may never let
    them go. They get no new requests, so once they and their runners are idle, they have finished.
    """

    def __init__(self, triton: TritonProcess, model: str, version: int) -> None:
        self._triton = triton
        self._workers = triton.workers(rf"{re.escape(model)}_v{version}_video")
        self._runners = triton.runners(model, version)
        self._watch = HangWatch(_ABANDONED_AFTER_S)

    def lingers(self) -> bool:
        """Ends the finished workers, and says whether any are left. Call it several times a second."""
        self._workers = [worker for worker in self._workers if worker.is_running()]
        if self._workers and self._watch.has_hung(self._workers + self._runners):
            while self._workers:
                self._triton.dismiss(self._workers.pop())
        return bool(self._workers)


class ModelSupervisor(threading.Thread):
    """Runs until `leave` is set and the model has drained. Sets `leave` if Triton must start again."""

    def __init__(
        self,
        triton: TritonProcess,
        settings: ServerSettings,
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
        self._version: int | None = None
        self.drained = False
        self.has_tried = False  # whether the first attempt to serve it is over
        self.failure: str | None = None  # why the current version is not served
        self._unloaded_videos: list[_UnloadedVideo] = []
        self._retry_at = math.inf
        self._workers = WorkerWatch()
        self._device = _device_of(settings.repo)
        self._seen_at = time.monotonic()
        self._claim = Claim(settings.repo / model)

    @property
    def is_serving(self) -> bool:
        return self._version is not None

    def run(self) -> None:
        try:
            self._watch()
        except BoxwrightError as error:
            if self._triton.running:
                self._say(f"{self._model}: {error}")
        finally:
            self._leave.set()
        with suppress(BoxwrightError), closing(self._claim):
            self._drain()
            self.drained = True

    def _watch(self) -> None:
        self._adopt_workers()
        if self._version is None:
            self._switch()  # Triton may have given up on it only because another model failed
        self.has_tried = True
        while not self._leave.wait(CHECK_INTERVAL_S):
            self._workers.check()
            self._videos_linger()
            if self._is_deleted():
                self._withdraw()
                continue
            changed = config_stamp(self._settings.repo, self._model) not in (None, self._stamp)
            if changed or time.monotonic() > self._retry_at:
                self._switch()

    def _is_deleted(self) -> bool:
        """Whether the model's folder is gone. It is not, if the whole repository is out of reach."""
        repo, deleted = self._settings.repo, False
        with suppress(OSError):
            deleted = not (repo / self._model).exists() and repo.stat().st_dev == self._device
        if not deleted:
            self._seen_at = time.monotonic()
        return time.monotonic() - self._seen_at > _DELETED_AFTER_S

    def _withdraw(self) -> None:
        if self._version is not None:
            self._drain()
            # Triton's index has no row for a model whose folder has gone, even while it finishes requests.
            deadline = time.monotonic() + self._settings.drain_timeout_s
            with suppress(BoxwrightError):
                self._wait_while(self._find_workers, deadline)
            self._say(f"{self._model}: unloaded, since its folder is gone")
        self._stamp, self._version, self._retry_at, self._workers = None, None, math.inf, WorkerWatch()
        self.failure = None
        self._claim.close()

    def _switch(self) -> None:
        self._say(f"{self._model}: loading")
        self._claim.renew()
        self._stamp = config_stamp(self._settings.repo, self._model)
        failure = self._load(self._load_current)
        if self._leave.is_set():
            return
        had_none = self._served_version() is None
        if failure and had_none:
            self._fall_back()
        if failure is None or had_none:
            self._adopt_workers()
        self.failure = failure
        if failure is None:
            self._triton.follow_limits()
            self._say(f"{self._model}: serving version {self._version}")
        else:
            served = "none is served" if self._version is None else f"version {self._version} serves on"
            self._say(f"ERROR: {self._model}: the new version did not load, and {served}: {failure}")

    def _fall_back(self) -> None:
        """Serves the latest earlier version that loads. The repository stays as it is."""
        for version in earlier_versions(self._settings.repo, self._model):
            failure = self._load(partial(self._load_earlier, version))
            if failure is None or self._leave.is_set():
                return
            self._say(f"{self._model}: version {version} did not load in its place: {failure}")

    def _load(self, load: Callable[[], None]) -> str | None:
        """Loads a version, and unloads what is then not served. Returns why it failed, if it did."""
        failure = self._watch_load(load)
        if not self._leave.is_set():
            self._retire_leftovers()
        return failure

    def _watch_load(self, load: Callable[[], None]) -> str | None:
        old = set(self._find_workers())
        watch = HangWatch(self._settings.hang_timeout_s)
        pool = ThreadPoolExecutor(1)
        loading = pool.submit(load)
        pool.shutdown(wait=False)
        while not wait([loading], CHECK_INTERVAL_S).done:
            self._watch_while_loading()
            self._videos_linger()
            new = set(self._find_workers()) - old
            # Another backend's model loads inside Triton itself.
            busy = with_descendants(new) if self._is_ours() else self._triton.family()
            if self._leave.is_set() or watch.has_hung(busy):
                self._abandon(loading, old)
                return "its load was ended" if self._leave.is_set() else watch.verdict
        error = loading.exception()
        return self._triton.explained(str(error)) if error else None

    def _load_current(self) -> None:
        repo = self._settings.repo
        if self._is_ours():
            usable_gpus([read_manifest(current_folder(repo, self._model))])
        unlink_repeated_steps(repo, self._model, self._triton.folder.earlier_steps)
        if self._stamp:  # some backends' models need no config
            self._load_steps(read_config(repo / self._model), video_models(repo, self._model))
        self._control.load(self._model)

    def _load_earlier(self, version: int) -> None:
        repo = self._settings.repo
        manifest = read_manifest(repo / self._model / str(version))
        usable_gpus([manifest])
        link_steps(repo, self._model, version, self._triton.folder.earlier_steps)
        config = model_config(self._model, version, manifest)
        videos = video_configs(self._model, version, manifest).values()
        self._load_steps(config, [video.name for video in videos])
        self._control.load(self._model, config)

    def _load_steps(self, config: ModelConfig, videos: list[str]) -> None:
        """Loads the steps first, because Triton withdraws a serving ensemble if a new one's step fails."""
        steps = {step.model_name for step in config.ensemble_scheduling.step}
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._control.load, [*steps, *videos]))
        if config_stamp(self._settings.repo, self._model) != self._stamp:
            raise BoxwrightError("another has taken its place")

    def _watch_while_loading(self) -> None:
        """Checks the old version's workers during a load, which can take minutes."""
        try:
            self._workers.check()
        except BoxwrightError:
            # The end of a load withdraws the old version, and then dismisses its workers.
            if self._served_version() == self._version:
                raise

    def _abandon(self, loading: Future[None], spared: set[psutil.Process]) -> None:
        deadline = time.monotonic() + _ABANDON_TIMEOUT_S
        while not wait([loading], CHECK_INTERVAL_S).done:
            if time.monotonic() > deadline:
                raise BoxwrightError("a load hangs inside Triton")
            for worker in with_descendants(set(self._find_workers()) - spared):
                with suppress(psutil.NoSuchProcess):
                    worker.kill()

    def _drain(self) -> None:
        """Unloads the model and then its steps. In the other order, Triton would fail its last requests."""
        deadline = time.monotonic() + self._settings.drain_timeout_s
        self._control.unload(self._model)
        self._wait_until_gone(lambda row: row.name == self._model, deadline)
        for step in {row.name for row in self._resident()}:
            self._unload_step(step)
        self._wait_until_gone(lambda row: not video_version(row.name), deadline)
        self._wait_while(self._videos_linger, deadline)

    def _retire_leftovers(self) -> None:
        """Unload the steps of every version but the served one. A request under way keeps its own steps."""
        kept = f"{self._model}_v{self._served_version()}_"
        with suppress(BoxwrightError):
            deadline = time.monotonic() + self._settings.drain_timeout_s
            self._wait_until_gone(lambda row: row.name == self._model and row.state == "UNLOADING", deadline)
        for row in self._resident():
            if row.name != self._model and not row.name.removeprefix("_").startswith(kept):
                self._unload_step(row.name)

    def _unload_step(self, name: str) -> None:
        if version := video_version(name):
            self._unloaded_videos.append(_UnloadedVideo(self._triton, self._model, version))
        self._control.unload(name)

    def _videos_linger(self) -> bool:
        self._unloaded_videos = [video for video in self._unloaded_videos if video.lingers()]
        return bool(self._unloaded_videos)

    def _wait_until_gone(self, matches: Callable[[ModelState], bool], deadline: float) -> None:
        self._wait_while(lambda: any(map(matches, self._resident())), deadline)

    def _wait_while(self, is_busy: Callable[[], object], deadline: float) -> None:
        while is_busy():
            if time.monotonic() > deadline:
                raise BoxwrightError("its requests did not finish in time")
            time.sleep(CHECK_INTERVAL_S / 4)

    def _adopt_workers(self) -> None:
        self._version = self._served_version()
        is_down = self._version is None and self._is_ours()
        self._retry_at = time.monotonic() + _RETRY_INTERVAL_S if is_down else math.inf
        self._workers = WorkerWatch()
        if self._version and self._is_ours():
            ready = {row.name for row in self._resident() if row.state == "READY"}
            expected = sum(map(self._control.instance_count, ready))
            self._workers = WorkerWatch(partial(self._find_workers, str(self._version)), expected)

    def _find_workers(self, version: str = r"\d+") -> list[psutil.Process]:
        return self._triton.workers(rf"{re.escape(self._model)}_v{version}_({'|'.join(get_args(Stage))})")

    def _resident(self) -> list[ModelState]:
        return [row for row in self._control.resident() if self._model in (row.name, step_owner(row.name))]

    def _served_version(self) -> int | None:
        ready = (row for row in self._resident() if (row.name, row.state) == (self._model, "READY"))
        return max((row.version for row in ready), default=None)

    def _is_ours(self) -> bool:
        return bool(list_versions(self._settings.repo, self._model))
