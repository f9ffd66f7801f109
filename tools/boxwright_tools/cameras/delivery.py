"""Delivers stored events. Each receiver has a thread and a place in the history, so none delays another."""

import json
import threading
from abc import ABC, abstractmethod
from contextlib import closing

from boxwright_client import BoxwrightError
from boxwright_client.back_off import BackOff
from boxwright_tools.cameras.event_search import EventFilter, StoredEvent, events_between
from boxwright_tools.cameras.history import Changes, Delivery, History
from boxwright_tools.cameras.problems import Problems, say
from boxwright_tools.cameras.settings import Receiver
from boxwright_tools.cameras.state_folder import StateFolder

_EVENTS_AT_ONCE = 200
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 10.0


class DeliveryError(BoxwrightError):
    """Its message never holds the receiver's address, any part of which may be a secret."""


class Courier(ABC):
    """Sends one receiver everything after its stored place. After a failure, it starts from there again."""

    def __init__(
        self,
        name: str,
        receiver: Receiver,
        place: Delivery,
        folder: StateFolder,
        history: History,
        problems: Problems,
    ) -> None:
        self.name, self.receiver, self.place = name, receiver, place
        self._folder, self._history, self._problems = folder, history, problems
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._back_off = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, jitter=0.25)
        self._subject, self._read_through = f"receiver {name}", place.last_number

    @property
    def backlog(self) -> int:
        """How many stored events it has yet to look at."""
        return self._history.last_number - self.place.last_number

    def run(self) -> None:
        self._history.listeners.add(wake := self._wake.set)
        with closing(self._folder.connect()) as self._database:
            while not self._stopped.is_set():
                self._read_through = self.place.last_number
                try:
                    self._deliver()
                except DeliveryError as error:
                    self._problems.note(self._subject, f"{self.name}: {error}. Its events will be sent later")
                    self._stopped.wait(self._back_off.next_pause_s())
        self._history.listeners.discard(wake)
        self._problems.clear(self._subject)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()

    @abstractmethod
    def _deliver(self) -> None:
        """Until it is stopped or fails."""

    def _read(self, timeout_s: float) -> list[StoredEvent]:
        """The events that it wants, among the next few. It waits if none has been stored."""
        if self._read_through == self._history.last_number:
            self._wake.wait(timeout_s)
        self._wake.clear()
        after, last = self._read_through, self._history.last_number
        if after >= last:
            return []
        query = "SELECT ifnull(min(number) - 1, ?) FROM events WHERE number > ?"
        (deleted_through,) = self._database.execute(query, (last, after)).fetchone()
        if deleted_through > after:
            say(f"warning: {self.name}: `keep` has deleted events that it had not yet taken")
            self._note_delivered(after := deleted_through)
        self._read_through = max(after, min(last, after + _EVENTS_AT_ONCE))
        wanted = EventFilter(kind=self.receiver.events)
        return events_between(self._database, wanted, after, self._read_through) if wanted.kind else []

    def _note_success(self) -> None:
        self._back_off.reset()
        self._problems.clear(self._subject, f"{self.name}: delivering again")

    def _note_delivered(self, number: int) -> None:
        self._keep(self.place._replace(last_number=number))

    def _note_retained(self, topics: set[str]) -> None:
        self._keep(self.place._replace(retained_topics=json.dumps(sorted(topics))))

    def _keep(self, place: Delivery) -> None:
        if place != self.place and not self._stopped.is_set():
            self.place = place
            self._history.add(Changes(deliveries={self.name: place}))
