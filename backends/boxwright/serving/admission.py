"""What becomes of each request that reaches a front: it is answered at once, waits, or is turned away.

Triton's own queue has no limit that works (docs/validation.md#queue-limits), so a front must keep it empty.
It therefore holds Triton's thread only for quick work. The rest waits in a room, for a thread of our own.
"""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from numpy.typing import NDArray

from boxwright.manifest import Manifest, Stage, Tensors
from boxwright.runner.shared_memory import Ledger
from boxwright.serving.requests import Reply, Request
from boxwright.serving.runners import CancelledRequestError
from boxwright.serving.waiting_room import Waiter, WaitingRoom
from boxwright.serving.workers import BatchWorker
from boxwright.usage import SharedUsage
from boxwright_client.errors import OVERLOADED, OverloadedError

MOST_WAITING_REQUESTS = 16_384
_QUICK_S = 0.2
_BATCH_BYTES = 64 << 20
# A runner splits batches as it likes, and a few fronts must keep all its lanes full.
_TRITON_BATCHES_AT_ONCE = 4
# Batches that have all been full for this long have a queue behind them.
_BACKLOG_S = 1
# Triton prefers the first idle front, so one with waiting work stays busy for a moment, to share the rest.
_LINGER_S = 0.02
_TILED_THREADS = 2

_Response = TypeVar("_Response")


