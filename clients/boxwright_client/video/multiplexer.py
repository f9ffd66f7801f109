"""Any number of files and cameras, read at once, with one queue of what becomes of their frames."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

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
from boxwright_client.video.backlog import Backlog, Recording
from boxwright_client.video.demuxing import Demuxer, detached
from boxwright_client.video.packet_sender import (
    PacketSender,
    PacketWindow,
    VideoModel,
    find_video_model,
    sharing_key,
)
from boxwright_client.video.packets import Excerpt, RecentPackets
from boxwright_client.video.picture_sender import PictureSender, frames_a_request
from boxwright_client.video.reading_pace import ReadingPace
from boxwright_client.video.send_window import Numbering, SendWindow
from boxwright_client.video.sender import Outbox, Sender
from boxwright_client.video.sources import Source
from boxwright_client.video.timeline import Timeline
from boxwright_client.video.updates import Ended, Offline, Online, Stream, StreamSettings, Update

# Enough to keep a GPU's decoders busy. Further files wait their turn.
_FILES_AT_ONCE = 16
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 3.0
_SERVER_ERRORS = (ModelNotFoundError, RequestTimeoutError, ServerError, ServerUnavailableError)


class Multiplexer:
    """One thread polls, and any may call the rest. Its own threads do not refer to it."""

    def __init__(self, session: Session) -> None:
        self._senders = _Senders(session)
        self._lock = threading.RLock()
        self._readers: dict[Stream, _Reader] = {}
        self._waiting_files: deque[_Reader] = deque()
        self._open_files: set[Stream] = set()
        self._is_closed = False

    def add(self, source: Source, settings: StreamSettings) -> Stream:
        reader = _Reader(source, settings, self._senders)
        with self._lock:
            if self._is_closed:
                raise BoxwrightError("this run of videos is closed")
            self._readers[reader] = reader
            if source.kind == "file":
                self._waiting_files.append(reader)
                self._start_files()
            else:
                reader.start()
        return reader

    def remove(self, stream: Stream) -> None:
        """Later polls give nothing of it. One that has ended needs no removing."""
        with self._lock:
            if reader := self._readers.pop(stream, None):
                reader.stop()
                self._open_files.discard(stream)
                self._start_files()

    def poll(self, timeout_s: float | None) -> list[Update]:
        """All that is ready, with each stream's in order. Nothing after `timeout_s`, `wake` or `close`."""
        updates = [each for each in self._senders.outbox.take(timeout_s) if each.stream in self._readers]
        for update in updates:
            if type(update) is Ended:
                self.remove(update.stream)
        return updates

    def wake(self) -> None:
        self._senders.outbox.wake()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._waiting_files.clear()
            for stream in list(self._readers):
                self.remove(stream)
        self._senders.outbox.wake(closes=True)

    def _start_files(self) -> None:
        while self._waiting_files and len(self._open_files) < _FILES_AT_ONCE:
            if (reader := self._waiting_files.popleft()) in self._readers:
                self._open_files.add(reader)
                reader.start()


class _Senders:
    """Finds a sender for each opening of a source, and starts those of cameras."""

    def __init__(self, session: Session) -> None:
        self.session, self.outbox = session, Outbox()
        self._lock = threading.Lock()
        # Weak, since a sender that has ended still holds its last cameras' video.
        self._sharing_keys: WeakKeyDictionary[PacketSender, object] = WeakKeyDictionary()

    def for_packets(self, window: PacketWindow, model: VideoModel) -> Sender[Any]:
        key = sharing_key(model, window)
        with self._lock:
            for sender, its_key in self._sharing_keys.items():
                if its_key == key and sender.join(window):
                    return sender
            sender = PacketSender(window, self.outbox, self.session, model)
            if key:
                self._sharing_keys[sender] = key
        return self._started(sender, window)

    def for_pictures(self, window: SendWindow, settings: StreamSettings, demuxer: Demuxer) -> Sender[Any]:
        return self._started(PictureSender(window, self.outbox, self.session, settings, demuxer), window)

    def _started(self, sender: Sender[Any], window: SendWindow) -> Sender[Any]:
        if window.is_live:
            threading.Thread(target=sender.run, name="boxwright-sender", daemon=True).start()
        return sender


