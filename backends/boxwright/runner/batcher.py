"""Forms batches from the jobs of all fronts."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple

from boxwright.pictures import Picture
from boxwright.runner.messages import Job
from boxwright.runner.shared_memory import PictureReader

# Bringing a decoded picture of more pixels to the device would hold up the rest of its batch.
LARGE_PIXELS = 4_000_000


class QueuedJob(NamedTuple):
    job: Job
    memory: PictureReader | None  # of the front that sent the job's picture
    frame: Picture | None = None  # of a video, or that picture once it has been decoded

    @property
    def pixel_count(self) -> int:
        return self.job.picture.pixel_count if self.job.picture else 0

    @property
    def runs_alone(self) -> bool:
        return bool(self.job.parameters.tile_size or (self.frame and self.pixel_count > LARGE_PIXELS))

    def picture(self) -> Picture | None:
        return self.frame or (
            self.memory.read(self.job.picture) if self.memory and self.job.picture else None
        )


class Batcher:
    """Jobs run in the order that they came. Those that run alone have a queue of their own."""

    def __init__(self, slots: int, network_pixels: int) -> None:
        self.waiting: deque[QueuedJob] = deque()
        self.lone: deque[QueuedJob] = deque()
        self._slots = slots
        self._network_pixels = network_pixels

    def add(self, queued: QueuedJob) -> None:
        (self.lone if queued.runs_alone else self.waiting).append(queued)

    def remove(self, tokens: Container[bytes]) -> list[QueuedJob]:
        removed = [queued for queued in (*self.waiting, *self.lone) if queued.job.token in tokens]
        self.waiting, self.lone = (
            deque(queued for queued in queue if queued.job.token not in tokens)
            for queue in (self.waiting, self.lone)
        )
        return removed

    def next_batch(self, may_be_light: bool) -> list[QueuedJob]:
        """Jobs of one stage; or none, if those that are waiting are too few."""
        waiting = self.waiting
        if not waiting or (not may_be_light and self._is_light()):
            return []
        batch = [waiting.popleft()]
        while waiting and len(batch) < self._slots and waiting[0].job.stage == batch[0].job.stage:
            batch.append(waiting.popleft())
        return batch

    def _is_light(self) -> bool:
        """Under half a batch. A large picture counts for more, since it takes longer to decode."""
        if 2 * len(self.waiting) >= self._slots:
            return False
        pixels = sum([queued.pixel_count for queued in self.waiting])
        return 2 * pixels < self._slots * self._network_pixels
