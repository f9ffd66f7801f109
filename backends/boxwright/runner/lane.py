"""One lane of a runner: a workspace that takes one batch at a time from decoding to its results."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from boxwright.heap import RELEASE_INTERVAL_S, Heap
from boxwright.pipeline.detection import Pipeline
from boxwright.runner import stages
from boxwright.runner.batcher import QueuedJob
from boxwright.runner.messages import Outcome
from boxwright.sizing import warms_up
from boxwright.workspace import Workspace

Finish = Callable[[], Sequence[Outcome]]


class Lane:
    """No call here waits. Work that would, such as decoding on the CPU, goes to the lane's own thread.

    Threads that take turns at Python's lock lose more than they gain on a batch that only queues GPU work.
    """

    def __init__(self, workspace: Workspace, wake: Callable[[], object]) -> None:
        """`wake` is called from the lane's thread when that has finished."""
        self.workspace = workspace
        self.batch: Sequence[QueuedJob] = ()
        self.started_at = self._released_at = time.monotonic()
        self.is_busy = False
        self.is_polled = False  # the GPU has the batch, and nothing will say when it is done
        self._pipeline = Pipeline(workspace)
        if warms_up(workspace.serving):
            self._pipeline.warm_up()
        self._thread = ThreadPoolExecutor(1)
        self._wake = wake
        self._is_done: Callable[[], bool] = bool
        self._finish: Finish = tuple

    def start(self, batch: Sequence[QueuedJob]) -> None:
        self._begin(batch)
        self._pipeline.is_cancelled = False
        jobs = [queued.job for queued in batch]
        pictures = [queued.picture for queued in batch if queued.picture]
        if jobs[0].stage == "fused" and not self.has_lone_job and self.workspace.only_queues(pictures):
            self._on_device(partial(stages.start_whole, self._pipeline, jobs, pictures))
        else:
            self._in_thread(partial(stages.run_jobs, self._pipeline, jobs, pictures))

    @property
    def has_lone_job(self) -> bool:
        return bool(self.batch and self.batch[0].runs_alone)

    def stop_tiling(self) -> None:
        self._pipeline.is_cancelled = True

    @property
    def progressed_at(self) -> float:
        return max(self.started_at, self._pipeline.last_pass_at)

    def is_due_a_release(self) -> bool:
        return time.monotonic() - self._released_at > RELEASE_INTERVAL_S

    def release_spare_memory(self, heap: Heap) -> None:
        """Keeps the lane busy, as a batch of no jobs."""

        def release() -> Sequence[Outcome]:
            self.workspace.release_spare_memory()
            heap.release_if_grown()
            return ()

        self._begin(())
        self._released_at = self.started_at
        self._in_thread(release)

    def refit(self, done: Future[None]) -> None:
        """Keeps the lane busy, as a batch of no jobs. If that fails, the lane stays as it was."""

        def refit() -> Sequence[Outcome]:
            try:
                self.workspace.refit()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            return ()

        self._begin(())
        self._in_thread(refit)

    def is_done(self) -> bool:
        is_done = self._is_done()
        if is_done and self.is_polled and self.workspace.damaged():  # so finishing needs the CPU's decoder
            self.is_polled = False
            self._in_thread(self._finish)
            return False
        if is_done and self.is_polled and self._pipeline.has_passes_left:
            self._on_device(self._next_pass)
            return False
        return is_done

    def finish(self) -> Sequence[Outcome]:
        """An outcome for each of `batch`, or the batch's error. Either way the lane is then free."""
        finish, self._finish, self._is_done = self._finish, tuple, bool
        self.is_busy = self.is_polled = False
        return finish()

    def _begin(self, batch: Sequence[QueuedJob]) -> None:
        self.batch, self.started_at, self.is_busy = batch, time.monotonic(), True

    def _next_pass(self) -> Finish:
        self._pipeline.next_pass()
        return self._finish

    def _on_device(self, start: Callable[[], Finish]) -> None:
        try:
            self._finish, self._is_done, self.is_polled = start(), self.workspace.is_idle, True
        except Exception as error:
            failed: Future[Sequence[Outcome]] = Future()
            failed.set_exception(error)
            self._is_done, self._finish = failed.done, failed.result

    def _in_thread(self, work: Finish) -> None:
        future: Future[Sequence[Outcome]] = self._thread.submit(work)
        future.add_done_callback(lambda _: self._wake())
        self._is_done, self._finish = future.done, future.result
