"""Signs that Triton's workers have died or hung."""

import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

# An idle worker polls its queues with well under this share of a core.
_IDLE_CORE_SHARE = 0.05
_STOPPED_LIMIT_S = 3


class WorkerWatch:
    """A worker that hangs in a batch or poisons its CUDA context ends itself, and so shows here too."""

    def __init__(self, workers: list[psutil.Process], expected: int) -> None:
        self._workers = workers
        self._expected = expected
        self._ran_at = dict.fromkeys(workers, time.monotonic())

    def fault(self) -> str | None:
        if len(self._workers) < self._expected:
            return "a worker died as it started"
        for worker in self._workers:
            status = _status(worker)
            if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                return f"worker {worker.pid} died"
            if status != psutil.STATUS_STOPPED:
                self._ran_at[worker] = time.monotonic()
            elif time.monotonic() - self._ran_at[worker] > _STOPPED_LIMIT_S:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
                return f"worker {worker.pid} had stopped"
        return None


class HangWatch:
    """Tells a load that hangs from one that is slow, by whether its processes use the CPU."""

    def __init__(self, timeout_s: float) -> None:
        self.verdict = f"loading did nothing for {timeout_s:g} s"
        self._timeout_s = timeout_s
        self._busy_at = time.monotonic()
        self._cpu_s: dict[psutil.Process, float] = {}

    def has_hung(self, processes: Iterable[psutil.Process]) -> bool:
        cpu_s = {}
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                cpu_s[process] = sum(process.cpu_times()[:4])
        # A process that has just appeared is progress too.
        work_s = (used - self._cpu_s.get(process, -math.inf) for process, used in cpu_s.items())
        if any(work > _IDLE_CORE_SHARE * self._timeout_s for work in work_s):
            self._busy_at, self._cpu_s = time.monotonic(), cpu_s
        return time.monotonic() - self._busy_at > self._timeout_s


def brief(triton_error: str) -> str:
    """One line, without the traceback that Triton appends to a Python error."""
    first = re.split(r"\n|\\n", triton_error)[0]
    return re.sub(r"(version \d+ is at UNAVAILABLE state: )?Internal: (BoxwrightError: )?", "", first)


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    return psutil.STATUS_DEAD
