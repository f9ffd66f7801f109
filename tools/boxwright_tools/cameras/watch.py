"""The parts of `watch`, and the threads that run them."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from boxwright_client import Client, InvalidInputError, Tls
from boxwright_tools.cameras.delivery import Courier
from boxwright_tools.cameras.footage import connect_worker
from boxwright_tools.cameras.history import Changes, Delivery, History
from boxwright_tools.cameras.mqtt import MqttCourier
from boxwright_tools.cameras.problems import Problems, say
from boxwright_tools.cameras.retention import Retention
from boxwright_tools.cameras.served_models import ServedModels
from boxwright_tools.cameras.service import CameraService
from boxwright_tools.cameras.state_folder import StateFolder
from boxwright_tools.cameras.watch_file import WatchFile
from boxwright_tools.cameras.webhooks import WebhookCourier

_FILE_LOOK_S, _SERVER_LOOK_S, _MEDIA_LOOK_S = 0.5, 1.0, 10.0
_SERVER_TIMEOUT_S = 4.0
_LAST_DELIVERIES_S = 2.0
_FILE, _MEDIA = "file", "media"


class Watch:
    """The folder must be held. A bad file raises here."""

    def __init__(self, path: Path, folder: StateFolder, url: str, timeout_s: float, tls: Tls | None) -> None:
        self.folder, self.problems = folder, Problems()
        self.failure: BaseException | None = None  # a bug that has ended one of its threads
        self.couriers: dict[str, Courier] = {}
        self._client = Client(url, timeout_s=min(timeout_s, _SERVER_TIMEOUT_S), retries=0, tls=tls)
        self.models = ServedModels(self._client, self.problems)
        self.models.ask()
        self.file = WatchFile(path, lambda: self.models.by_name)
        self.history = History(folder, self.problems)
        self._places = self.history.deliveries()
        connect = partial(connect_worker, url, timeout_s, tls)
        self.service = CameraService(
            self.file, self.models, folder, self.history, self.problems, self._client, connect
        )
        self._retention = Retention(folder, lambda: self.file.settings.keep)
        self._stopping = threading.Event()
        self._courier_threads: dict[str, threading.Thread] = {}

    @contextmanager
    def running(self, on_failure: Callable[[], None]) -> Iterator[None]:
        """If a thread fails, the whole should end, so that a service manager starts it again."""
        self._on_failure = on_failure
        # A receiver's place is stored before any event that it is owed.
        self._place_receivers()
        with ExitStack() as stack:
            writer = self._start(self.history.write_until_closed, self._retention.trim_events)
            stack.callback(writer.join)
            stack.callback(self.history.close)
            stack.callback(self._stop_couriers)
            stack.callback(self._start(self.service.run, self._stopping).join)
            stack.callback(self._stopping.set)
            self.service.catch_up()
            self._follow_receivers()
            self._start(self._repeat, self.models.ask, _SERVER_LOOK_S)
            self._start(self._repeat, self._trim_media, _MEDIA_LOOK_S)
            self._start(self._repeat, self._follow_file, _FILE_LOOK_S)
            yield

    def _start(self, job: Callable[..., None], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                job(*arguments)
            except Exception as error:
                self.failure = self.failure or error
                self._on_failure()

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def _repeat(self, chore: Callable[[], None], interval_s: float) -> None:
        while not self._stopping.is_set():
            chore()
            self._stopping.wait(interval_s)

    def _trim_media(self) -> None:
        try:
            self._retention.trim_media()
            if self.folder.has_room_for_media():
                self.problems.clear(_MEDIA)
            else:
                self.problems.note(_MEDIA, "the disk is almost full, so snapshots and clips are not saved")
        except OSError as error:
            self.problems.note(_MEDIA, f"cannot delete old snapshots and clips: {error.strerror}")

    def _follow_file(self) -> None:
        try:
            if self.file.take_saved_change():
                self.problems.clear(_FILE, f"{self.file.path} is good again")
        except InvalidInputError as error:
            self.problems.note(_FILE, f"{error}; nothing is changed")
        self._follow_receivers()

    def _place_receivers(self) -> None:
        """A new receiver starts at the present. One that is taken out of the file loses its place."""
        receivers, changes = self.file.settings.receivers, Changes()
        for name in self._places.keys() - receivers.keys():
            del self._places[name]
            changes.deliveries[name] = None
        for name in receivers.keys() - self._places.keys():
            self._places[name] = changes.deliveries[name] = Delivery(self.history.last_number)
        self.history.add(changes)

    def _follow_receivers(self) -> None:
        receivers = self.file.settings.receivers
        for name, courier in list(self.couriers.items()):
            if courier.receiver != receivers.get(name):
                courier.stop()
                self._courier_threads.pop(name).join(_LAST_DELIVERIES_S)
                self._places[name] = self.couriers.pop(name).place
        self._place_receivers()
        for name, receiver in receivers.items():
            if name not in self.couriers:
                parts = (name, receiver, self._places[name], self.folder, self.history, self.problems)
                courier = (
                    MqttCourier(lambda: self.service.cameras.values(), *parts)
                    if receiver.is_broker
                    else WebhookCourier(*parts)
                )
                self.couriers[name], self._courier_threads[name] = courier, self._start(courier.run)

    def _stop_couriers(self) -> None:
        """They get a moment to send the last events. The next run sends whatever is left."""
        couriers, deadline = list(self.couriers.values()), time.monotonic() + _LAST_DELIVERIES_S
        while time.monotonic() < deadline and (
            self.history.unstored_events or any(each.backlog for each in couriers)
        ):
            time.sleep(0.02)
        for courier in couriers:
            courier.stop()
        for thread in list(self._courier_threads.values()):
            thread.join(max(deadline + 1 - time.monotonic(), 0))
        if waiting := [each.name for each in couriers if each.backlog]:
            say(f"warning: the next run will send the events that are waiting for {', '.join(waiting)}")
