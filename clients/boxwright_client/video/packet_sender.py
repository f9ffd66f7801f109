"""The sender that sends packets as they are, and outlasts a rebuild or a restart of the server."""

import itertools
import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson

from boxwright_client import contract, wire
from boxwright_client.back_off import BackOff
from boxwright_client.errors import ModelNotFoundError, ServerError, ServerUnavailableError
from boxwright_client.grpc_transport import GrpcTransport
from boxwright_client.session import Session
from boxwright_client.transport import Call, Reply
from boxwright_client.video import protocol
from boxwright_client.video.backlog import MOST_RUN_BYTES, MOST_RUN_PACKETS, Backlog, Recording, Run
from boxwright_client.video.decoding import RawPacket
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.packets import Bitstream, History
from boxwright_client.video.pixel_follower import PixelFollower
from boxwright_client.video.protocol import Fate, VideoParameters
from boxwright_client.video.send_window import Numbering, Seen, SendWindow
from boxwright_client.video.sender import Outbox, Sender
from boxwright_client.video.sequence import PacketSequence, SequenceLostError, error_in
from boxwright_client.video.updates import StreamSettings
from boxwright_client.wire import ModelDescription

# A sequence stays on one server and one GPU, so further cameras get another.
_MOST_CAMERAS = 32
_MOST_FRAMES_WITH_PIXELS, _MOST_REQUESTS_WITH_PIXELS = 8, 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 0.5
# After this long without a server, cameras are reported as offline.
_LONGEST_LIVE_RECOVERY_S = 15.0
_FATES = list(Fate)


class VideoModel(NamedTuple):
    detector: ModelDescription
    codecs: Sequence[str] = ()  # none if it takes only pictures
    takes_runs: bool = False  # an older one needs a sequence for each stream

    def decodes(self, demuxer: Demuxer) -> bool:
        return demuxer.has_display_times and demuxer.bitstream.parameters.codec in self.codecs


def find_video_model(session: Session, model: str, timeout_s: float) -> VideoModel:
    call = Call(timeout_s)
    # The second try is for a rebuild between the two questions.
    for _ in range(2):
        detector = session.describe_again(model, call)
        if detector.video_model is None or not isinstance(session.transport, GrpcTransport):
            break
        # Someone's own Triton may have been told to load the detector alone.
        with suppress(ModelNotFoundError, ServerUnavailableError):
            config = session.transport.model_config(detector.video_model, "", call)
            codecs = json.loads(config.parameters[protocol.CODECS_PARAMETER])
            return VideoModel(detector, codecs, protocol.RUNS in config.outputs)
    return VideoModel(detector)


class PacketWindow(SendWindow):
    """It keeps what a new decoder would need to take over."""

    def __init__(
        self, packets: Backlog | Recording, numbering: Numbering, settings: StreamSettings, source: Bitstream
    ) -> None:
        super().__init__(
            packets, numbering, _MOST_FRAMES_WITH_PIXELS if settings.pixels else protocol.MOST_NEWEST
        )
        self.settings, self._bitstream = settings, source
        self.number: int | None = None  # of its stream on the server, once that has started
        self._parameters: tuple[VideoParameters | None, dict[str, Any]] = None, {}
        self._history = History()
        self._repeats_through = self._history.reported
        self._follower = PixelFollower(source, self.is_live, settings.keeps_yuv) if settings.pixels else None

    def parameters(self, run: Run) -> dict[str, Any]:
        known, parameters = self._parameters
        if known is not (stated := self._bitstream.parameters):
            own = stated._replace(low_latency=self.is_live, max_fps=self.settings.max_fps)
            parameters = self.settings.query.parameters.to_wire() | own.to_wire()
            self._parameters = stated, parameters
        return parameters if run.newest is None else parameters | {"newest": run.newest}

    def start(self, number: int, run: Run) -> list[RawPacket]:
        """The run's packets, as a new decoder needs them."""
        self.number = number
        return self._bitstream.with_header(run.packets)

    def restart(self) -> bool:
        """Gets ready for a new decoder. False if that could not carry on where the last one stopped."""
        if not self._history.is_whole:
            return False
        self.number, self._repeats_through = None, self._history.reported
        done, held = self._history.take()
        self.repeat([*_in_runs(done, newest=0), *_in_runs(held, newest=None)])
        return True

    def new_among(self, seen: list[Seen]) -> list[Seen]:
        """Of the oldest run's frames, those that the caller has not had and should."""
        self._history.add(self.unanswered[0][0].packets, [each.timestamp for each in seen])
        hidden = self._bitstream.hidden
        new = [
            each for each in seen if each.timestamp > self._repeats_through and each.timestamp not in hidden
        ]
        return list(self._follower.with_pixels(new)) if self._follower else new

    def _new_run(self, may_shed: bool) -> Run:
        run = super()._new_run(may_shed)
        if self._follower:
            self._follower.add(run)
        return run


def sharing_key(model: VideoModel, window: PacketWindow) -> object:
    """Windows with the same key can share a sender. None for one that needs its own."""
    query = window.settings.query
    can_share = model.takes_runs and window.is_live and not window.settings.pixels
    # A sender reads every window's answers with its first window's query.
    classes = query.parameters.classes if model.detector.answers_depend_on_classes else None
    return (query.model, query.masks, query.parameters.max_detections, classes) if can_share else None


