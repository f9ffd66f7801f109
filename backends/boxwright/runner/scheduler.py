"""Deals batches out to a runner's lanes, and passes on what they finish."""

import sys
import time
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future

from boxwright.cpu.text_encoder import TextEncoder
from boxwright.heap import Heap
from boxwright.refusal import RefusalError
from boxwright.runner.batcher import Batcher, QueuedJob
from boxwright.runner.decode_ahead import FileDecoders, needs_decoding_ahead
from boxwright.runner.encode_ahead import PromptQueue
from boxwright.runner.lane import Lane
from boxwright.runner.messages import Lost, Outcome, Refused
from boxwright.runner.result_store import ResultStore
from boxwright.runner.sockets import BusyWait
from boxwright.sizing import LIGHT_LANES
from boxwright.usage import Count, Usage
from boxwright.workspace import Workspace

_WARNINGS: dict[Count, str] = {
    "decoder_failures": "the GPU's JPEG engines failed on a batch, which the next best decoder took",
    "non_finite_images": "the network gave NaN or infinite values, so objects may be missed; try fp32",
}


class Scheduler:
    """For the event loop's thread alone, apart from `add_lane` and `refit_lanes`.

    It raises only if the device is lost.
    """

    def __init__(
        self, model: str, first: Workspace, wake: Callable[[], object], encoder: TextEncoder | None = None
    ) -> None:
        self.results = ResultStore(first.serving.limits.lease_seconds)
        self.pinned = first.pinned
        self.heap = Heap()
        self.seconds_a_picture = 0.0  # in the last batch that was not a lone job
        self._model, self._wake = model, wake
        self._batcher = Batcher(first)
        self._lanes: list[Lane] = []
        self._shapes_running: dict[Lane, int] = {}
        self._refit: tuple[Lane, Future[None]] | None = None  # the lane whose turn it is
        self._release_is_due = self._lone_went_last = False
        self._busy_wait = BusyWait()  # for the next picture of a client that sends one after another
        self._usage = Usage()
        self._decoders = FileDecoders(first.serving, self._usage)
        self._prompts = PromptQueue(encoder, wake) if encoder else None
        self._warnings = dict(_WARNINGS)
        self.add_lane(first)

    @property
    def is_decoding_files(self) -> bool:
        return self._decoders.has_work

    def add_lane(self, workspace: Workspace) -> None:
        """The last to be added is the first to get work."""
        self._lanes = [Lane(workspace, self._wake), *self._lanes]

    def refit_lanes(self) -> None:
        """Refits each lane between two of its batches, while the others serve. It waits, and may raise."""
        for lane in self._lanes:
            done: Future[None] = Future()
            self._refit = lane, done
            self._wake()
            done.result()

    def submit(self, jobs: Sequence[QueuedJob]) -> None:
        self._busy_wait.end()
        self.results.expect([queued.job.token for queued in jobs])
        self._queue(filter(None, map(self._prompts.ready_or_hold, jobs)) if self._prompts else jobs)

    def cancel(self, tokens: Container[bytes]) -> None:
        removed = self._batcher.remove(tokens) + self._decoders.remove(tokens)
        removed += self._prompts.remove(tokens) if self._prompts else []
        self._settle(removed, [Lost("cancelled")] * len(removed))
        for lane in self._lanes:
            if lane.has_lone_job and lane.batch[0].job.token in tokens:
                lane.stop_tiling()

    def advance(self, fill_lanes: bool = False) -> bool:
        """Finish what is done, and start a batch if one is due. Whether to call again without waiting."""
        for lane in self._lanes:
            if lane.is_busy and lane.is_done():
                self._finish(lane)
        if self._prompts and self._prompts.waiting:
            self._pass_on(self._prompts.take_finished(), "encoding a prompt")
        if self._decoders.has_work:
            self._pass_on(self._decoders.advance(), "decoding a file")
        if self._refit and not self._refit[0].is_busy:
            (lane, done), self._refit = self._refit, None
            lane.refit(done)
        if self._release_is_due and self._start_a_release():
            return True
        if self._batcher.lone and self._start_a_lone_job():
            return True
        while self._batcher.waiting and self._start_a_batch():
            if not fill_lanes:
                return True
        return any(lane.is_polled for lane in self._lanes) or self._busy_wait.is_on()

    def keep_house(self) -> None:
        self.results.expire()
        self._decoders.keep_house()
        # One lane at a time, since each is out of service meanwhile.
        is_releasing = any(lane.is_busy and not lane.batch for lane in self._lanes)
        self._release_is_due = not is_releasing and any(lane.is_due_a_release() for lane in self._lanes)

    def busy_seconds(self) -> float:
        now = time.monotonic()
        return now - min([now, *(lane.progressed_at for lane in self._lanes if lane.is_busy)])

    def take_usage(self) -> Usage:
        usage = self._usage.move_to(Usage())
        for name in [name for name in self._warnings if usage.counts.get(name)]:
            self._log(f"{self._warnings.pop(name)}. From now on only boxwright_{name}_total shows this")
        return usage

    def _queue(self, jobs: Iterable[QueuedJob]) -> None:
        for queued in jobs:
            (self._decoders if needs_decoding_ahead(queued) else self._batcher).add(queued)

    def _pass_on(self, prepared: Iterable[tuple[QueuedJob, BaseException | None]], doing: str) -> None:
        """Each job comes from a step before the batches, with what went wrong there."""
        for queued, error in prepared:
            if error is None:
                self._queue([queued])
            elif isinstance(error, RefusalError):
                self._settle([queued], [Refused(error.cause, str(error))])
            else:
                self._log(f"{doing} failed:\n{''.join(traceback.format_exception(error))}")
                self._settle([queued], [Lost("failed")])

    def _start_a_batch(self) -> bool:
        free = next((lane for lane in self._lanes if not lane.is_busy), None)
        if free is None:
            return False
        # While the other lanes are being opened, the first takes whatever comes.
        takes_any = free.workspace.takes_light_batches or free is self._lanes[0]
        if batch := self._batcher.next_batch(lambda shape: takes_any or self._is_crowded_out(shape)):
            self._shapes_running[free], jobs = batch
            free.start(jobs)
            self._lone_went_last = False
        return bool(batch)

    def _is_crowded_out(self, shape: int) -> bool:
        """Whether other shapes hold the lanes for light batches. Each shape may have that many at once."""
        running = list(self._shapes_running.values())
        return running.count(shape) < min(len(running), LIGHT_LANES)

    def _start_a_lone_job(self) -> bool:
        """Such jobs get at most half of the lanes. On the last free lane, they take turns with others."""
        free = [lane for lane in self._lanes if not lane.is_busy]
        has_its_share = sum([lane.has_lone_job for lane in self._lanes]) >= max(1, len(self._lanes) // 2)
        if not free or has_its_share or (len(free) == 1 and self._lone_went_last and self._batcher.waiting):
            return False
        free[-1].start([self._batcher.lone.popleft()])
        self._lone_went_last = True
        return True

    def _start_a_release(self) -> bool:
        for lane in self._lanes:
            if not lane.is_busy and lane.is_due_a_release():
                lane.release_spare_memory(self.heap)
                self._release_is_due = False
                return True
        return False

    def _finish(self, lane: Lane) -> None:
        if lane.batch and not lane.has_lone_job:
            self.seconds_a_picture = (time.monotonic() - lane.started_at) / len(lane.batch)
        batch, lane.batch = lane.batch, ()
        self._shapes_running.pop(lane, None)
        # Polling would keep Python's lock from a lane's thread.
        is_last = not (self._batcher.waiting or self._decoders.has_work)
        if lane.is_polled and is_last and sum([each.is_busy for each in self._lanes]) == 1:
            self._busy_wait.begin()
        try:
            outcomes: Sequence[Outcome] = lane.finish()
        except Exception:
            if not (batch and lane.workspace.is_usable()):
                raise
            self._log(f"a batch failed:\n{traceback.format_exc()}")
            outcomes = [Lost("failed")] * len(batch)
        self._settle(batch, outcomes)
        lane.workspace.take_usage(self._usage)

    def _settle(self, batch: Sequence[QueuedJob], outcomes: Sequence[Outcome]) -> None:
        for job, memory, _ in batch:
            if memory and job.picture:
                memory.release(job.picture)
        if self._decoders.has_work:
            self._decoders.release(batch)
        self.results.finish([queued.job.token for queued in batch], outcomes)

    def _log(self, text: str) -> None:
        print(f"boxwright: {self._model}: {text}", file=sys.stderr, flush=True)
