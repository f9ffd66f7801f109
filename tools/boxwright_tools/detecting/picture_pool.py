"""Processes that draw and save pictures, which takes thirty times as long as a GPU takes to detect."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing import forkserver, resource_tracker
from multiprocessing.context import ForkServerContext, SpawnContext
from typing import TypeVar

from boxwright_client.errors import BoxwrightError

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

# Fewer than this for each process would be done before the processes had started.
_LEAST_JOBS = 32
_JOBS_A_MESSAGE = 8
_MESSAGES_AHEAD = 4  # for each process
_MOST_PROCESSES = 24  # one caller keeps no more busy


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def process_context(*modules: str) -> ForkServerContext | SpawnContext:
    """gRPC does not survive a fork of this process. Where it is safe, the workers share these imports."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", *modules])
    return context


def start_imports(*modules: str) -> None:
    """In the background, so that the first worker of `process_context` need not wait for them."""
    if not isinstance(process_context(*modules), ForkServerContext):
        return
    with suppress(OSError):  # the first worker will fail in the same way
        resource_tracker.ensure_running()  # first, since it unblocks signals
        # The new process inherits this, so Ctrl-C during its imports prints no traceback.
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def in_processes(
    work: Callable[[Job], Outcome], jobs: Iterable[Job], count: int, most_processes: int | None
) -> Generator[tuple[Job, Outcome], None, None]:
    """Each of about `count` jobs with its outcome, in order. Closing it waits for those under way."""
    # The rest of the cores are for this process and the server.
    processes = min(most_processes or min(3 * usable_cores() // 4, _MOST_PROCESSES), count // _LEAST_JOBS)
    if processes < 2:
        yield from ((job, work(job)) for job in jobs)
        return
    pool = ProcessPoolExecutor(processes, process_context(work.__module__), _set_up)
    pending: deque[tuple[list[Job], Future[list[Outcome]]]] = deque()
    waiting = iter(jobs)
    try:
        while (some := list(islice(waiting, _JOBS_A_MESSAGE))) or pending:
            if some:
                pending.append((some, pool.submit(_work_on, work, some)))
            if not some or len(pending) >= processes * _MESSAGES_AHEAD or pending[0][1].done():
                oldest, outcomes = pending.popleft()
                yield from zip(oldest, outcomes.result(), strict=True)
    except BrokenExecutor as error:
        raise BoxwrightError(
            "a process that saves pictures was killed, perhaps for lack of memory; try fewer with --processes"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _work_on(work: Callable[[Job], Outcome], jobs: Sequence[Job]) -> list[Outcome]:
    return list(map(work, jobs))


def _set_up() -> None:
    import cv2

    cv2.setNumThreads(1)
    # A terminal signals the whole group, and the parent decides when this ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Otherwise this would wait for ever for a command that has been killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
