"""Shares cameras among worker processes, and replaces a worker that dies or hangs.

A source may be what kills its worker. So those that lose two are split in halves, each with a process of its
own, until the one at fault is alone. A camera then gets growing pauses, and a recording is given up.
"""

import multiprocessing
import pickle
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, Queue
from typing import Literal, NamedTuple

from boxwright_client.back_off import BackOff
from boxwright_client.errors import BoxwrightError
from boxwright_client.video import logins
from boxwright_client.video.camera_group import CameraGroup, SavedCamera
from boxwright_client.video.camera_record import CameraRecord
from boxwright_client.video.cameras import CameraPlan
from boxwright_client.video.news import Finished, Problem
from boxwright_client.video.worker import (
    Change,
    Command,
    Connect,
    Errand,
    FrameOutput,
    Remove,
    Report,
    RunErrand,
    Start,
    StreamOpener,
    Worker,
    work,
)

# With twice as many, their readers spend the process's time waiting for Python's lock.
CAMERAS_IN_A_PROCESS = 25
_POLL_S = 0.1
# A worker reports every second. It is taken to hang after this long: usually, when the run is ending, and
# while it starts or closes a video.
_PATIENCE_S, _LAST_PATIENCE_S, _STARTING_PATIENCE_S, _OUTPUT_PATIENCE_S = 10, 4, 60, 600
_SUSPECT_DEATHS = 2
_CALM_S = 3600  # a camera that has run for this long is no longer suspected
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 30  # from one start to the next
_UNREAD_REPORTS = 16


class WorkerReplaced(NamedTuple):
    reason: str
    names: list[str]  # of the cameras that carry on


class _WorkerProcess:
    """Threads do its reading and writing, so that a process that hangs in mid-message holds nothing up."""

    def __init__(self, connect: Connect, reports: "_Reports") -> None:
        self.silent_s, self.patience_s = 0.0, _STARTING_PATIENCE_S
        self.has_hung = False
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        (their_commands, self._commands), (self._reports, their_reports) = (
            context.Pipe(False),
            context.Pipe(False),
        )
        arguments = (their_commands, their_reports, connect, logins.current_ledger())
        self.process = context.Process(target=work, args=arguments, daemon=True)
        with their_commands, their_reports:
            self.process.start()
        self._sender = ThreadPoolExecutor(1)
        threading.Thread(target=self._read, args=(reports,), daemon=True).start()

    def obey(self, command: Command) -> None:
        self._sender.submit(self._commands.send_bytes, pickle.dumps(command))

    def dismiss(self) -> None:
        self._sender.submit(self._commands.close)

    def _read(self, reports: "_Reports") -> None:
        with self._reports, suppress(EOFError, OSError):
            while True:
                reports.put((self, self._reports.recv()))
        reports.put((self, None))


_Reports = Queue[tuple[_WorkerProcess, Report | None]]  # None once the process has ended


@dataclass
class _Assignment:
    plan: CameraPlan
    output: FrameOutput | None
    record: bytes
    objects: bytes = pickle.dumps(None)
    worker: _WorkerProcess | Worker | None = None  # None during a pause
    ending: Literal["removed", "stopped"] | None = None  # set once its worker has been told to remove it
    successor: tuple[CameraPlan, FrameOutput | None] | None = None  # to start once it has finished
    deaths: BackOff = field(
        default_factory=lambda: BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, immediate_retries=_SUSPECT_DEATHS)
    )
    started_at: float = 0.0
    pause_s: float = 0.0

    @property
    def running_s(self) -> float:
        return time.monotonic() - self.started_at

    @property
    def is_suspect(self) -> bool:
        return self.deaths.retries >= _SUSPECT_DEATHS

    @property
    def is_recording(self) -> bool:
        record: CameraRecord = pickle.loads(self.record)
        return self.plan.source.kind == "file" or bool(
            (record.seen_at or record.told_frames) and not record.is_camera
        )

    @property
    def saved(self) -> SavedCamera:
        return SavedCamera(pickle.loads(self.record), pickle.loads(self.objects))

    @property
    def load(self) -> int:
        """A file, or a source that is drawn on, can keep a process busy by itself."""
        return CAMERAS_IN_A_PROCESS if self.plan.source.kind == "file" or self.plan.stream.pixels else 1


