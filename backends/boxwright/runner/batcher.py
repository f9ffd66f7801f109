"""Forms batches from the jobs of all fronts, and deals them out to the lanes."""

import threading
from collections import deque
from typing import NamedTuple

from boxwright.runner.messages import Job
from boxwright.runner.picture_memory import PictureReader

# A light batch costs the GPU and Python much the same whatever it holds. So while this many lanes are at
# work, the next waits until it would be half full.
_LIGHT_BATCHES_AT_ONCE = 2
_FULL_SHARE = 0.5


class Task(NamedTuple):
    job: Job
    memory: PictureReader | None  # of the front that sent the job's picture


class Batcher:
    """Jobs run in the order that they came, and a batch never waits while every lane is idle."""

    def __init__(self, slots: int, network_pixels: int) -> None:
        self._slots = slots
        self._network_pixels = network_pixels
        self._lock = threading.Lock()
        self._waiting: deque[Task] = deque()
        self._idle: list[threading.Condition] = []
        self._running = 0

    def submit(self, tasks: list[Task]) -> None:
        with self._lock:
            self._waiting += tasks
            self._wake_a_lane()

    def next_batch(self, timeout_s: float) -> list[Task]:
        """Jobs of one stage, to be followed by `finish`; or none."""
        with self._lock:
            if not self._is_due():
                self._idle.append(wake := threading.Condition(self._lock))
                wake.wait(timeout_s)
                if wake in self._idle:
                    self._idle.remove(wake)
                if not self._is_due():
                    return []
            waiting = self._waiting
            batch = [waiting.popleft()]
            while waiting and len(batch) < self._slots and waiting[0].job.stage == batch[0].job.stage:
                batch.append(waiting.popleft())
            self._running += 1
            self._wake_a_lane()
            return batch

    def finish(self) -> None:
        with self._lock:
            self._running -= 1

    def _wake_a_lane(self) -> None:
        if self._idle and self._is_due():
            self._idle.pop().notify()  # the last to have worked, whose caches are warm

    def _is_due(self) -> bool:
        if not self._waiting or self._running < _LIGHT_BATCHES_AT_ONCE:
            return bool(self._waiting)
        if len(self._waiting) >= self._slots * _FULL_SHARE:
            return True
        # A large picture counts for more, since it takes longer to decode.
        pixels = sum(task.job.picture.pixel_count for task in self._waiting if task.job.picture)
        return pixels >= self._slots * _FULL_SHARE * self._network_pixels
