"""What a command and a server do with the cores: pinning, CPU time by process, and profiles."""

import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_ROLES = {
    "runner": r"boxwright\.runner ",
    "video-front": r"backend_stub .*_video",
    "fronts": "backend_stub ",
    "triton": r"^\S*tritonserver ",
    "detect": r"^\S+ -m boxwright_tools detect ",
    "watch": r"^\S+ -m boxwright_tools watch ",
}
_PROFILE_S = 4
_PROFILED_ROLES = ("detect", "watch", "worker", "video-front", "runner")


@contextmanager
def pinned(cores: Collection[int]) -> Iterator[None]:
    """The processes and threads that are started within it stay on these cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def family_of(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


class CpuMeter:
    """Of a process and its descendants, from when it is made."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._started, self._before = time.monotonic(), self._seconds()

    def cores(self) -> dict[psutil.Process, float]:
        elapsed_s = time.monotonic() - self._started
        return {
            each: (spent - self._before.get(each, 0)) / elapsed_s for each, spent in self._seconds().items()
        }

    def _seconds(self) -> dict[psutil.Process, float]:
        seconds = {}
        for process in family_of(self._pid):
            with suppress(psutil.NoSuchProcess):
                seconds[process] = sum(process.cpu_times()[:4])  # with children that have ended
        return seconds


def cores_by_role(cores: Mapping[psutil.Process, float]) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for process, used in cores.items():
        totals[_role(process)] += used
    return {role: round(used, 2) for role, used in totals.items()}


def profile(py_spy: Path, cores: Mapping[psutil.Process, float], folder: Path) -> None:
    """Samples the busiest process of each role, all at once, into files of folded stacks."""
    busiest = {_role(process): process for process in sorted(cores, key=cores.__getitem__)}
    record = [str(py_spy), "record", "--nonblocking", "--threads", "--format=raw", f"--duration={_PROFILE_S}"]

    def sample(role: str, holding_lock: bool) -> None:
        name = folder / f"profile-{role}{'-gil' * holding_lock}"
        command = [
            *record,
            *["--gil"] * holding_lock,
            f"--pid={busiest[role].pid}",
            f"--output={name}.folded",
        ]
        with Path(f"{name}.log").open("w") as log, suppress(subprocess.TimeoutExpired):
            subprocess.run(command, stdout=log, stderr=log, timeout=2 * _PROFILE_S, check=False)

    wanted = [
        (role, holding_lock) for role in _PROFILED_ROLES if role in busiest for holding_lock in (False, True)
    ]
    with ThreadPoolExecutor(len(wanted)) as pool:
        list(pool.map(sample, *zip(*wanted, strict=True)))


def _role(process: psutil.Process) -> str:
    with suppress(psutil.NoSuchProcess):
        if any(_role_by_command(parent) in ("detect", "watch") for parent in process.parents()):
            return "worker"
    return _role_by_command(process)


def _role_by_command(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return next((role for role, pattern in _ROLES.items() if re.search(pattern, command)), "other")
    return "other"
