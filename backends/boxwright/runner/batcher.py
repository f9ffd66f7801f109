"""Forms batches from the jobs of all fronts."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from boxwright.pictures import Picture
from boxwright.runner.messages import Job
from boxwright.runner.shared_memory import PictureReader
from boxwright.workspace import Workspace

# Bringing a decoded picture of more pixels to the device would hold up the rest of its batch.
LARGE_PIXELS = 4_000_000


class QueuedJob(NamedTuple):
    job: Job
    memory: PictureReader | None  # of the front that sent the job's picture
    picture: Picture | None = None  # a file that only the CPU reads is replaced by its pixels

    @property
    def pixel_count(self) -> int:
        return self.job.picture.pixel_count if self.job.picture else 0

    @property
    def runs_alone(self) -> bool:
        shared = self.job.picture
        if shared and shared.pixel_count > LARGE_PIXELS and not (shared.is_plain_jpeg or shared.frame_shape):
            return True
        return bool(self.job.parameters.tile_size)


def with_pictures(jobs: Iterable[Job], memory: PictureReader | None) -> list[QueuedJob]:
    """A front's jobs, which it sent with that memory."""
    return [
        QueuedJob(job, memory, memory.read(job.picture) if memory and job.picture else None) for job in jobs
    ]


class Batcher:
    """Each of the network's shapes has a queue, and so have the jobs that run alone.

    The next batch is of the shape whose first job has waited longest, so no shape can starve another. A chain
    has one queue for all shapes, because they share its stages' passes.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.waiting = 0  # the jobs in the shapes' queues
        self.lone: deque[QueuedJob] = deque()
        self._workspace = workspace
        self._slots = workspace.slots
        self._network_pixels = math.prod(workspace.shapes[0].pixels.shape[:2])
        queues = 1 if workspace.model.stages else len(workspace.shapes)
        self._queues: list[deque[tuple[int, QueuedJob]]] = [deque() for _ in range(queues)]
        self._arrivals = itertools.count()

    def add(self, queued: QueuedJob) -> None:
        if queued.runs_alone:
            self.lone.append(queued)
        else:
            self._queues[self._shape_of(queued)].append((next(self._arrivals), queued))
            self.waiting += 1

    def remove(self, tokens: Container[bytes]) -> list[QueuedJob]:
        jobs = [*(queued for queue in self._queues for _, queued in queue), *self.lone]
        self._queues = [
            deque(each for each in queue if each[1].job.token not in tokens) for queue in self._queues
        ]
        self.lone = deque(queued for queued in self.lone if queued.job.token not in tokens)
        self.waiting = sum(map(len, self._queues))
        return [queued for queued in jobs if queued.job.token in tokens]

    def next_batch(self, may_be_light: Callable[[int], bool]) -> tuple[int, list[QueuedJob]] | None:
        """A shape, and jobs of one stage. None if those that are waiting are too few."""
        for _, shape in sorted([(queue[0][0], shape) for shape, queue in enumerate(self._queues) if queue]):
            if may_be_light(shape) or not self._is_light(self._queues[shape]):
                return shape, self._take(self._queues[shape])
        return None

    def _shape_of(self, queued: QueuedJob) -> int:
        """Real tensors have the first shape. A picture whose header leaves its size open waits with them."""
        picture = queued.picture if len(self._queues) > 1 and queued.job.stage == "fused" else None
        size = picture.size if picture else None
        return self._workspace.shape_for(*size) if size else 0

    def _take(self, queue: deque[tuple[int, QueuedJob]]) -> list[QueuedJob]:
        most = self._workspace.batch_size_for(len(queue))
        batch = [queue.popleft()[1]]
        while len(batch) < most and queue[0][1].job.stage == batch[0].job.stage:
            batch.append(queue.popleft()[1])
        self.waiting -= len(batch)
        return batch

    def _is_light(self, queue: deque[tuple[int, QueuedJob]]) -> bool:
        """Under half a batch. A large picture counts for more, since it takes longer to decode."""
        if 2 * len(queue) >= self._slots:
            return False
        return 2 * sum([queued.pixel_count for _, queued in queue]) < self._slots * self._network_pixels
