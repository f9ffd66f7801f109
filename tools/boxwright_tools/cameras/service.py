"""Keeps the workers' cameras as the file says, and turns their news into history."""

import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing

from boxwright_client import BoxwrightError, Client
from boxwright_client.video.news import CameraEvent, Finished, PictureSize, Problem, Status
from boxwright_client.video.worker import Connect, Errand
from boxwright_client.video.worker_pool import WorkerPool, WorkerReplaced
from boxwright_tools.cameras.footage import FootageProblem, Picture, RecordEvents, SnapshotSaved
from boxwright_tools.cameras.history import Changes, History, recall
from boxwright_tools.cameras.problems import Problems, say
from boxwright_tools.cameras.served_models import ServedModels
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.cameras.watch_file import WatchFile
from boxwright_tools.cameras.watched_camera import WatchedCamera

_TICK_S = 1.0
# Whatever is counted is stored with a checkpoint. Apart from that, all cameras share this many a second.
_SPARE_CHECKPOINTS = 20
_UNCOUNTED = ("appear", "leave")
_RESTART_S = 30.0  # after the server has refused a camera's video
_FOOTAGE, _CAPPED = "footage", "capped"
_CAPPED_SHOWN_S = 300.0


class CameraService:
    """`run` is its thread. Others may read `cameras`, and call `catch_up` and `picture`."""

    def __init__(
        self,
        file: WatchFile,
        models: ServedModels,
        folder: StateFolder,
        history: History,
        problems: Problems,
        client: Client,
        connect: Connect,
    ) -> None:
        self.cameras: dict[str, WatchedCamera] = {}  # in the file's order, and replaced whole
        self._file, self._models, self._folder = file, models, folder
        self._history, self._problems = history, problems
        self._pool, self._database = WorkerPool(client, connect, os.cpu_count() or 1), folder.connect()
        self._known: dict[str, WatchedCamera] = {}  # with those that have been removed a moment ago
        self._forget_at: dict[str, float] = {}
        self._restart_at: dict[str, float] = {}
        self._followed: tuple[object, object] = (None, None)
        self._has_followed = threading.Condition()
        self._requests: dict[int, Future[bytes | None]] = {}
        self._request_numbers = itertools.count()

    def run(self, stopping: threading.Event) -> None:
        next_tick = 0.0
        # Closing the pool makes everyone exit. That news is dropped, since the next run takes them up again.
        with closing(self._pool), closing(self._database):
            while not stopping.is_set():
                if self._history.is_behind:  # the workers then drop frames, and memory stays bounded
                    stopping.wait(0.01)
                    continue
                changes = Changes()
                self._follow_settings(changes)
                self._take(self._pool.poll(), changes)
                if time.monotonic() > next_tick:
                    next_tick = time.monotonic() + _TICK_S
                    self._tick(changes)
                self._history.add(changes)
            changes = Changes()
            for camera in self._known.values():
                camera.note_stop("stopped", changes)
                self._save(camera, changes)
            self._history.add(changes)

    def catch_up(self) -> None:
        """Waits until `cameras` has the file's present settings."""
        with self._has_followed:
            self._has_followed.wait_for(lambda: self._followed[0] is self._file.settings, timeout=5)

    def picture(self, name: str, errand: Callable[[int], Errand]) -> Future[bytes | None]:
        """Cancel it if no answer comes: its worker may have died."""
        number, answer = next(self._request_numbers), Future[bytes | None]()
        self._requests[number] = answer
        answer.add_done_callback(lambda _: self._requests.pop(number, None))
        if not self._pool.send(name, errand(number)):
            answer.set_result(None)
        return answer

    def _follow_settings(self, changes: Changes) -> None:
        settings, served = self._file.settings, self._models.by_name
        if settings is self._followed[0] and served is self._followed[1]:
            return
        for name in self.cameras.keys() - settings.cameras.keys():
            say(f"{name}: removed")
            self._pool.remove(name)
            self._known[name].plan, self._forget_at[name] = None, time.monotonic() + 2 * _TICK_S
            self._known[name].remember(changes, width=None, height=None)
            self._restart_at.pop(name, None)
            self._problems.clear(f"camera {name}")
        for name, camera in settings.cameras.items():
            if self._forget_at.pop(name, None):
                self._known[name].note_state("connecting")
            elif name not in self._known:
                self._known[name] = WatchedCamera(name, camera, *recall(self._database, name))
                self._known[name].note_stop("`watch` was interrupted", changes)
                self._known[name].note_state("connecting")
            self._known[name].settings, self._known[name].node = camera, settings.camera_nodes[name][1]
        self.cameras = {name: self._known[name] for name in settings.cameras}
        for watched in self.cameras.values():
            try:
                self._start(watched)
                self._problems.clear(f"camera {watched.name}")
            except BoxwrightError as error:
                if served:
                    self._problems.note(f"camera {watched.name}", f"{watched.name}: {error}")
                if watched.name not in self._pool:
                    watched.note_state("connecting", str(error) if served else "waiting for the server")
        with self._has_followed:
            self._followed = settings, served
            self._has_followed.notify_all()

    def _start(self, camera: WatchedCamera) -> None:
        """Or changes it, if its plan is another."""
        name, earlier = camera.name, camera.plan
        camera.plan = plan = camera.with_size(self._file.settings.plan(name, self._models.by_name))
        if camera.health["state"] == "ended" and earlier and plan.source == earlier.source:
            return
        if self._pool.pickled(name) is None:
            saved = camera.resume()
            if saved.record.statistics.has_ended:
                camera.note_state("ended")
            else:
                camera.note_state("connecting")
                self._pool.set(name, plan, saved=saved)
        elif plan != earlier:
            self._pool.set(name, plan)

    def _take(self, news: list[object], changes: Changes) -> None:
        recorded: defaultdict[str, list[CameraEvent]] = defaultdict(list)
        for each in news:
            match each:
                case CameraEvent():
                    camera = self._known[each.source]
                    has_footage = each.kind in self._file.settings.snapshots and each.clock is not None
                    self._take_event(camera, each, changes, has_footage)
                    if has_footage:
                        recorded[each.source].append(each)
                case Status(name):
                    self._known[name].note_status(each, changes)
                    self._save_if_due(self._known[name], changes)
                case PictureSize(name, (height, width)):
                    self._take_size(self._known[name], width, height, changes)
                case Finished(name):
                    self._take_end(self._known[name], each, changes)
                case _:
                    self._take_notice(each)
        for name, events in recorded.items():
            self._pool.send(name, RecordEvents(events, self._folder))

    def _take_event(
        self, camera: WatchedCamera, event: CameraEvent, changes: Changes, has_footage: bool
    ) -> None:
        camera.note_event(event, changes, has_footage)
        if event.kind in _UNCOUNTED:
            self._save_if_due(camera, changes)
        else:
            self._save(camera, changes)
        if event.kind == "online":
            say(f"{camera.name}: online")

    def _take_size(self, camera: WatchedCamera, width: int, height: int, changes: Changes) -> None:
        if camera.name in self.cameras and camera.memory.width is None:
            camera.remember(changes, width=width, height=height)
        camera.note_state("online")  # a recording has no event to say so

    def _take_end(self, camera: WatchedCamera, finished: Finished, changes: Changes) -> None:
        self._save(camera, changes)
        if finished.error:
            say(f"error: {camera.name}: {finished.error}")
            camera.note_state("offline", str(finished.error))
            if camera.settings.source.kind != "file":
                self._restart_at[camera.name] = time.monotonic() + _RESTART_S
        elif not finished.was_stopped:
            camera.note_state("ended")

    def _take_notice(self, news: object) -> None:
        match news:
            case Picture(number, jpeg):
                if (answer := self._requests.get(number)) and answer.set_running_or_notify_cancel():
                    answer.set_result(jpeg)
            case SnapshotSaved(name, jpeg) if name in self.cameras:
                self.cameras[name].snapshot = jpeg
                self._problems.clear(_FOOTAGE)
            case FootageProblem(text):
                self._problems.note(_FOOTAGE, text)
            case Problem(name, error):
                say(f"warning: {name}: {error}")
                if self._known[name].health["state"] == "offline":
                    self._known[name].note_state("offline", str(error))
            case WorkerReplaced(reason, names) if names:
                say(f"warning: a worker process {reason}, so another takes over its cameras")

    def _tick(self, changes: Changes) -> None:
        now = time.monotonic()
        for name, camera in self.cameras.items():
            if name not in self._pool and camera.health["state"] != "ended":
                camera.note_watched(0, changes)
            if self._restart_at.get(name, now) < now and camera.plan:
                del self._restart_at[name]
                self._pool.set(name, camera.plan)
        if capped := [name for name, each in self.cameras.items() if now < each.capped_at + _CAPPED_SHOWN_S]:
            self._problems.note(
                _CAPPED, f"{', '.join(capped)}: answers are capped, so objects may go uncounted"
            )
        else:
            self._problems.clear(_CAPPED)
        # Until the history has its last changes, a camera that came back would be recalled without them.
        for name in [name for name, due in self._forget_at.items() if due < now and name not in self._pool]:
            if not self._history.unstored_events:
                del self._forget_at[name], self._known[name]
                self._pool.forget(name)
                changes.checkpoints[name] = None

    def _save_if_due(self, camera: WatchedCamera, changes: Changes) -> None:
        if time.monotonic() > camera.saved_at + (len(self.cameras) - 1) / _SPARE_CHECKPOINTS:
            self._save(camera, changes)

    def _save(self, camera: WatchedCamera, changes: Changes) -> None:
        if pickled := self._pool.pickled(camera.name):
            camera.save(pickled, changes)
