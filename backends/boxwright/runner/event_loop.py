"""The runner's loop: one thread reads every front's calls, starts batches and replies, and waits for none."""

import os
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from boxwright.runner import messages, sockets
from boxwright.runner.batcher import with_pictures
from boxwright.runner.messages import (
    AskStatus,
    Cancel,
    JobCall,
    Outcome,
    Phase,
    Status,
    VideoAnswer,
    VideoCall,
)
from boxwright.runner.shared_memory import PictureReader, create_ledger, post_pace
from boxwright.runner.sockets import Channel
from boxwright.usage import Usage

if TYPE_CHECKING:
    from boxwright.runner.scheduler import Scheduler
    from boxwright.runner.video.streams import VideoStreams

_HOUSEKEEPING_INTERVAL_S = 0.25
# Polling with no pause would keep Python's lock, and a core, from the decoders of video and of files.
_DECODING_POLL_S = 0.001
# How long a lane may wait for Python's lock: the usual 5 ms is several batches. But each thread that waits
# wakes this often, and there may be a hundred decoders.
_SWITCH_INTERVAL_S, _VIDEO_SWITCH_INTERVAL_S = 0.0005, 0.01
# A front that stops in the middle of a message holds up the others for this long, and is then cut off.
_STALL_LIMIT = struct.pack("ll", 10, 0)


class _FrontConnection:
    """Its connection closes with its last reference, so a late reply can never reach a newer front."""

    def __init__(self, link: socket.socket, ledger: int) -> None:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            link.setsockopt(socket.SOL_SOCKET, option, _STALL_LIMIT)
        _, files, _, _ = socket.recv_fds(link, 1, 1)
        self.memory = PictureReader(files[0]) if files else None
        for file in files:
            os.close(file)
        if files:
            socket.send_fds(link, [b"\0"], [ledger])
        self.connection = Channel(link)

    def reply(self, message: list[Outcome] | list[VideoAnswer] | Status) -> None:
        try:
            self.connection.send(messages.encode(message))
        except OSError:
            sockets.shut_down(self.connection.fileno())


class EventLoop:
    def __init__(self, listener: socket.socket) -> None:
        self.phase: Phase = "loading"
        self.problem = ""
        self.scheduler: Scheduler | None = None
        self.video: VideoStreams | None = None
        self._listener = listener
        self._early_calls: list[
            tuple[_FrontConnection, JobCall]
        ] = []  # calls for jobs that have not been read yet
        self._selector = selectors.DefaultSelector()
        self._wake_event = os.eventfd(0)
        self._ledger = create_ledger()
        self._fronts = 0
        for source in (listener, self._wake_event):
            self._selector.register(source, selectors.EVENT_READ)

    def wake(self) -> None:
        """From any thread."""
        os.eventfd_write(self._wake_event, 1)

    def run(self, is_wanted: Callable[[], bool]) -> None:
        """Until the last front has gone, or `is_wanted` says no. The front that started it is connected."""
        checked_at, must_poll = time.monotonic(), False
        while True:
            for key, _ in self._selector.select(self._wait_s(must_poll)):
                if key.data:
                    self._read(key.data)
                elif key.fd == self._wake_event:
                    os.eventfd_read(self._wake_event)
                else:
                    self._accept()
            while self._early_calls:
                self._call_after_its_jobs(*self._early_calls.pop())
            if time.monotonic() - checked_at > _HOUSEKEEPING_INTERVAL_S:
                if not (self._fronts and is_wanted()):
                    return
                if self.scheduler:
                    self.scheduler.keep_house()
                    post_pace(self._ledger, self.scheduler.seconds_a_picture)
                if self.video:
                    self.video.keep_house()
                checked_at = time.monotonic()
            must_poll = self._advance()

    def _advance(self) -> bool:
        """Whether the GPU has a batch to poll, or another may start."""
        if not (self.scheduler and self.video):
            return False
        self.video.take_frames()
        # Many decoders leave this thread few turns at Python's lock, so it then fills every lane in one.
        must_poll = self.scheduler.advance(fill_lanes=self.video.is_busy or self.scheduler.is_decoding_files)
        self.video.send_answers()
        return must_poll

    def _wait_s(self, must_poll: bool) -> float:
        has_video = self.video is not None and self.video.is_busy
        sys.setswitchinterval(_VIDEO_SWITCH_INTERVAL_S if has_video else _SWITCH_INTERVAL_S)
        if has_video or (self.scheduler and self.scheduler.is_decoding_files):
            return _DECODING_POLL_S
        return 0 if must_poll else _HOUSEKEEPING_INTERVAL_S

    def _accept(self) -> None:
        link, _ = self._listener.accept()
        with link, suppress(OSError):
            if sockets.is_our_user(link):
                front = _FrontConnection(link, self._ledger)
                self._selector.register(front.connection, selectors.EVENT_READ, front)
                self._fronts += 1

    def _read(self, front: _FrontConnection) -> None:
        try:
            request = messages.decode_request(front.connection.receive())
        except (EOFError, OSError):
            self._selector.unregister(front.connection)
            self._fronts -= 1
            if self.video:
                self.video.drop_front(front)
            return
        if isinstance(request, AskStatus):
            front.reply(self._status(front, request))
        elif isinstance(request, Cancel):
            assert self.scheduler is not None  # it follows a call
            self.scheduler.cancel(set(request.tokens))
        elif isinstance(request, VideoCall):
            assert self.video is not None  # as for `_call`
            self.video.submit(front, request)
        elif (
            front.memory or request.jobs or (self.scheduler and self.scheduler.results.knows(request.collect))
        ):
            self._call(front, request)
        else:
            self._early_calls.append((front, request))

    def _call_after_its_jobs(self, front: _FrontConnection, call: JobCall) -> None:
        """A token can come through Triton before its job is read, but not before that is sent."""
        while self.scheduler and not self.scheduler.results.knows(call.collect):
            senders = [key.data for key, _ in self._selector.select(0) if key.data and key.data.memory]
            if not senders:
                break
            for sender in senders:
                self._read(sender)
        self._call(front, call)

    def _status(self, front: _FrontConnection, request: AskStatus) -> Status:
        phase, scheduler = self.phase, self.scheduler
        if scheduler and front.memory:
            front.memory.pin(scheduler.pinned)
        usage = scheduler.take_usage() if scheduler and request.take_usage else Usage()
        if self.video and request.take_usage:
            self.video.usage.move_to(usage)
        busy_seconds = scheduler.busy_seconds() if scheduler else 0
        return Status(
            os.getpid(), phase, self.problem, busy_seconds, usage, self.video.count if self.video else 0
        )

    def _call(self, front: _FrontConnection, call: JobCall) -> None:
        scheduler = self.scheduler
        assert scheduler is not None  # a front asks for the status before it calls
        if call.jobs:
            scheduler.submit(with_pictures(call.jobs, front.memory))
        if call.collect:
            scheduler.results.collect(call.collect, call.keep, front.reply, call.in_parts)
