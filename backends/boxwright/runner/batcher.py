"""Forms batches from the jobs of all fronts."""

from collections import deque
from typing import NamedTuple

from boxwright.runner.messages import Job
from boxwright.runner.picture_memory import PictureReader
from boxwright.sizing import LIGHT_BATCHES_AT_ONCE


class Task(NamedTuple):
    job: Job
    memory: PictureReader | None  # of the front that sent the job's picture


class Batcher:
    """Jobs run in the order that they came, and a batch never waits while every lane is idle."""

    def __init__(self, slots: int, network_pixels: int) -> None:
        self.waiting: deque[Task] = deque()
        self._slots = slots
        self._network_pixels = network_pixels

    def next_batch(self, running: int) -> list[Task]:
        """Jobs of one stage; or none, if those waiting do better to wait behind the `running` batches."""
        waiting = self.waiting
        if not waiting or (running >= LIGHT_BATCHES_AT_ONCE and self._is_light()):
            return []
        batch = [waiting.popleft()]
        while waiting and len(batch) < self._slots and waiting[0].job.stage == batch[0].job.stage:
            batch.append(waiting.popleft())
        return batch

    def _is_light(self) -> bool:
        """Under half a batch. A large picture counts for more, since it takes longer to decode."""
        if 2 * len(self.waiting) >= self._slots:
            return False
        pixels = sum([task.job.picture.pixel_count for task in self.waiting if task.job.picture])
        return 2 * pixels < self._slots * self._network_pixels
