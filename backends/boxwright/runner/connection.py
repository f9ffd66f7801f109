"""A front's end of the socket."""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from boxwright.pictures import Picture
from boxwright.runner import messages, sockets
from boxwright.runner.messages import (
    AskStatus,
    Cancel,
    Job,
    JobCall,
    Lost,
    Outcome,
    Status,
    VideoAnswer,
    VideoCall,
)
from boxwright.runner.shared_memory import Ledger, PictureWriter
from boxwright.runner.sockets import BusyWait, Channel
from boxwright_client.errors import ServerUnavailableError

# A runner that has only just been started answers once Python is up.
_FIRST_ANSWER_S = 5
_IS_WANTED_INTERVAL_S = 0.02
_RESTARTING = "this model's runner is starting again; try again in a few seconds"


def open_connection(address: str, files: Sequence[int] = ()) -> Channel | None:
    """`files` has the picture memory of a front that sends pictures."""
    link = sockets.connect(address)
    if link is None:
        return None
    with link:
        try:
            socket.send_fds(link, [b"\0"], files)
        except OSError:
            return None
        return Channel(link)


class RunnerConnection:
    """Connects when it is used, and again to a runner that has taken another's place. For one thread."""

    def __init__(
        self,
        address: str,
        sends_pictures: bool,
        polls: bool = False,
        ledger: Ledger | None = None,
        pins: bool = True,
    ) -> None:
        """With `polls`, it may keep a core busy while it waits for a single result.

        With `sends_pictures`, each new connection attaches `ledger` to that of its runner, and with `pins`
        the runner pins its picture memory.
        """
        self._address, self._ledger = address, ledger
        self._polls, self._busy_wait = polls, BusyWait()
        self._sends_pictures, self._pins = sends_pictures, pins
        self._connection: Channel | None = None
        self._memory: PictureWriter | None = None

    def call(
        self,
        jobs: list[Job],
        pictures: Sequence[Picture] = (),
        collect: Sequence[bytes] = (),
        keep: bool = False,
        is_wanted: Callable[[], bool] | None = None,
        in_parts: bool = False,
    ) -> list[Outcome]:
        """Sends a `JobCall`, with a picture for each job or none. It is cancelled if `is_wanted` says no."""
        call = JobCall(jobs, list(collect), keep, in_parts)
        try:
            try:
                connection = self._send(call, pictures)
            except OSError:  # that runner had ended before this call, and there may be a new one
                self.close()
                connection = self._send(call, pictures)
            if collect and is_wanted and not _is_answered_while(connection, is_wanted):
                connection.send(messages.encode(Cancel([job.token for job in jobs])))
            return self._receive(connection, len(collect)) if collect else []
        except (EOFError, OSError):
            self.close()
            raise ServerUnavailableError(_RESTARTING) from None

    def unfinished(self) -> tuple[int, float]:
        return self._memory.unfinished() if self._memory else (0, 0)

    def connect(self) -> Channel:
        if self._connection:
            return self._connection
        # Always new: a runner that is cut off may still be reading the old, or clearing its flags.
        self._memory = PictureWriter(self._pins) if self._sends_pictures else None
        self._connection = open_connection(self._address, [self._memory.file] if self._memory else [])
        if self._connection and self._receives_ledger(self._connection) and _is_serving(self._connection):
            return self._connection
        self.close()
        raise ServerUnavailableError(_RESTARTING)

    def release_spare_memory(self) -> None:
        if self._memory:
            self._memory.release_spare_memory()

    def close(self) -> None:
        for resource in (self._connection, self._memory):
            if resource:
                resource.close()
        self._connection = self._memory = None

    def _receives_ledger(self, connection: Channel) -> bool:
        """A runner sends its ledger's file to each front that has sent it a picture memory."""
        if not self._memory:
            return True
        with suppress(EOFError, OSError):
            if connection.poll(_FIRST_ANSWER_S):
                file = connection.receive_file()
                if self._ledger:
                    self._ledger.share(file)
                os.close(file)
                return True
        return False

    def _send(self, call: JobCall, pictures: Sequence[Picture]) -> Channel:
        connection = self.connect()
        if pictures and self._memory:
            self._memory.write(call.jobs, pictures)
        connection.send(messages.encode(call))
        return connection

    def _receive(self, connection: Channel, count: int) -> list[Outcome]:
        if self._polls and count == 1:
            self._busy_wait.begin()
        while self._busy_wait.is_on() and not connection.poll():
            pass
        outcomes: list[Outcome] = messages.decode_outcomes(connection.receive())
        self._busy_wait.end()
        return outcomes


class VideoConnection:
    """One thread sends, and a thread of its own passes on the answers. Every request gets exactly one."""

    def __init__(self, address: str, on_answer: Callable[[VideoAnswer], None]) -> None:
        self._address, self._on_answer = address, on_answer
        self._lock = threading.Lock()
        self._connection: Channel | None = None
        self._unanswered: set[int] = set()
        self._reader: threading.Thread | None = None

    def send(self, call: VideoCall) -> None:
        with self._lock:
            self._unanswered.update(request.number for request in call.requests)
            connection = self._connection or self._connect()
        if connection is None:
            self._give_up()
        else:
            with suppress(OSError):  # then the reader finds it closed too
                connection.send(messages.encode(call))

    def close(self) -> None:
        if connection := self._connection:
            sockets.shut_down(connection.fileno())
        if self._reader:
            self._reader.join()

    def _connect(self) -> Channel | None:
        if (connection := open_connection(self._address)) and _is_serving(connection):
            self._connection = connection
            self._reader = threading.Thread(target=self._read, args=(connection,), daemon=True)
            self._reader.start()
        return self._connection

    def _read(self, connection: Channel) -> None:
        """The connection closes with its last reference, since the other thread may be sending."""
        try:
            with suppress(EOFError, OSError):
                while True:
                    for answer in messages.decode_video_answers(connection.receive()):
                        self._on_answer(answer)
                        self._unanswered.discard(answer.number)
        finally:
            self._give_up()

    def _give_up(self) -> None:
        with self._lock:
            lost, self._unanswered, self._connection = self._unanswered, set(), None
        for number in sorted(lost):
            self._on_answer(VideoAnswer(number, failure=Lost("unknown")))


def _is_answered_while(connection: Channel, is_wanted: Callable[[], bool]) -> bool:
    while not connection.poll(_IS_WANTED_INTERVAL_S):
        if not is_wanted():
            return False
    return True


def _is_serving(connection: Channel) -> bool:
    try:
        connection.send(messages.encode(AskStatus(take_usage=False)))
        if not connection.poll(_FIRST_ANSWER_S):
            return False
        status: Status = messages.decode_status(connection.receive())
    except (EOFError, OSError):
        return False
    return status.phase in ("serving", "loaded")
