"""Decodes the files that only the CPU can read, on all the cores, before they join a batch."""

import time
from collections import deque
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

from boxwright.heap import RELEASE_INTERVAL_S
from boxwright.manifest import Serving
from boxwright.pictures import Picture, decode_or_refuse
from boxwright.refusal import RefusalError
from boxwright.runner.batcher import LARGE_PIXELS, QueuedJob
from boxwright.runner.decoder_processes import DecoderProcesses
from boxwright.sizing import cores
from boxwright.usage import Usage

# Large files leave some of the cores to small ones.
_LARGE_SHARE = 0.75
# Decoded pictures that wait for the network or are in it. Decoding further ahead would only take memory.
_SMALL_BUDGET_SHARE, _LARGE_BUDGET_SHARE = 1, 2

# The job with its decoded picture, or with what went wrong.
Decoded = tuple[QueuedJob, BaseException | None]
_Attempt = tuple[Picture | RefusalError, float]


def needs_decoding_ahead(queued: QueuedJob) -> bool:
    """A tiled picture has a lane to itself, which decodes it."""
    shared = queued.job.picture
    return bool(
        shared and not (shared.is_plain_jpeg or shared.frame_shape or queued.job.parameters.tile_size)
    )


class _Pool:
    """Threads for files of one class of size. A file starts when one is free, and its pixels have room."""

    def __init__(self, threads: int, budget_bytes: int) -> None:
        self.waiting: deque[QueuedJob] = deque()
        self.started_at: dict[bytes, float] = {}  # of the files being decoded
        self.held: dict[bytes, int] = {}  # the bytes of each, until its job is done
        self.executor = ThreadPoolExecutor(threads)
        # One more for each thread, so that it need not wait for the event loop between files.
        self._most_started, self._budget_bytes = 2 * threads, budget_bytes

    def take_next(self) -> QueuedJob | None:
        if not self.waiting or len(self.started_at) >= self._most_started:
            return None
        nbytes = 3 * self.waiting[0].pixel_count
        if self.held and sum(self.held.values()) + nbytes > self._budget_bytes:
            return None
        queued = self.waiting.popleft()
        self.held[queued.job.token], self.started_at[queued.job.token] = nbytes, time.monotonic()
        return queued


class FileDecoders:
    """For the event loop's thread alone. Small files never wait behind large ones."""

    def __init__(self, serving: Serving, usage: Usage, wake: Callable[[], object]) -> None:
        """`wake` is called from another thread when a file has been decoded."""
        budget = serving.limits.decode_budget_bytes
        self._small = _Pool(cores(), _SMALL_BUDGET_SHARE * budget)
        self._large = _Pool(max(1, int(_LARGE_SHARE * cores())), _LARGE_BUDGET_SHARE * budget)
        self._pools = (self._small, self._large)
        self._finished: SimpleQueue[tuple[QueuedJob, Future[_Attempt]]] = SimpleQueue()
        self._usage, self._wake = usage, wake
        # On the CPU, the network takes far longer than any wait for Python's lock.
        self._processes = (
            DecoderProcesses(serving.limits.max_batch_seconds) if serving.device == "gpu" else None
        )
        self._worked_at = time.monotonic()
        self.has_work = False  # including pictures whose jobs are not yet done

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
        decoded = [self._outcome(*self._finished.get()) for _ in range(self._finished.qsize())]
        self._fill_pools()
        return decoded

    def release(self, done: Iterable[QueuedJob]) -> None:
        for queued in done:
            self._pool_of(queued).held.pop(queued.job.token, None)
        self._fill_pools()

    def keep_house(self) -> None:
        if self._processes and not self.has_work and time.monotonic() - self._worked_at > RELEASE_INTERVAL_S:
            self._processes.end_idle()

    def oldest_start(self) -> float:
        return min([time.monotonic(), *self._small.started_at.values(), *self._large.started_at.values()])

    def _pool_of(self, queued: QueuedJob) -> _Pool:
        return self._large if queued.pixel_count > LARGE_PIXELS else self._small

    def _fill_pools(self) -> None:
        for pool in self._pools:
            while queued := pool.take_next():
                self._start(pool, queued)
        self.has_work = any(pool.held for pool in self._pools)

    def _start(self, pool: _Pool, queued: QueuedJob) -> None:
        def finished(future: Future[_Attempt]) -> None:
            self._finished.put((queued, future))
            self._wake()

        pool.executor.submit(self._decode, queued, pool is self._small).add_done_callback(finished)

    def _outcome(self, queued: QueuedJob, future: Future[_Attempt]) -> Decoded:
        del self._pool_of(queued).started_at[queued.job.token]
        if error := future.exception():
            return queued, error
        picture, seconds = future.result()
        self._usage.spend("decode", seconds)
        if self._processes:
            self._usage.count("decoder_fallbacks", 1)
        return (
            (queued, picture) if isinstance(picture, RefusalError) else (queued._replace(frame=picture), None)
        )

    def _decode(self, queued: QueuedJob, is_small: bool) -> _Attempt:
        """On a pool's thread."""
        began, picture = time.monotonic(), queued.picture()
        assert picture is not None
        pixels = (
            self._processes.decode(picture, keep_process=is_small)
            if self._processes
            else decode_or_refuse(picture)
        )
        decoded = pixels if isinstance(pixels, RefusalError) else Picture(pixels, picture.pixel_count)
        return decoded, time.monotonic() - began