class _Reader:
    """One source's thread. It reads a recording to its end, and opens a camera again whenever that fails."""

    def __init__(self, source: Source, settings: StreamSettings, senders: _Senders) -> None:
        self._source, self._settings, self._senders = source, settings, senders
        self._timeline, self._numbering = Timeline(), Numbering(self)
        self._stopped = threading.Event()
        self._detach: Callable[[], None] | None = None
        self._recent: RecentPackets | None = None
        self._waits = settings.waits and source.kind != "file"

    def start(self) -> None:
        threading.Thread(target=self._run, name="boxwright-source", daemon=True).start()

    def stop(self) -> None:
        """It does not wait: FFmpeg cannot be interrupted, so a silent camera is let go at its timeout."""
        self._stopped.set()
        if detach := self._detach:
            detach()

    def excerpt(self, start_time: float, end_time: float) -> Excerpt | None:
        recent, origin = self._recent, self._numbering.origin
        return recent.cut(origin, start_time, end_time) if recent and origin is not None else None

    def _run(self) -> None:
        try:
            self._read_until_done()
        except Exception as error:
            self._report(Ended(self, error))
        else:
            self._report(Ended(self, None))
        finally:
            self._numbering.opening = []  # which refers to this stream

    def _read_until_done(self) -> None:
        back_off, reported = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, jitter=0.25), ""
        while True:
            detected = self._numbering.detected
            if (setback := self._read_once()) is None:
                return
            if self._numbering.detected > detected:
                back_off.reset()
                reported = ""
            if str(setback) != reported or (self._detach and not self._numbering.opening):
                self._report(Offline(self, setback))
            reported, self._detach = str(setback), None
            if self._stopped.wait(back_off.next_pause_s()):
                return

    def _read_once(self) -> BoxwrightError | None:
        """Why a live source must be opened again, or None at the end of a recording."""
        session = self._senders.session
        try:
            # The server comes first, so that a camera is not asked for its video in vain.
            model = find_video_model(session, self._settings.query.model, session.timeout_s)
            demuxer = Demuxer(self._source, self._timeline)
        except (InvalidInputError, *_SERVER_ERRORS) as error:
            if not self._waits:
                raise
            return error
        with closing(demuxer):
            if not demuxer.is_live:
                self._read_recording(demuxer, model)
                return None
            self._waits = True
            try:
                return self._read_camera(demuxer, model)
            except _SERVER_ERRORS as error:
                return detached(error)

    def _read_recording(self, demuxer: Demuxer, model: VideoModel) -> None:
        packets: Iterator[Any] = demuxer.packets()
        recording = Recording(map(demuxer.bitstream.take, packets) if model.decodes(demuxer) else packets)
        window, sender = self._attach(recording, demuxer, model)
        sender.run()
        if failure := window.failure or recording.failure:
            raise failure
        if not self._numbering.detected:
            raise InvalidInputError("no frame could be read from it")

    def _read_camera(self, demuxer: Demuxer, model: VideoModel) -> InvalidInputError | None:
        backlog, pace, silence = Backlog(), ReadingPace(demuxer.is_a_frame_behind), None
        is_raw, keep_s = model.decodes(demuxer), self._settings.keep_s
        self._recent = recent = RecentPackets(demuxer.bitstream, keep_s) if keep_s else None
        window, sender = self._attach(backlog, demuxer, model)

        def take(packets: Iterator[Any]) -> None:
            asked_at = time.monotonic()
            for demuxed in packets:
                if window.finished.is_set():
                    break
                pace.note(demuxed.pts or 0, asked_at)
                raw = demuxer.bitstream.take(demuxed) if is_raw else None
                reads_gulps = sender.is_crowded
                backlog.add(raw or demuxed, pace.arrived, pace.send_by if reads_gulps else 0)
                sender.notify()
                if recent:
                    recent.add(raw or demuxer.bitstream.copy(demuxed))
                if pace.rest_s and reads_gulps:
                    time.sleep(pace.rest_s)
                asked_at = time.monotonic()

        try:
            demuxer.relay(take)
        except InvalidInputError as error:
            silence = detached(error)
        finally:
            backlog.end()
            sender.notify()
            window.finished.wait()
        if window.failure:
            raise window.failure
        return silence

    def _attach(
        self, packets: Backlog | Recording, demuxer: Demuxer, model: VideoModel
    ) -> tuple[SendWindow, Sender[Any]]:
        online = Online(self, demuxer.frame_rate, demuxer.stated_frames, demuxer.is_live)
        if demuxer.is_live:
            self._numbering.opening = [online]  # once the server has taken it too
        else:
            self._report(online)
        window: SendWindow
        if model.decodes(demuxer):
            window = PacketWindow(packets, self._numbering, self._settings, demuxer.bitstream)
            sender = self._senders.for_packets(window, model)
        else:
            window = SendWindow(packets, self._numbering, frames_a_request(demuxer, model.detector.max_batch))
            sender = self._senders.for_pictures(window, self._settings, demuxer)
        self._detach = lambda: sender.drop(window)
        if self._stopped.is_set():
            sender.drop(window)
        return window, sender

    def _report(self, update: Update) -> None:
        self._senders.outbox.put([update])
