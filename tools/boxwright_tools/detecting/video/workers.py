"""One worker in this process, or several in their own: one core gets through only so many frames."""

import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from boxwright_client import BoxwrightError, Client
from boxwright_tools.detecting.records import RunSettings
from boxwright_tools.detecting.video.messages import Command, Drop, Report, SourceEnded, Stop, Watch
from boxwright_tools.detecting.video.worker import IDLE_S, Worker

Connect = Callable[[], Client]

# A file, or a source that is drawn, can keep a process busy by itself.
_CAMERAS_IN_A_PROCESS = 8


def usual_processes() -> int:
    """Half of the cores, since the server often has the rest."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // 2)


class OwnWorker:
    def __init__(self, client: Client, job: RunSettings) -> None:
        self._worker = Worker(client, job)

    def tell(self, command: Watch | Drop) -> None:
        self._worker.obey(command)

    def reports(self) -> Iterator[Report]:
        yield from self._worker.step()

    def stop(self) -> Iterator[Report]:
        """The last reports."""
        try:
            self._worker.close()
        finally:
            yield from self._worker.step()


class WorkerProcesses:
    """They start as they are needed. A name stays with its process, which holds its tracks and counts."""

    def __init__(self, connect: Connect, job: RunSettings, most: int) -> None:
        self._connect, self._job, self._most = connect, job, most
        self._processes: dict[Connection, BaseProcess] = {}
        self._homes: dict[str, Connection] = {}
        self._loads: dict[str, int] = {}  # of the sources under way

    def tell(self, command: Watch | Drop) -> None:
        if isinstance(command, Drop):
            name = command.name
            self._loads.pop(name, None)
        else:
            name, is_live = command.camera.source.name, command.camera.source.kind == "live"
            if name not in self._homes:
                self._homes[name] = self._least_busy()
            self._loads[name] = 1 if is_live and not self._job.draws else _CAMERAS_IN_A_PROCESS
        _send(self._homes[name], command)

    def reports(self) -> Iterator[Report]:
        for pipe in cast(list[Connection], wait(list(self._processes), IDLE_S)):
            for report in self._receive(pipe):
                if isinstance(report, SourceEnded):
                    self._loads.pop(report.source.name, None)
                yield report

    def stop(self) -> Iterator[Report]:
        """The last reports. One worker's failure does not keep the others from closing their files."""
        failure = None
        for pipe in self._processes:
            _send(pipe, Stop())
        while self._processes:
            try:
                yield from self.reports()
            except BoxwrightError as error:
                failure = failure or error
        if failure:
            raise failure

    def _least_busy(self) -> Connection:
        loads = Counter(dict.fromkeys(self._processes, 0))
        for name, load in self._loads.items():
            loads[self._homes[name]] += load
        if loads and (min(loads.values()) < _CAMERAS_IN_A_PROCESS or len(loads) >= self._most):
            return min(loads, key=loads.__getitem__)
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, self._connect, self._job), daemon=True)
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    def _receive(self, pipe: Connection) -> list[Report]:
        try:
            message: list[Report] | BoxwrightError = pipe.recv()
        except (EOFError, ConnectionError):
            process = self._processes.pop(pipe)
            pipe.close()
            process.join()
            if process.exitcode:
                raise BoxwrightError(f"a worker process ended with status {process.exitcode}") from None
            return []
        if isinstance(message, BoxwrightError):
            raise message
        return message


def _send(pipe: Connection, message: Command | list[Report] | BoxwrightError) -> None:
    with suppress(ConnectionError):  # that the other end is gone shows on reading
        pipe.send(message)


def _work(pipe: Connection, connect: Connect, job: RunSettings) -> None:
    # A terminal or a service manager signals the whole group, and the command decides when this ends.
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    try:
        with connect() as client:
            worker = Worker(client, job)
            try:
                _obey_until_stopped(pipe, worker)
            finally:
                try:
                    worker.close()
                finally:
                    _send(pipe, worker.step())
    except BoxwrightError as error:
        _send(pipe, error)


def _obey_until_stopped(pipe: Connection, worker: Worker) -> None:
    while not worker.has_stopped:
        if not pipe.poll():
            if reports := worker.step():
                _send(pipe, reports)
            continue
        try:
            command = pipe.recv()
        except (EOFError, ConnectionError):
            return
        worker.obey(command)
