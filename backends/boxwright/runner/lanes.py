"""A runner's lanes: threads that each take one batch at a time from decoding to its results."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from boxwright.heap import RELEASE_INTERVAL_S, release_freed_memory
from boxwright.pipeline import Pipeline
from boxwright.runner.batcher import Batcher, Task
from boxwright.runner.messages import Lost, Outcome
from boxwright.runner.results import Results
from boxwright.runner.stages import run_jobs
from boxwright.usage import Count, Usage
from boxwright.workspace import Workspace

_IDLE_CHECK_S = 2
_WARNINGS: dict[Count, str] = {
    "decoder_failures": "the GPU's JPEG engines failed on a batch, which was decoded on the CPU instead",
    "non_finite_images": "the network gave NaN or infinite values, so objects may be missed; try fp32",
}


class Lanes:
    def __init__(self, model: str, first: Workspace) -> None:
        recipe = first.detector.recipe
        self.batcher = Batcher(first.slots, recipe.height * recipe.width)
        self.pinned = first.pinned
        self._model = model
        self.results = Results(first.serving.limits.lease_seconds)
        self._busy_since: dict[Workspace, float] = {}
        self._usage, self._usage_lock = Usage(), threading.Lock()
        self._warnings = dict(_WARNINGS)
        # Releasing memory takes a lane out of service for a moment, so they do it one at a time.
        self._releasing = threading.Lock()
        self.add(first)

    def add(self, workspace: Workspace) -> None:
        pipeline = Pipeline(workspace)
        pipeline.warm_up()
        threading.Thread(target=self._work_or_exit, args=(pipeline,), daemon=True).start()

    def busy_seconds(self) -> float:
        now = time.monotonic()
        return now - min([now, *self._busy_since.values()])

    def take_usage(self) -> Usage:
        with self._usage_lock:
            usage = self._usage.move_to(Usage())
        for name in [name for name in self._warnings if usage.counts.get(name)]:
            self._log(f"{self._warnings.pop(name)}. From now on only boxwright_{name}_total shows this")
        return usage

    def _work_or_exit(self, pipeline: Pipeline) -> None:
        try:
            self._work(pipeline)
        except BaseException:
            self._log(f"its runner cannot go on:\n{traceback.format_exc()}")
            os._exit(1)

    def _work(self, pipeline: Pipeline) -> None:
        workspace, released_at = pipeline.workspace, time.monotonic()
        while True:
            if tasks := self.batcher.next_batch(_IDLE_CHECK_S):
                self._serve(pipeline, tasks)
                del tasks  # they hold their front's memory
            if time.monotonic() - released_at > RELEASE_INTERVAL_S and self._releasing.acquire(
                blocking=False
            ):
                workspace.release_spare_memory()
                release_freed_memory()
                released_at = time.monotonic()
                self._releasing.release()

    def _serve(self, pipeline: Pipeline, tasks: Sequence[Task]) -> None:
        workspace = pipeline.workspace
        self._busy_since[workspace] = time.monotonic()
        outcomes = self._run(pipeline, tasks)
        del self._busy_since[workspace]
        for job, memory in tasks:
            if memory and job.picture:
                memory.release(job.picture)
        self.results.finish([job.token for job, _ in tasks], outcomes)
        with self._usage_lock:
            workspace.take_usage(self._usage)
        self.batcher.finish()

    def _run(self, pipeline: Pipeline, tasks: Sequence[Task]) -> Sequence[Outcome]:
        try:
            pictures = [memory.read(job.picture) for job, memory in tasks if memory and job.picture]
            return run_jobs(pipeline, [job for job, _ in tasks], pictures)
        except Exception:
            if not pipeline.workspace.is_usable():
                raise
            self._log(f"a batch failed:\n{traceback.format_exc()}")
            return [Lost("failed")] * len(tasks)

    def _log(self, text: str) -> None:
        print(f"boxwright: {self._model}: {text}", file=sys.stderr, flush=True)
