"""Signs that Triton's workers have died or hung."""

import math
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from boxwright.progress import is_reporting
from boxwright_client.errors import BoxwrightError

# An idle worker polls its queues with well under this share of a core.
_IDLE_CORE_SHARE = 0.05
_STOPPED_LIMIT_S = 3
_GONE = frozenset({psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD})


class WorkerWatch:
    """A worker that hangs in a batch or poisons its CUDA context ends itself, and so shows here too."""

    def __init__(self, find_living: Callable[[], list[psutil.Process]] = list, expected: int = 0) -> None:
        self._find_living = find_living
        self._expected = expected
        self._ran_at: dict[psutil.Process, float] = {}

    def check(self) -> None:
        now = time.monotonic()
        statuses = {worker: _status(worker) for worker in self._ran_at}
        if len(statuses) < self._expected or _GONE.intersection(statuses.values()):
            # Count again before alarm: loading the same version anew replaces its workers.
            self._ran_at = dict.fromkeys(self._find_living(), now)
            if len(self._ran_at) < self._expected:
                raise BoxwrightError("a worker died")
            return
        for worker, status in statuses.items():
            if status != psutil.STATUS_STOPPED:
                self._ran_at[worker] = now
            elif now - self._ran_at[worker] > _STOPPED_LIMIT_S:
                raise BoxwrightError(f"worker {worker.pid} has stopped")


class HangWatch:
    """Tells a load that hangs from a slow one, whose processes use the CPU, or report a build or a wait."""

    def __init__(self, timeout_s: float) -> None:
        self.verdict = f"loading did nothing for {timeout_s:g} s"
        self._timeout_s = timeout_s
        self._restart({})

    def has_hung(self, processes: Iterable[psutil.Process]) -> bool:
        cpu_s = {}
        wants_cpu = False
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                cpu_s[process] = sum(process.cpu_times()[:4])
                wants_cpu |= process.status() == psutil.STATUS_RUNNING
        self._wanted_cpu.append(wants_cpu)
        # A process that has just appeared is progress too.
        work_s = (used - self._cpu_s.get(process, -math.inf) for process, used in cpu_s.items())
        if any(work > _IDLE_CORE_SHARE * self._timeout_s for work in work_s) or self._is_reported(cpu_s):
            self._restart(cpu_s)
        if time.monotonic() - self._busy_at <= self._timeout_s:
            return False
        # On a crowded machine a busy process gets little CPU, but is nearly always waiting for it.
        starved = 2 * sum(self._wanted_cpu) > len(self._wanted_cpu)
        self._restart(cpu_s)
        return not starved

    def _is_reported(self, processes: Iterable[psutil.Process]) -> bool:
        """Asking reads all their open files, so it is left until they have been quiet for a while."""
        return time.monotonic() - self._busy_at > self._timeout_s / 10 and any(
            is_reporting(process.pid) and _status(process) != psutil.STATUS_STOPPED for process in processes
        )

    def _restart(self, cpu_s: dict[psutil.Process, float]) -> None:
        self._busy_at = time.monotonic()
        self._cpu_s = cpu_s
        self._wanted_cpu: list[bool] = []


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """A worker may leave its loading to a process that it starts."""
    found: set[psutil.Process] = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update([process], process.children(recursive=True))
    return found


def brief(triton_error: str) -> str:
    """One line, without the traceback that Triton appends to a Python error."""
    first = re.split(r"\n|\\n", triton_error)[0]
    return re.sub(r"(version \d+ is at UNAVAILABLE state: )?Internal: (BoxwrightError: )?", "", first)


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    return psutil.STATUS_DEAD
