"""The loop that takes sources' runs of packets to the network, and their frames to the caller."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from boxwright_client.video.backlog import Run
from boxwright_client.video.send_window import Seen, SendWindow
from boxwright_client.video.updates import Update

# Up to this many cameras leave a decoder time to spare. So they drop single frames, which suits a tracker
# better than losing whole stretches, and each frame is sent as it comes.
_FEW_CAMERAS = 3
# More of them share one request in this time, since a request costs far more than a frame does.
_GATHERING_S = 0.016
# With more unanswered, a camera's packets wait here, and then go in longer runs, which cost the server less.
_MOST_UNANSWERED = 3
_UNREAD_DELIVERIES = 2
# A sender that spends this long on anything but waiting for answers is itself why frames are dropped.
_HELD_UP_S, _BLAME_S = 0.15, 3.0

AnyWindow = TypeVar("AnyWindow", bound=SendWindow)


class Outbox:
    """Updates, between the threads that make them and the one that polls."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._updates: list[Update] = []
        self._unread: Counter[object] = Counter()
        self._is_woken = self._is_closed = False

    def put(self, updates: Sequence[Update], sender: object = None) -> None:
        """A `sender` waits while it is ahead of the caller."""
        with self._changed:
            if sender:
                self._changed.wait_for(lambda: self._unread[sender] < _UNREAD_DELIVERIES or self._is_closed)
                self._unread[sender] += 1
            if not self._is_closed:
                self._updates += updates
                self._changed.notify_all()

    def take(self, timeout_s: float | None) -> list[Update]:
        with self._changed:
            self._changed.wait_for(lambda: self._updates or self._is_woken or self._is_closed, timeout_s)
            updates, self._updates, self._is_woken = self._updates, [], False
            self._unread.clear()
            self._changed.notify_all()
            return updates

    def wake(self, closes: bool = False) -> None:
        with self._changed:
            self._is_woken = True
            self._is_closed |= closes
            self._changed.notify_all()


class Sender(ABC, Generic[AnyWindow]):
    """One thread runs it, until its last window has finished. Any may call `join`, `notify` and `drop`."""

    def __init__(self, first: AnyWindow, outbox: Outbox, most_requests: int, most_windows: int = 1) -> None:
        self._windows, self._outbox = [first], outbox
        self._most_requests, self._most_windows = 1 if first.is_live else most_requests, most_windows
        self._lock = threading.RLock()
        self._news = threading.Event()
        self._requests = 0  # that are unanswered
        self._sent_at = self._held_up_s = self._blamed_until = 0.0

    @property
    def is_crowded(self) -> bool:
        return len(self._windows) > _FEW_CAMERAS

    def join(self, window: AnyWindow) -> bool:
        """Whether it has room, and is still running."""
        with self._lock:
            if has_room := 0 < len(self._windows) < self._most_windows:
                self._windows = [*self._windows, window]
            return has_room

    def notify(self) -> None:
        """A window has packets."""
        if not self._news.is_set():
            self._news.set()

    def drop(self, window: SendWindow, failure: Exception | None = None) -> None:
        with self._lock:
            self._windows = [each for each in self._windows if each is not window]
            is_empty = not self._windows
        window.finish(failure)
        self._news.set()
        if is_empty:
            self._close()

    def run(self) -> None:
        try:
            while self._windows:
                self._fill()
                if self._requests:
                    self._pass_on_a_reply()
                self._wait_for_packets()
        except Exception as error:
            while windows := self._windows:
                self.drop(windows[0], error)
        finally:
            self._close()

    @abstractmethod
    def _send(self, runs: Sequence[tuple[AnyWindow, Run]]) -> None:
        """One request. With no runs, it asks for the answers that earlier requests left owing."""

    @abstractmethod
    def _receive(self) -> Iterable[tuple[AnyWindow, list[Seen]]]:
        """Waits for the oldest request's reply. Each entry is of a window's oldest run, in display order."""

    @abstractmethod
    def _close(self) -> None:
        """From any thread, to end the wait for a reply. It may be called again."""

    def _fill(self) -> None:
        self._news.clear()
        is_crowded = self.is_crowded
        most = _MOST_UNANSWERED if is_crowded else self._most_requests
        while self._requests < self._most_requests:
            ready = [window for window in self._windows if window.has_run and len(window.unanswered) < most]
            if not ready and (self._requests or not any(window.unanswered for window in self._windows)):
                return
            self._sent_at = time.monotonic()
            self._send([(window, window.next_run(may_shed=is_crowded)) for window in ready])
            self._requests += 1

    def _pass_on_a_reply(self) -> None:
        self._requests -= 1
        answers, now = self._receive(), time.monotonic()
        updates: list[Update] = []
        for window, seen in answers:
            updates += window.answer(seen, self._held_up_s, now < self._blamed_until)
        if self._most_requests > 1 or (self.is_crowded and now > self._sent_at + _GATHERING_S):
            self._fill()  # first, since reading beside a busy caller would pass Python's lock to and fro
        if updates:
            self._outbox.put(updates, self)
        self._note_delay(time.monotonic() - now)
        for window in self._windows:
            if window.has_ended:
                self.drop(window)

    def _wait_for_packets(self) -> None:
        if self._requests:
            return
        if self.is_crowded and (early_s := self._sent_at + _GATHERING_S - time.monotonic()) > 0:
            time.sleep(early_s)
        if (windows := self._windows) and not any(each.unanswered or each.has_run for each in windows):
            ready_at = min(each.packets.ready_at for each in windows)
            self._news.wait(None if ready_at == math.inf else ready_at - time.monotonic())

    def _note_delay(self, seconds: float) -> None:
        self._held_up_s = seconds
        if seconds > _HELD_UP_S:
            self._blamed_until = time.monotonic() + _BLAME_S
