"""Tells whether a process has died, been stopped, or hung."""

import math
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from boxwright.progress import is_reporting
from boxwright_client.errors import BoxwrightError

# A profiler or a debugger may stop a process for a moment.
_STOPPED_LIMIT_S = 3
# An idle worker polls its queues with well under this share of a core.
_IDLE_CORE_SHARE = 0.05
_GONE = frozenset({psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD})


class StoppedWatch:
    """Notices a process that stays stopped, as by SIGSTOP. It keeps its ports open, and answers nothing."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._stopped_at: float | None = None

    def is_overdue(self) -> bool:
        """Whether it has been stopped for too long. Call it several times a second."""
        if _status(self._process) != psutil.STATUS_STOPPED:
            self._stopped_at = None
            return False
        self._stopped_at = self._stopped_at or time.monotonic()
        return time.monotonic() - self._stopped_at > _STOPPED_LIMIT_S

    def resume(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.resume()


def describe_exit(status: int) -> str:
    """How a process ended, in words. `status` is its `returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), "unnamed")
    hint = ", which Linux sends when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({name}){hint}"


class WorkerWatch:
    """Notices a worker that has died or been stopped. One that hangs in a batch ends itself."""

    def __init__(self, find_living: Callable[[], list[psutil.Process]] = list, expected: int = 0) -> None:
        self._find_living = find_living
        self._expected = expected
        self._workers: dict[psutil.Process, StoppedWatch] = {}

    def check(self) -> None:
        if len(self._workers) < self._expected or _GONE.intersection(map(_status, self._workers)):
            # Count them again before raising, because loading the same version anew replaces its workers.
            self._workers = {worker: StoppedWatch(worker) for worker in self._find_living()}
            if len(self._workers) < self._expected:
                raise BoxwrightError("a worker died")
        for worker, stopped in self._workers.items():
            if stopped.is_overdue():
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
        """Whether one of them reports slow work. Asking is costly, so only quiet ones are asked."""
        return time.monotonic() - self._busy_at > self._timeout_s / 10 and any(
            is_reporting(process.pid) and _status(process) != psutil.STATUS_STOPPED for process in processes
        )

    def _restart(self, cpu_s: dict[psutil.Process, float]) -> None:
        self._busy_at = time.monotonic()
        self._cpu_s = cpu_s
        self._wanted_cpu: list[bool] = []


def with_descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    """These processes and all that they have started, since a worker may leave its loading to a child."""
    found: set[psutil.Process] = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update([process], process.children(recursive=True))
    return found


def _status(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    return psutil.STATUS_DEAD
