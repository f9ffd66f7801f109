"""Decodes the files that only the CPU can read, on all the cores, before they join a batch."""

import math
import time
from collections import deque
from collections.abc import Container, Iterable

from boxwright.heap import RELEASE_INTERVAL_S
from boxwright.manifest import Serving
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.batcher import LARGE_PIXELS, QueuedJob
from boxwright.runner.decoder_processes import DecoderProcesses, Order
from boxwright.runner.shared_memory import Extent, find_room
from boxwright.sizing import cores
from boxwright.usage import Usage

# Of the cores. The rest of a request's path needs some, and large files leave some more to small ones.
_SMALL_SHARE, _LARGE_SHARE = 7 / 8, 3 / 4
# While other pictures are served. Large files fill the caches and the memory bus, which no priority prevents.
_YIELDING_SHARE, _YIELDS_FOR_S = 3 / 8, 1
_MOST_PROCESSES = 64
# Decoded pictures that wait for the network or are in it. Decoding further ahead would only take memory.
_SMALL_BUDGET_SHARE, _LARGE_BUDGET_SHARE = 1, 2

# The job with its decoded picture, or with what went wrong.
Decoded = tuple[QueuedJob, BaseException | None]


def needs_decoding_ahead(queued: QueuedJob) -> bool:
    """A tiled picture has a lane to itself, which decodes it."""
    picture = queued.picture
    is_cpu_file = picture and not picture.is_plain_jpeg and isinstance(picture.content, memoryview)
    return bool(is_cpu_file and not queued.job.parameters.tile_size)


class _Pool:
    """The files of one class of size, and their processes, which start with the first file."""

    def __init__(self, size: int, budget_share: int, serving: Serving, usage: Usage) -> None:
        self.waiting: deque[QueuedJob] = deque()
        self.started: dict[bytes, QueuedJob] = {}
        self.held: dict[bytes, Extent] = {}  # where each one's pixels are, until its job is done
        self.processes: DecoderProcesses | None = None
        self._size, self._serving, self._usage = min(size, _MOST_PROCESSES), serving, usage
        self._budget_bytes = budget_share * serving.limits.decode_budget_bytes

    def advance(self, most_at_once: float = math.inf) -> list[Decoded]:
        decoded: list[Decoded] = []
        try:
            while self.started and self.processes and (answer := self.processes.receive()):
                queued = self.started.pop(answer.token)
                self._usage.spend("decode", answer.seconds)
                self._usage.count("decoder_fallbacks", int(self._serving.device == "gpu"))
                if answer.refusal:
                    decoded.append((queued, RefusalError(*answer.refusal)))
                else:
                    pixels = self.processes.pixels(self.held[answer.token].start, answer.shape)
                    decoded.append((queued._replace(picture=Picture(pixels, queued.pixel_count)), None))
            # One more for each process, so that it need not wait for the event loop between files.
            most_at_once = min(most_at_once, 2 * self._size)
            while self.waiting and len(self.started) < most_at_once and (room := self._room_for_next()):
                self._start(self.waiting.popleft(), room)
        except OSError as error:
            decoded += [(queued, error) for queued in self.started.values()]
            self.started.clear()
            if self.processes:
                self.processes.close()
            self.processes = None
        return decoded

    def _room_for_next(self) -> Extent | None:
        """A file that is alone may have any size."""
        nbytes = 3 * self.waiting[0].pixel_count
        start = find_room(self.held.values(), nbytes)
        return (
            Extent(start, start + nbytes) if start + nbytes <= self._budget_bytes or not self.held else None
        )

    def _start(self, queued: QueuedJob, room: Extent) -> None:
        token, shared, picture = queued.job.token, queued.job.picture, queued.picture
        assert shared and picture and queued.memory
        self.started[token], self.held[token] = queued, room
        self.processes = self.processes or DecoderProcesses(
            self._size, self._serving.limits.max_batch_seconds
        )
        # An order must be short, and the coding may have any length.
        layout = picture.jpeg_layout and picture.jpeg_layout._replace(coding=(b"", b"", b""))
        order = Order(
            token, picture._replace(content=b"", jpeg_layout=layout), shared.start, shared.stop, room.start
        )
        self.processes.send(order, queued.memory.file)


class FileDecoders:
    """For the event loop's thread alone, which must poll it while it has work."""

    def __init__(self, serving: Serving, usage: Usage) -> None:
        # Small files never wait behind large ones.
        self._small = _Pool(math.ceil(_SMALL_SHARE * cores()), _SMALL_BUDGET_SHARE, serving, usage)
        self._large = _Pool(max(1, int(_LARGE_SHARE * cores())), _LARGE_BUDGET_SHARE, serving, usage)
        self._pools = (self._small, self._large)
        self.has_work = False  # including pictures whose jobs are not yet done
        self._worked_at: float | None = None
        self._most_while_yielding, self._yields_until = math.ceil(_YIELDING_SHARE * cores()), 0.0

    def add(self, queued: QueuedJob) -> None:
        self._pool_of(queued).waiting.append(queued)
        self.has_work, self._worked_at = True, time.monotonic()

    def remove(self, tokens: Container[bytes]) -> list[QueuedJob]:
        """Those of these jobs that have not started."""
        removed = [queued for pool in self._pools for queued in pool.waiting if queued.job.token in tokens]
        for pool in self._pools:
            pool.waiting = deque(queued for queued in pool.waiting if queued.job.token not in tokens)
        return removed

    def advance(self) -> list[Decoded]:
        """Gives what has been decoded, and starts what can start."""
        yields = time.monotonic() < self._yields_until
        return self._small.advance() + self._large.advance(self._most_while_yielding if yields else math.inf)

    def release(self, done: Iterable[QueuedJob]) -> None:
        """For all jobs that end while it has work, its own and others."""
        for queued in done:
            if self._pool_of(queued).held.pop(queued.job.token, None) is None:
                self._yields_until = time.monotonic() + _YIELDS_FOR_S
        self.has_work = any(pool.held or pool.waiting for pool in self._pools)

    def keep_house(self) -> None:
        if self._worked_at and not self.has_work and time.monotonic() - self._worked_at > RELEASE_INTERVAL_S:
            self._worked_at = None
            for pool in self._pools:
                if pool.processes:
                    pool.processes.release_memory()

    def _pool_of(self, queued: QueuedJob) -> _Pool:
        return self._large if queued.pixel_count > LARGE_PIXELS else self._small
