"""What becomes of each request that reaches a front: it is answered at once, waits, or is turned away.

Triton's own queue has no limit that works (docs/validation.md#queue-limits), so a front must keep it empty.
It therefore holds Triton's thread only for quick work. The rest waits in a room, for a thread of our own.
Each kind of slow request has a room to itself.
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
from boxwright.serving.requests import Reply, Request, Slowness
from boxwright.serving.room_workers import RoomWorkers
from boxwright.serving.waiting_room import Waiter
from boxwright.serving.workers import BatchWorker
from boxwright.sizing import cores
from boxwright.usage import SharedUsage
from boxwright_client.errors import OVERLOADED, OverloadedError

MOST_WAITING_REQUESTS = 16_384
_QUICK_S = 0.2
# A runner splits batches as it likes, and a few fronts must keep all its lanes full.
_TRITON_BATCHES_AT_ONCE = 4
# Batches that have all been full for this long have a queue behind them.
_BACKLOG_S = 1
# Triton prefers the first idle front, so one with waiting work stays busy for a moment, to share the rest.
# But not so soon after it has answered quick requests, which need an idle front more.
_LINGER_S, _QUICK_LATELY_S = 0.02, 1
_TILED_THREADS = 2
# The runner encodes one prompt at a time. With several threads, a short list need not wait for a long one.
_PROMPT_THREADS = 4
# Each waits for one request, and it takes several for each core to keep all the cores decoding.
_FILE_THREADS_A_CORE, _MOST_FILE_THREADS = 4, 32

_Response = TypeVar("_Response")


class Admission:
    """For Triton's thread, apart from `keep_house`."""

    def __init__(
        self,
        manifest: Manifest,
        stage: Stage,
        open_worker: Callable[[bool], BatchWorker],
        ledger: Ledger,
        shared_usage: SharedUsage,
    ) -> None:
        serving, model = manifest.serving, manifest.model
        self._main = open_worker(True)
        self._ledger, self._shared_usage = ledger, shared_usage
        self._fronts = serving.instances.get(stage, 1)
        self._has_batch_axis = not isinstance(model, Tensors) or model.network.batched
        self._triton_batch = serving.max_batch if self._has_batch_axis else 1
        # Only fronts that send pictures share a ledger. A later step has work that was admitted already.
        sharers = self._fronts if stage == "tensors" else 1
        max_queue = serving.max_queue if stage in ("fused", "preprocess", "tensors") else 0
        self._most_requests = math.ceil((max_queue or MOST_WAITING_REQUESTS) / sharers)
        self._most_bytes = serving.limits.max_queue_bytes // sharers
        self._backlog_s = 0 if max_queue else _BACKLOG_S
        lock = threading.Lock()  # guards the rooms
        self._changed = threading.Condition(lock)
        shared = lock, self._on_change, ledger, shared_usage
        most_pictures = self._triton_batch * (1 if stage == "tensors" else _TRITON_BATCHES_AT_ONCE)
        file_threads = min(math.ceil(_FILE_THREADS_A_CORE * cores() / self._fronts), _MOST_FILE_THREADS)
        self._rooms: dict[Slowness | None, RoomWorkers] = {
            None: RoomWorkers(lambda: self._main, 1, most_pictures, *shared),
            "tiles": RoomWorkers(partial(open_worker, False), _TILED_THREADS, 1, *shared),
            "cpu_file": RoomWorkers(partial(open_worker, False), file_threads, 1, *shared),
            "new_prompts": RoomWorkers(partial(open_worker, False), _PROMPT_THREADS, 1, *shared),
        }
        self._room = self._rooms[None].room
        self._is_full = False
        self._kept_up_at = self._left_at = time.monotonic()
        self._answered_at = -math.inf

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
        return [request for request in requests if not handler.slowness(request)]

    def answer_now(
        self, requests: Sequence[Request], respond: Callable[[Sequence[str], Reply], _Response]
    ) -> list[_Response | None]:
        """None is for a request whose reply was sent early."""
        with self._main.turn:
            replies = self._main.answer(requests, sum(map(self._count_pictures, requests)))
            responses = [
                None if request.sent else respond(request.outputs, reply)
                for request, reply in zip(requests, replies, strict=True)
            ]
        self._left_at = self._answered_at = time.monotonic()
        return responses

    def hold(
        self, request: Request, send: Callable[[Reply], None], is_cancelled: Callable[[], bool]
    ) -> OverloadedError | None:
        """Unless it is turned away, another thread will call `send` once."""
        handler = self._main.handler
        workers = self._rooms[handler.slowness(request)]
        if reason := self._why_not(workers):
            with self._shared_usage.lock:
                self._shared_usage.usage.refuse("overload")
            return OverloadedError(f"{OVERLOADED}: {reason}. Try again later")
        # Triton's arrays are in /dev/shm, which may be small and never shrinks.
        request.inputs = {name: values.copy() for name, values in request.inputs.items()}
        sent = sum(map(_count_bytes, request.inputs.values()))
        # A lent file has been copied, and a lent array has not.
        read = sum(len(file.content) for file in request.files or () if isinstance(file.content, bytes))
        sizes = self._count_pictures(request), max(sent, read)
        waiter = Waiter(request, send, is_cancelled, time.monotonic(), *sizes, handler.batch_key(request))
        with self._changed:
            workers.add(waiter)
        return None

    def start_held(self, may_linger: bool) -> None:
        """After a batch's last `hold`, so that its requests go on together."""
        may_linger &= time.monotonic() - self._answered_at > _QUICK_LATELY_S
        with self._changed:
            for workers in self._rooms.values():
                workers.start_added()
            if may_linger and self._fronts > 1 and not self._is_full:
                self._changed.wait_for(
                    lambda: not any(each.is_busy for each in self._rooms.values()), _LINGER_S
                )
        self._left_at = time.monotonic()

    def keep_house(self) -> float:
        """Gives the age of the oldest batch under way."""
        return max(worker.keep_house() for worker in self._all_workers())

    def close(self) -> None:
        """Answers what waits."""
        with self._changed:
            for workers in self._rooms.values():
                workers.close()
        for thread in [thread for workers in self._rooms.values() for thread in workers.threads]:
            thread.join()
        self.keep_house()
        for worker in self._all_workers():
            with worker.turn:
                worker.handler.close()

    def _why_not(self, workers: RoomWorkers) -> str:
        requests, nbytes = self._ledger.totals()
        if requests >= self._most_requests:
            return f"{requests:,} requests are waiting, which is its --max-queue"
        if nbytes >= self._most_bytes:
            return f"{nbytes:,} bytes are waiting, which reaches its --max-queue-bytes"
        with self._changed:
            return "requests are waiting for longer than their clients do" if workers.sheds() else ""

    def _on_change(self) -> None:
        rooms = [workers.room for workers in self._rooms.values()]
        self._ledger.post(sum([len(room.waiters) for room in rooms]), sum([room.nbytes for room in rooms]))
        self._changed.notify_all()

    def _all_workers(self) -> set[BatchWorker]:
        return {self._main}.union(*[workers.workers for workers in self._rooms.values()])

    def _count_pictures(self, request: Request) -> int:
        for values in request.inputs.values():
            return (self._has_batch_axis and len(values)) or 1
        return 1


def _count_bytes(values: NDArray[Any]) -> int:
    return sum(map(len, values.flat)) if values.dtype == object else values.nbytes
