"""A worker: it obeys commands about its cameras, passes their frames to outputs, and reports the rest."""

import gc
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple, Protocol

from boxwright_client.counting import TrackCounter
from boxwright_client.errors import BoxwrightError, InvalidInputError
from boxwright_client.video import logins
from boxwright_client.video.camera_group import TICK_S, CameraGroup, RunningCamera, SavedCamera
from boxwright_client.video.cameras import CameraPlan
from boxwright_client.video.multiplexer import Multiplexer
from boxwright_client.video.news import CameraEvent, Finished, Status, VideoFrame

# A status takes as long as several frames, so frames wait for only this many at a time.
_STATUSES_A_STEP = 2


class StreamOpener(Protocol):
    """A `Client`."""

    def open_streams(self) -> Multiplexer: ...

    def close(self) -> None: ...


Connect = Callable[[], StreamOpener]
Tell = Callable[[object], None]  # adds to a worker's news, from any thread
# Something to do about a camera, in its worker. It must be quick, and leave any long work to a thread.
Errand = Callable[[RunningCamera, Tell], None]


class FrameOutput(Protocol):
    """Does the work for each of one camera's frames in its worker, so that frames need not leave it.

    An `InvalidInputError` ends the camera. Any other `BoxwrightError` is also reported, as news.
    """

    def take(self, frame: VideoFrame, camera: RunningCamera, counter: TrackCounter | None) -> None:
        """`counter` is given with a frame that has pixels."""

    def report(self) -> list[object]:
        """Its own news, since it was last asked."""

    def close(self, finished: Finished) -> None: ...


class Start(NamedTuple):
    plan: CameraPlan
    saved: SavedCamera
    output: FrameOutput | None


class Change(NamedTuple):
    name: str
    plan: CameraPlan


class Remove(NamedTuple):
    name: str
    health: Literal["removed", "stopped"]


class RunErrand(NamedTuple):
    name: str
    errand: Errand


Command = Start | Change | Remove | RunErrand


class Report(NamedTuple):
    """News, with the state that it leads to. So no event is lost or repeated if the worker then dies."""

    news: list[object]
    # Pickled, by name, since they are seldom read: each `CameraRecord` and `CameraState` that has changed.
    records: dict[str, bytes]
    objects: dict[str, bytes]
    is_closing_output: bool = False  # which may take minutes, for a long video


class Worker:
    def __init__(self, streams: Multiplexer, send: Callable[[Report], None], may_die: bool) -> None:
        self._streams, self._send, self._may_die = streams, send, may_die
        self._group = CameraGroup(streams)
        self._outputs: dict[str, FrameOutput] = {}
        self._news: list[object] = []  # for the next report
        self._errands_news: deque[object] = deque()
        self._owing_status: list[str] = []
        self._next_status = self._next_heartbeat = 0.0

    def obey(self, command: Command) -> None:
        """A camera may have ended while a command about it was on its way."""
        match command:
            case Start(plan, saved, output):
                self._group.add(plan, saved, gives_frames=output is not None)
                if output:
                    self._outputs[saved.record.name] = output
            case Change(name, plan) if name in self._group.cameras:
                self._group.change(name, plan)
            case Remove(name, health) if name in self._group.cameras:
                self._group.remove(name, health)
            case RunErrand(name, errand) if name in self._group.cameras:
                errand(self._group.cameras[name], self._tell)

    def step(self, timeout_s: float) -> None:
        """Waits for answers, works on them, and reports."""
        group = self._group
        self._read_news()  # what commands have led to
        counts = {name: camera.record.statistics.frames for name, camera in group.cameras.items()}
        group.take(self._streams.poll(0 if self._news or self._owing_status else timeout_s))
        self._read_news()
        changed = {
            name for name, camera in group.cameras.items() if camera.record.statistics.frames != counts[name]
        }
        for name in changed & self._outputs.keys():
            self._news += self._outputs[name].report()
        if is_due := time.monotonic() > self._next_status and not self._owing_status:
            self._next_status, self._owing_status = time.monotonic() + TICK_S, list(group.cameras)
        names, self._owing_status = (
            self._owing_status[:_STATUSES_A_STEP],
            self._owing_status[_STATUSES_A_STEP:],
        )
        self._news += [group.status(name) for name in names if name in group.cameras]
        if self._news or is_due:
            self._report(changed)

    def close(self) -> None:
        """Closes every output, for a worker that nobody is left to hear."""
        for name in list(self._group.cameras):
            self._group.remove(name, "stopped")
        self._read_news()

    def _tell(self, news: object) -> None:
        self._errands_news.append(news)
        self._streams.wake()

    def _read_news(self) -> None:
        while self._errands_news:
            self._news.append(self._errands_news.popleft())
        for news in self._group.news():
            if isinstance(news, VideoFrame):
                self._pass_to_output(news)
                continue
            if isinstance(news, Finished) and news.name in self._outputs:
                self._close_output(news)
            self._news.append(news)

    def _pass_to_output(self, frame: VideoFrame) -> None:
        name, group = frame.source, self._group
        if time.monotonic() > self._next_heartbeat:  # drawing one poll's frames may take seconds
            self._next_heartbeat = time.monotonic() + TICK_S
            self._send(Report([], {}, {}))
        try:
            counter = None if frame.picture is None else group.counter(name)
            self._outputs[name].take(frame, group.cameras[name], counter)
        except InvalidInputError as error:
            group.fail(name, error)
        except BoxwrightError as error:
            group.remove(name, "stopped")
            self._news.append(error)

    def _close_output(self, finished: Finished) -> None:
        output = self._outputs.pop(finished.name)
        self._send(Report([], {}, {}, is_closing_output=True))
        try:
            output.close(finished)
        except BoxwrightError as error:
            self._news.append(error)
        self._news += output.report()

    def _report(self, changed: set[str]) -> None:
        group, report = self._group, Report(self._news, {}, {})
        if self._may_die:
            told = {each.source for each in self._news if isinstance(each, CameraEvent)}
            told |= {each.name for each in self._news if isinstance(each, Status)}
            for name in (changed | told) & group.cameras.keys():
                report.records[name] = pickle.dumps(group.cameras[name].record)
                if name in told:
                    report.objects[name] = pickle.dumps(group.objects(name))
        while group.saved:
            name, saved = group.saved.popitem()
            report.records[name], report.objects[name] = map(pickle.dumps, saved)
        self._news = []
        self._send(report)


def work(commands: Connection, reports: Connection, connect: Connect, ledger: logins.Ledger) -> None:
    """A worker process. It ends when its parent closes `commands`, or dies."""
    # A terminal or a service manager signals the whole group, and the parent decides when this ends.
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    logins.adopt_ledger(ledger)
    received: deque[Command] = deque()

    def send(report: Report) -> None:
        with suppress(OSError):  # that the parent is gone shows on reading
            reports.send(report)

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                received.append(commands.recv())
                streams.wake()
        streams.wake()

    with closing(connect()) as client, closing(client.open_streams()) as streams:
        worker, receiver = Worker(streams, send, may_die=True), threading.Thread(target=receive, daemon=True)
        receiver.start()
        gc.freeze()  # or each full collection would hold up the cameras to walk over all that was imported
        try:
            while receiver.is_alive():
                while received:
                    worker.obey(received.popleft())
                worker.step(TICK_S)
        finally:
            worker.close()