class Admission:
    """For Triton's thread, apart from `keep_house`."""

    def __init__(
        self,
        manifest: Manifest,
        stage: Stage,
        open_worker: Callable[[], BatchWorker],
        ledger: Ledger,
        shared_usage: SharedUsage,
    ) -> None:
        serving, model = manifest.serving, manifest.model
        self._workers = [open_worker()]  # those for tiles join it when they are needed
        self._main, self._open_worker = self._workers[0], open_worker
        self._ledger, self._shared_usage = ledger, shared_usage
        self._fronts = serving.instances.get(stage, 1)
        self._has_batch_axis = not isinstance(model, Tensors) or model.network.batched
        self._triton_batch = serving.max_batch if self._has_batch_axis else 1
        self._most_pictures = self._triton_batch * (1 if stage == "tensors" else _TRITON_BATCHES_AT_ONCE)
        # Only fronts that send pictures share a ledger. A later step has work that was admitted already.
        sharers = self._fronts if stage == "tensors" else 1
        max_queue = serving.max_queue if stage in ("fused", "preprocess", "tensors") else 0
        self._most_requests = math.ceil((max_queue or MOST_WAITING_REQUESTS) / sharers)
        self._most_bytes = serving.limits.max_queue_bytes // sharers
        self._backlog_s = 0 if max_queue else _BACKLOG_S
        self._room, self._tiled_room = WaitingRoom(), WaitingRoom()
        self._changed = threading.Condition()  # guards the rooms
        self._is_closing = self._is_full = False
        self._kept_up_at = self._left_at = time.monotonic()
        self._threads = [self._start_thread(self._main, self._room, self._most_pictures)]

    def quick_ones(self, requests: Sequence[Request]) -> list[Request]:
        """Those of Triton's batch to give to `answer_now`. The others are for `hold`."""
        now, handler = time.monotonic(), self._main.handler
        counts = list(map(self._count_pictures, requests))
        self._is_full = sum(counts) + max(counts) > self._triton_batch
        if not self._is_full or now - self._left_at > _QUICK_S:
            self._kept_up_at = now
        unfinished, oldest_s = handler.unfinished()
        expected_s = (self._room.pictures + unfinished + sum(counts)) * self._main.seconds_a_picture
        if max(expected_s, oldest_s) > _QUICK_S or now - self._kept_up_at > self._backlog_s:
            return []
        if self._room.pictures:
            # A steady load would never leave the room, whose answers cost more to send.
            with self._changed:
                if self._room.is_strained(now) or not self._changed.wait_for(
                    lambda: not self._room.pictures, _QUICK_S
                ):
                    return []
        return [request for request in requests if not handler.is_tiled(request)]

    def answer_now(
        self, requests: Sequence[Request], respond: Callable[[Sequence[str], Reply], _Response]
    ) -> list[_Response]:
        with self._main.turn:
            replies = self._main.answer(requests, sum(map(self._count_pictures, requests)))
            responses = [
                respond(request.outputs, reply) for request, reply in zip(requests, replies, strict=True)
            ]
        self._left_at = time.monotonic()
        return responses

    def hold(
        self, request: Request, send: Callable[[Reply], None], is_cancelled: Callable[[], bool]
    ) -> OverloadedError | None:
        """Unless it is turned away, another thread will call `send` once."""
        handler = self._main.handler
        is_tiled = handler.is_tiled(request)
        if is_tiled and len(self._workers) == 1:
            self._workers = [self._main, *(self._open_worker() for _ in range(_TILED_THREADS))]
            self._threads += [self._start_thread(each, self._tiled_room, 1) for each in self._workers[1:]]
        room = self._tiled_room if is_tiled else self._room
        seconds = (
            min(each.seconds_a_picture for each in self._workers[1:]) / _TILED_THREADS
            if is_tiled
            else self._main.seconds_a_picture
        )
        if reason := self._why_not(room, seconds):
            with self._shared_usage.lock:
                self._shared_usage.usage.refuse("overload")
            return OverloadedError(f"{OVERLOADED}: {reason}. Try again later")
        # Triton's arrays are in /dev/shm, which may be small and never shrinks.
        request.inputs = {name: values.copy() for name, values in request.inputs.items()}
        sizes = self._count_pictures(request), sum(map(_count_bytes, request.inputs.values()))
        waiter = Waiter(request, send, is_cancelled, time.monotonic(), *sizes, handler.batch_key(request))
        with self._changed:
            room.add(waiter)
            self._post()
        return None

    def start_held(self) -> None:
        """After a batch's last `hold`, so that its requests go on together."""
        with self._changed:
            self._changed.notify_all()
            if self._fronts > 1 and not self._is_full:
                self._changed.wait_for(
                    lambda: not (self._room.pictures or self._tiled_room.pictures), _LINGER_S
                )
        self._left_at = time.monotonic()

    def keep_house(self) -> float:
        """Gives the age of the oldest batch under way."""
        return max(worker.keep_house() for worker in self._workers)

    def close(self) -> None:
        """Answers what waits."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self.keep_house()
        for worker in self._workers:
            with worker.turn:
                worker.handler.close()

    def _why_not(self, room: WaitingRoom, seconds_a_picture: float) -> str:
        requests, nbytes = self._ledger.totals()
        if requests >= self._most_requests:
            return f"{requests:,} requests are waiting, which is its --max-queue"
        if nbytes >= self._most_bytes:
            return f"{nbytes:,} bytes are waiting, which reaches its --max-queue-bytes"
        with self._changed:
            sheds = room.sheds(seconds_a_picture, time.monotonic())
        return "requests are waiting for longer than their clients do" if sheds else ""

    def _start_thread(self, worker: BatchWorker, room: WaitingRoom, most_pictures: int) -> threading.Thread:
        thread = threading.Thread(target=self._work, args=(worker, room, most_pictures), daemon=True)
        thread.start()
        return thread

    def _work(self, worker: BatchWorker, room: WaitingRoom, most_pictures: int) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: room.waiters or self._is_closing)
                if not room.waiters:
                    return
            self._settle(room, [], self._take(room.take_cancelled))
            seconds, now = worker.seconds_a_picture, time.monotonic()
            if not room.is_strained(now):
                # The wait behind video or other fronts must not shrink this front's share of the runner.
                seconds = min(seconds, self._ledger.seconds_a_picture())
            self._answer(
                worker, room, self._take(partial(room.take, seconds, most_pictures, _BATCH_BYTES, now))
            )

    def _take(self, take: Callable[[], list[Waiter]]) -> list[Waiter]:
        with self._changed:
            taken = take()
            self._post()
        return taken

    def _answer(self, worker: BatchWorker, room: WaitingRoom, batch: list[Waiter]) -> None:
        live, given_up = _split_cancelled(batch)
        self._settle(room, [], given_up)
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
            self._settle(room, [(waiter, reply_to[waiter]) for waiter in in_time], late)
        # Triton's own statistics end when a request starts to wait.
        waited_s = sum(started_at - waiter.arrived_at for waiter in live)
        worked_s = len(live) * (time.monotonic() - started_at)
        with self._shared_usage.lock:
            self._shared_usage.usage.count("queue_microseconds", round(1e6 * waited_s))
            self._shared_usage.usage.count("queued_work_microseconds", round(1e6 * worked_s))

    def _settle(
        self, room: WaitingRoom, answered: list[tuple[Waiter, Reply]], given_up: list[Waiter]
    ) -> None:
        if not (answered or given_up):
            return
        # Before the replies, since a client may send its next request as soon as it has one.
        with self._changed:
            room.leave([waiter for waiter, _ in answered], given_up, time.monotonic())
            self._post()
            self._changed.notify_all()
        with self._shared_usage.lock:
            self._shared_usage.usage.count("abandoned_requests", len(given_up))
        for waiter, reply in answered:
            waiter.send(reply)
        for waiter in given_up:
            waiter.send(CancelledRequestError())

    def _post(self) -> None:
        rooms = self._room, self._tiled_room
        self._ledger.post(sum(len(room.waiters) for room in rooms), sum(room.nbytes for room in rooms))

    def _count_pictures(self, request: Request) -> int:
        for values in request.inputs.values():
            return (self._has_batch_axis and len(values)) or 1
        return 1


def _count_bytes(values: NDArray[Any]) -> int:
    return sum(map(len, values.flat)) if values.dtype == object else values.nbytes


def _split_cancelled(waiters: Sequence[Waiter]) -> tuple[list[Waiter], list[Waiter]]:
    """Those whose clients still wait, and the others."""
    parts: tuple[list[Waiter], list[Waiter]] = [], []
    for waiter in waiters:
        parts[waiter.is_cancelled()].append(waiter)
    return parts
