"""One source's thread: it opens the source, sends its packets on, and opens a live one again."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import NamedTuple

from boxwright_client.back_off import BackOff
from boxwright_client.errors import (
    BoxwrightError,
    InvalidInputError,
    ModelNotFoundError,
    RequestTimeoutError,
    ServerError,
    ServerUnavailableError,
)
from boxwright_client.session import Session
from boxwright_client.tracking import TrackingThresholds
from boxwright_client.transport import Query
from boxwright_client.video.backlog import Backlog
from boxwright_client.video.client_decoding import ClientDecoding
from boxwright_client.video.decoding import Packet
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.frames import Ended, Event, Opened, Setback
from boxwright_client.video.link import MOST_RUN_BYTES, Link, Run, Seen
from boxwright_client.video.numbering import Numbering
from boxwright_client.video.server_decoding import ServerDecoding, server_decodes
from boxwright_client.video.sources import Source
from boxwright_client.video.timeline import Timeline

_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 3.0
# Runs grow while their answers come quicker than this, so a GPU's batches fill and a CPU's queue stays short.
_FILE_ANSWER_S = 1.0
_LIVE_ANSWER_S = 0.2
_UNREAD_DELIVERIES = 2
_LONGEST_DEMUXING_S = 0.005


class Settings(NamedTuple):
    session: Session
    query: Query
    tracking: TrackingThresholds | None
    max_fps: float | None
    pixels: bool
    waits_for_cameras: bool  # those that have never opened


class _StoppedError(Exception):
    pass


class Feed:
    """`deliver` gets its events, `Ended` last. It waits for `note_read` before it gets far ahead."""

    def __init__(
        self,
        name: str,
        source: Source,
        settings: Settings,
        numbering: Numbering,
        deliver: Callable[["Feed", list[Event]], None],
    ) -> None:
        self.name, self.source = name, source
        self._settings, self._deliver = settings, deliver
        self._timeline, self._numbering = Timeline(), numbering
        self._stopped = threading.Event()
        self._room = threading.Semaphore(_UNREAD_DELIVERIES)
        self._demuxing = threading.Lock()
        self._link: Link | None = None
        self._backlog: Backlog | None = None
        self._has_opened = False
        self._run_frames = 1

    def start(self) -> None:
        threading.Thread(target=self._run, name="boxwright-source", daemon=True).start()

    def note_read(self) -> None:
        self._room.release()

    def give_way(self) -> None:
        """Demuxing asks for Python's lock several times a packet, so beside it the caller only slows both."""
        if self._demuxing.acquire(timeout=_LONGEST_DEMUXING_S):
            self._demuxing.release()

    def stop(self) -> None:
        """It does not wait: FFmpeg cannot be interrupted, so a silent camera is let go at its timeout."""
        self._stopped.set()
        self._room.release()
        if backlog := self._backlog:
            backlog.stop()
        if link := self._link:
            link.close()

    def _run(self) -> None:
        try:
            self._numbering.restart_clock()
            self._read_until_done()
        except Exception as error:
            self._deliver(self, [Ended(error)])
        else:
            self._deliver(self, [Ended(None)])

    def _read_until_done(self) -> None:
        back_off, reported = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, jitter=0.25), ""
        while True:
            detected = self._numbering.detected
            if (setback := self._read_once()) is None:
                return
            if self._numbering.detected > detected:
                back_off.reset()
                reported = ""
            if str(setback) != reported:
                self._emit([Setback(setback)])
            if self._stopped.wait(back_off.next_pause_s()):
                return
            reported = str(setback)

    def _read_once(self) -> BoxwrightError | None:
        """Why a live source must be opened again, or None at the end of a recording."""
        try:
            demuxer = Demuxer(self.source, self._timeline)
        except InvalidInputError as error:
            if self.source.kind == "file" or not (self._has_opened or self._settings.waits_for_cameras):
                raise
            return error
        if not demuxer.is_live:
            with closing(demuxer):
                self._read_recording(demuxer)
            return None
        self._backlog = backlog = Backlog(demuxer)
        try:
            return self._read_live(demuxer, backlog)
        except (ModelNotFoundError, RequestTimeoutError, ServerError, ServerUnavailableError) as error:
            return error
        finally:
            backlog.stop()

    def _open_link(self, demuxer: Demuxer) -> Link:
        session, query, _, max_fps, pixels, _ = self._settings
        self._emit([Opened(demuxer.frame_rate, demuxer.stated_frames, demuxer.is_live, self._has_opened)])
        self._has_opened = True
        kind = ServerDecoding if server_decodes(session, query.model, demuxer) else ClientDecoding
        self._link = kind(session, query, demuxer, max_fps, pixels)
        return self._link

    def _read_recording(self, demuxer: Demuxer) -> None:
        packets, failure, is_last = demuxer.packets(), None, False
        sent_at: deque[float] = deque()
        with closing(self._open_link(demuxer)) as link:
            only_demuxes = self.source.kind == "file" and isinstance(link, ServerDecoding)
            while sent_at or not is_last:
                while not is_last and len(sent_at) < link.most_runs:
                    with self._demuxing if only_demuxes else nullcontext():
                        run, failure = _next_run(packets, self._run_frames)
                        is_last = run.is_last
                        sent_at.append(time.monotonic())
                        link.send(run)
                seen = link.receive()
                self._size_runs(link, time.monotonic() - sent_at.popleft() < _FILE_ANSWER_S)
                self._emit(self._numbered(seen))
        if failure:
            raise failure
        if not self._numbering.detected:
            raise InvalidInputError("no frame could be read from it")

    def _read_live(self, demuxer: Demuxer, backlog: Backlog) -> BoxwrightError:
        with closing(self._open_link(demuxer)) as link:
            while True:
                run, discarded = backlog.take(self._run_frames)
                started = time.monotonic()
                link.send(run)
                gaps = [self._numbering.skip(discarded)] if discarded else []
                self._emit([*gaps, *self._numbered(link.receive())])
                # This includes waiting for the caller, who may be the slow one.
                self._size_runs(link, time.monotonic() - started < _LIVE_ANSWER_S)
                if run.is_last:
                    break
        if isinstance(backlog.failure, BoxwrightError):
            return backlog.failure
        raise backlog.failure or _StoppedError

    def _numbered(self, seen: list[Seen]) -> list[Event]:
        with self._numbering.lock:
            return [] if self._stopped.is_set() else list(self._numbering.events(seen))

    def _size_runs(self, link: Link, was_quick: bool) -> None:
        self._run_frames = (
            min(self._run_frames + 1, link.most_frames) if was_quick else -(-self._run_frames // 2)
        )

    def _emit(self, events: list[Event]) -> None:
        if events and not self._stopped.is_set():
            self._room.acquire()
            self._deliver(self, events)
        if self._stopped.is_set():
            raise _StoppedError


def _next_run(packets: Iterator[Packet], count: int) -> tuple[Run, InvalidInputError | None]:
    """With the reason, if the file ends too soon."""
    taken, nbytes = [], 0
    try:
        for packet in packets:
            taken.append(packet)
            nbytes += packet.size
            if len(taken) >= count or nbytes >= MOST_RUN_BYTES:
                return Run(taken), None
    except InvalidInputError as error:
        return Run(taken, is_last=True), error
    return Run(taken, is_last=True), None