class WorkerPool:
    """One thread drives it. Processes start as they are needed, up to `most_processes`.

    With 0 of them, `poll` does the work in this process, through `client`.
    """

    def __init__(self, client: StreamOpener, connect: Connect, most_processes: int) -> None:
        self._streams, self._connect, self._most_processes = client.open_streams(), connect, most_processes
        self._assignments: dict[str, _Assignment] = {}
        self._finished: dict[str, _Assignment] = {}
        self._paused: dict[str, _Assignment] = {}  # some of the assignments
        self._processes: list[_WorkerProcess] = []
        self._reports: _Reports = Queue(_UNREAD_REPORTS)
        self._own_reports: list[Report] = []
        self._own_worker = (
            None if most_processes else Worker(self._streams, self._own_reports.append, may_die=False)
        )
        self._patience_s = _PATIENCE_S

    def set(
        self, name: str, plan: CameraPlan, output: FrameOutput | None = None, saved: SavedCamera | None = None
    ) -> None:
        """Adds a camera, or changes one, which then keeps its output. A name's counts and ids carry on.

        A name that is new to the pool carries on from `saved`.
        """
        if (assignment := self._assignments.get(name)) is None:
            record, objects = map(pickle.dumps, saved or SavedCamera(CameraRecord(name)))
            fresh = _Assignment(plan, output, record, objects)
            earlier = self._finished.pop(name, fresh)
            self._start(name, _Assignment(plan, output, earlier.record, earlier.objects))
        elif assignment.ending or (
            assignment.plan.source.kind == "file" and plan.source != assignment.plan.source
        ):
            self.remove(name)  # a file might end before a change reached it
            assignment.successor = plan, output
        else:
            assignment.plan, assignment.pause_s = plan, 0
            if assignment.worker:
                assignment.worker.obey(Change(name, plan))

    def remove(self, name: str, health: Literal["removed", "stopped"] = "removed") -> None:
        if assignment := self._assignments.get(name):
            assignment.ending, assignment.successor = assignment.ending or health, None
            if assignment.worker:
                assignment.worker.obey(Remove(name, health))

    def send(self, name: str, errand: Errand) -> bool:
        """Returns whether the camera is running. With worker processes, any thread may call this."""
        if (assignment := self._assignments.get(name)) and (worker := assignment.worker):
            worker.obey(RunErrand(name, errand))
            return True
        return False

    def pickled(self, name: str) -> tuple[bytes, bytes] | None:
        """The two parts of a camera's `SavedCamera`, in step with the events that `poll` has given."""
        assignment = self._assignments.get(name) or self._finished.get(name)
        return (assignment.record, assignment.objects) if assignment else None

    def forget(self, name: str) -> None:
        """Frees what is kept of a camera that has finished."""
        self._finished.pop(name, None)

    def __len__(self) -> int:
        """The number of cameras that have not yet finished."""
        return len(self._assignments)

    def __contains__(self, name: str) -> bool:
        return name in self._assignments

    def poll(self) -> list[object]:
        """The news of cameras and their outputs, and each `WorkerReplaced`. It waits 0.1 s at most."""
        if self._own_worker:
            self._own_worker.step(_POLL_S)
            reports, self._own_reports[:] = self._own_reports[:], []
            return [news for report in reports for news in self._accept(report)]
        if news := self._end_pauses():
            return news
        started = time.monotonic()
        with suppress(Empty):
            worker, report = self._reports.get(timeout=_POLL_S)
            if report is None:
                return self._replace(worker)
            worker.silent_s = 0
            worker.patience_s = _OUTPUT_PATIENCE_S if report.is_closing_output else 0
            news = self._accept(report)
        # Only time spent listening counts, since this process may itself have been held up.
        self._end_hung_workers(min(time.monotonic() - started, 2 * _POLL_S))
        return news

    def close(self) -> list[object]:
        """Stops every camera, and gives their last news."""
        self._patience_s, news = _LAST_PATIENCE_S, []
        for worker in self._processes:
            if worker.patience_s == _STARTING_PATIENCE_S:
                worker.patience_s = 0  # it has done nothing that could be lost
        try:
            for name in self._assignments:
                self.remove(name, "stopped")
            while self._assignments:
                news += self.poll()
            for worker in self._processes:
                worker.dismiss()
            while self._processes:
                self.poll()
        finally:
            self._streams.close()
            for worker in self._processes:
                worker.process.kill()
        return news

    def _start(self, name: str, assignment: _Assignment, worker: _WorkerProcess | None = None) -> None:
        assignment.worker = worker or self._own_worker or self._least_busy()
        self._assignments[name], assignment.started_at = assignment, time.monotonic()
        assignment.worker.obey(Start(assignment.plan, assignment.saved, assignment.output))

    def _start_apart(self, suspects: list[tuple[str, _Assignment]]) -> None:
        busy = {each.worker for each in self._assignments.values()}
        worker = next((each for each in self._processes if each not in busy), None) or self._new_process()
        for name, assignment in suspects:
            self._start(name, assignment, worker)

    def _least_busy(self) -> _WorkerProcess:
        loads: Counter[object] = Counter()
        for assignment in self._assignments.values():
            loads[assignment.worker] += assignment.load
        apart = {
            each.worker for each in self._assignments.values() if each.is_suspect and each.running_s < _CALM_S
        }
        shared = [each for each in self._processes if each not in apart]
        worker = min(shared, key=loads.__getitem__, default=None)
        if worker is None or (loads[worker] >= CAMERAS_IN_A_PROCESS and len(shared) < self._most_processes):
            return self._new_process()
        return worker

    def _new_process(self) -> _WorkerProcess:
        self._processes.append(worker := _WorkerProcess(self._connect, self._reports))
        return worker

    def _accept(self, report: Report) -> list[object]:
        for name, record in report.records.items():
            self._assignments[name].record = record
        for name, objects in report.objects.items():
            self._assignments[name].objects = objects
        for news in report.news:
            if isinstance(news, Finished):
                assignment = self._finished[news.name] = self._assignments.pop(news.name)
                assignment.worker = assignment.output = None
                if assignment.successor:
                    self.set(news.name, *assignment.successor)
        return report.news

    def _end_hung_workers(self, waited_s: float) -> None:
        for worker in self._processes:
            worker.silent_s += waited_s
            if worker.silent_s > max(worker.patience_s, self._patience_s):
                worker.has_hung = True
                worker.process.kill()

    def _replace(self, worker: _WorkerProcess) -> list[object]:
        """Its cameras carry on from its last report. Its recordings are read again from their start."""
        self._processes.remove(worker)
        worker.dismiss()
        worker.process.kill()
        worker.process.join()
        reason = "stopped answering" if worker.has_hung else f"ended with status {worker.process.exitcode}"
        orphans = {name: each for name, each in self._assignments.items() if each.worker is worker}
        is_alone = len(orphans) == 1
        news: list[object] = []
        for name, assignment in list(orphans.items()):
            if assignment.running_s > _CALM_S and not assignment.is_recording:
                assignment.deaths.reset()
            assignment.worker, assignment.pause_s = None, assignment.deaths.next_pause_s()
            record, objects = assignment.saved
            objects = objects and objects.after_crash()
            is_at_fault = is_alone and assignment.deaths.retries > _SUSPECT_DEATHS
            if assignment.ending or (assignment.is_recording and is_at_fault):
                news += self._conclude(orphans.pop(name), SavedCamera(record, objects))
                continue
            if assignment.is_recording:
                record, objects = record.for_second_reading(), None
            elif is_at_fault and assignment.running_s < assignment.pause_s:
                self._paused[name] = orphans.pop(name)
                news += _offline_news(record, f"its worker process keeps dying (it {reason})")
            assignment.record, assignment.objects = pickle.dumps(record), pickle.dumps(objects)
        self._restart(orphans)
        return [WorkerReplaced(reason, list(orphans)), *news]

    def _restart(self, orphans: dict[str, _Assignment]) -> None:
        suspects = [(name, each) for name, each in orphans.items() if each.is_suspect]
        for half in filter(None, (suspects[::2], suspects[1::2])):
            self._start_apart(half)
        for name, assignment in orphans.items():
            if not assignment.is_suspect:
                self._start(name, assignment)

    def _end_pauses(self) -> list[object]:
        news: list[object] = []
        for name, assignment in list(self._paused.items()):
            if assignment.ending:
                news += self._conclude(self._paused.pop(name), assignment.saved)
            elif assignment.running_s > assignment.pause_s:
                self._start_apart([(name, self._paused.pop(name))])
        return news

    def _conclude(self, assignment: _Assignment, saved: SavedCamera) -> list[object]:
        group, name = CameraGroup(self._streams), saved.record.name
        group.restore(assignment.plan, saved)
        if assignment.ending:
            group.remove(name, assignment.ending)
        else:
            group.fail(name, BoxwrightError(f"its worker process died {assignment.deaths.retries} times"))
        assignment.record, assignment.objects = map(pickle.dumps, group.saved[name])
        return self._accept(Report(list(group.news()), {}, {}))


def _offline_news(record: CameraRecord, reason: str) -> list[object]:
    was_offline = record.health == "offline"
    record.note_health("offline", reason)
    problem = Problem(record.name, BoxwrightError(reason), has_opened=True)
    return [problem] if was_offline else [record.health_event(), problem]
