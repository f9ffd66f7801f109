"""The threads that take requests from one waiting room, and answer them."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from boxwright.runner.shared_memory import Ledger
from boxwright.serving.requests import Reply
from boxwright.serving.runners import CancelledRequestError
from boxwright.serving.waiting_room import Waiter, WaitingRoom
from boxwright.serving.workers import BatchWorker
from boxwright.usage import SharedUsage

_BATCH_BYTES = 64 << 20


class RoomWorkers:
    """A thread is started when a request finds none free. Callers hold `lock`."""

    def __init__(
        self,
        open_worker: Callable[[], BatchWorker],
        most_threads: int,
        most_pictures: int,
        lock: threading.Lock,
        on_change: Callable[[], None],
        ledger: Ledger,
        shared_usage: SharedUsage,
    ) -> None:
        """`on_change` is called with the lock held, when requests have come, been taken or left."""
        self.room = WaitingRoom()
        self.workers: list[BatchWorker] = []
        self.threads: list[threading.Thread] = []
        self._open_worker, self._most_threads, self._most_pictures = open_worker, most_threads, most_pictures
        self._arrived, self._on_change = threading.Condition(lock), on_change
        self._ledger, self._shared_usage = ledger, shared_usage
        self._requests = 0  # that wait or are being answered
        self._is_closing = False

    @property
    def is_busy(self) -> bool:
        """Whether a further request would wait."""
        return self._requests >= self._most_threads

    def sheds(self) -> bool:
        quickest = min([worker.seconds_a_picture for worker in self.workers], default=math.inf)
        return self.room.sheds(quickest / self._most_threads, time.monotonic())

    def add(self, waiter: Waiter) -> None:
        self.room.add(waiter)
        self._requests += 1
        self._on_change()

    def start_added(self) -> None:
        while len(self.threads) < min(self._requests, self._most_threads):
            self.threads.append(threading.Thread(target=self._work, daemon=True))
            self.threads[-1].start()
        self._arrived.notify(len(self.room.waiters))

    def close(self) -> None:
        """Each thread ends once nothing waits."""
        self._is_closing = True
        self._arrived.notify_all()

    def _work(self) -> None:
        room, worker = self.room, self._open_worker()
        self.workers.append(worker)
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: room.waiters or self._is_closing)
                if not room.waiters:
                    return
            self._settle([], self._take(room.take_cancelled))
            seconds, now = worker.seconds_a_picture, time.monotonic()
            if not room.is_strained(now):
                # The wait behind video or other fronts must not shrink this front's share of the runner.
                seconds = min(seconds, self._ledger.seconds_a_picture())
            self._answer(
                worker, self._take(partial(room.take, seconds, self._most_pictures, _BATCH_BYTES, now))
            )

    def _take(self, take: Callable[[], list[Waiter]]) -> list[Waiter]:
        with self._arrived:
            taken = take()
            self._on_change()
        return taken

    def _answer(self, worker: BatchWorker, batch: list[Waiter]) -> None:
        live, given_up = _split_cancelled(batch)
        self._settle([], given_up)
        if not live:
            return
        with worker.turn:
            started_at = time.monotonic()
            replies = worker.answer(
                [waiter.request for waiter in live],
                sum(waiter.pictures for waiter in live),
                lambda: not all(waiter.is_cancelled() for waiter in reversed(live)),
            )
            # An answer that comes too late is the first sign of an overload.
            in_time, late = _split_cancelled(live)
            reply_to = dict(zip(live, replies, strict=True))
            self._settle([(waiter, reply_to[waiter]) for waiter in in_time], late)
        # Triton's own statistics end when a request starts to wait.
        waited_s = sum(started_at - waiter.arrived_at for waiter in live)
        worked_s = len(live) * (time.monotonic() - started_at)
        with self._shared_usage.lock:
            self._shared_usage.usage.count("queue_microseconds", round(1e6 * waited_s))
            self._shared_usage.usage.count("queued_work_microseconds", round(1e6 * worked_s))

    def _settle(self, answered: list[tuple[Waiter, Reply]], given_up: list[Waiter]) -> None:
        if not (answered or given_up):
            return
        # Before the replies, since a client may send its next request as soon as it has one.
        with self._arrived:
            self.room.leave([waiter for waiter, _ in answered], given_up, time.monotonic())
            self._requests -= len(answered) + len(given_up)
            self._on_change()
        with self._shared_usage.lock:
            self._shared_usage.usage.count("abandoned_requests", len(given_up))
        for waiter, reply in answered:
            waiter.send(reply)
        for waiter in given_up:
            waiter.send(CancelledRequestError())


def _split_cancelled(waiters: Sequence[Waiter]) -> tuple[list[Waiter], list[Waiter]]:
    """Those whose clients still wait, and the others."""
    parts: tuple[list[Waiter], list[Waiter]] = [], []
    for waiter in waiters:
        parts[waiter.is_cancelled()].append(waiter)
    return parts