class PacketSender(Sender[PacketWindow]):
    def __init__(self, first: PacketWindow, outbox: Outbox, session: Session, model: VideoModel) -> None:
        self._is_shared = sharing_key(model, first) is not None
        # The server decodes a second group of pictures beside the first, once it has been sent that far.
        most_requests = _MOST_REQUESTS_WITH_PIXELS if first.settings.pixels else protocol.MOST_UNANSWERED
        super().__init__(first, outbox, most_requests, _MOST_CAMERAS if self._is_shared else 1)
        self._session, self._query = session, first.settings.query
        self._patience_s = min(session.timeout_s, _LONGEST_LIVE_RECOVERY_S if first.is_live else np.inf)
        self._numbers = itertools.count(1)
        self._started: dict[int, PacketWindow] = {}
        self._closed = threading.Event()
        self._back_off = BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, jitter=0.5)
        self._recovery: Call | None = None
        self._model = model.detector
        self._sequence = self._open_sequence()

    def _send(self, runs: Sequence[tuple[PacketWindow, Run]]) -> None:
        packets: list[RawPacket] = []
        entries, now = [], time.monotonic()
        for window, run in runs:
            entry: dict[str, Any] = {"packets": len(run.packets), "parameters": window.parameters(run)}
            if window.number is None:
                self._started[number := next(self._numbers)], entry["start"] = window, True
                packets += window.start(number, run)
            else:
                packets += run.packets
            if run.is_last:
                entry["end"] = True
            if run.due_at is not None:
                entry["age"] = round(now - run.due_at, 3)
            entry["stream"] = window.number
            entries.append(entry)
        if not self._is_shared:
            self._sequence.send(packets, entries[0]["parameters"], "end" in entries[0])
            return
        for number in [number for number, window in self._started.items() if window.finished.is_set()]:
            if not self._started.pop(number).has_ended:
                entries.append({"stream": number, "packets": 0, "end": True, "parameters": {"newest": 0}})
        self._sequence.send(packets, {protocol.RUNS: orjson.dumps(entries).decode()})

    def _receive(self) -> Iterator[tuple[PacketWindow, list[Seen]]]:
        try:
            reply = self._sequence.receive()
        except SequenceLostError as error:
            self._start_again(error)
            return iter(())
        self._recovery = None
        return self._answers_in(reply._replace(version=self._model.versions[0]))

    def _close(self) -> None:
        self._closed.set()
        self._sequence.close()

    def _answers_in(self, reply: Reply) -> Iterator[tuple[PacketWindow, list[Seen]]]:
        times = np.frombuffer(reply.outputs[protocol.FRAME_TIMES], np.int64).tolist()
        fates = reply.outputs[protocol.FRAME_FATES]
        found = iter(wire.read_detections(reply, self._model, self._query) if Fate.DETECTED in fates else ())
        seen = (
            Seen(timestamp, _FATES[fate], None if fate else next(found))
            for timestamp, fate in zip(times, fates, strict=True)
        )
        if self._is_shared:
            entries = orjson.loads(reply.outputs[protocol.RUNS][4:])  # after the string's length
        else:
            entries = [{"stream": number, "frames": len(times)} for number in self._started]
        for entry in entries:
            frames = list(itertools.islice(seen, entry["frames"]))
            if (window := self._started.get(entry["stream"])) is None or window.finished.is_set():
                continue
            if "error" in entry:
                del self._started[entry["stream"]]
                error = error_in(entry["error"])
                if not (isinstance(error, SequenceLostError) and window.restart()):
                    self.drop(window, error)
            else:
                window.limit = entry.get("limit", window.limit)
                yield window, window.new_among(frames)

    def _start_again(self, error: SequenceLostError) -> None:
        self._sequence.close()
        if self._recovery is None:
            self._recovery = Call(self._patience_s)
            self._back_off.reset()
        has_time = self._recovery.remaining_s > 2 * self._back_off.pause_s
        self._requests, self._started = 0, {}
        for window in self._windows:
            if not (has_time and window.restart()):
                reason = f"the server lost this video, and could not take it up again ({error})"
                self.drop(window, ServerUnavailableError(reason))
        if not self._closed.wait(self._back_off.next_pause_s()):
            self._model = self._session.describe_again(self._query.model, Call(self._recovery.remaining_s))
            self._sequence = self._open_sequence()

    def _open_sequence(self) -> PacketSequence:
        model, transport = self._model, self._session.transport
        if model.video_model is None or not isinstance(transport, GrpcTransport):
            raise ServerError(f"{model.name!r} has been replaced by a model that takes no video")
        wanted = [name for name in model.outputs if self._query.masks or name != contract.DET_MASKS]
        own = [protocol.FRAME_TIMES, protocol.FRAME_FATES, *[protocol.RUNS] * self._is_shared]
        outputs = [] if len(wanted) == len(model.outputs) else wanted + own
        return PacketSequence(transport, model.video_model, outputs, self._session.timeout_s)


def _in_runs(packets: list[RawPacket], newest: int | None) -> Iterator[Run]:
    start = nbytes = 0
    for stop, packet in enumerate(packets, 1):
        nbytes += len(packet.data)
        if nbytes >= MOST_RUN_BYTES or stop - start == MOST_RUN_PACKETS or stop == len(packets):
            yield Run(packets[start:stop], newest)
            start, nbytes = stop, 0
