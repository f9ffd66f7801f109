"""The link that sends a source's packets as they are, and outlasts a rebuild or a restart of the server."""

import json
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np

from boxwright_client import contract, wire
from boxwright_client.back_off import BackOff
from boxwright_client.errors import BoxwrightError, ModelNotFoundError, ServerError, ServerUnavailableError
from boxwright_client.grpc_transport import GrpcTransport
from boxwright_client.session import Session
from boxwright_client.transport import Call, Query, Reply
from boxwright_client.video import protocol
from boxwright_client.video.conversion import orientation_of
from boxwright_client.video.decoding import Packet, RawPacket
from boxwright_client.video.demuxing import Demuxer
from boxwright_client.video.display import Display
from boxwright_client.video.history import History
from boxwright_client.video.link import MOST_RUN_BYTES, USUAL_RUNS, Run, Seen
from boxwright_client.video.pixel_follower import PixelFollower
from boxwright_client.video.protocol import Fate, VideoParameters
from boxwright_client.video.sequence import PacketSequence, SequenceLostError
from boxwright_client.wire import ModelDescription

_MOST_FRAMES_WITH_PIXELS = 4
_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 0.5
_FULL_RANGE = 2  # FFmpeg's number


class _Sent(NamedTuple):
    packets: list[RawPacket]
    newest: int | None
    is_last: bool


def server_decodes(session: Session, model: str, demuxer: Demuxer) -> bool:
    if not (isinstance(session.transport, GrpcTransport) and demuxer.has_display_times):
        return False
    call = Call(session.timeout_s)
    # The second try is for a rebuild between the two questions.
    for _ in range(2):
        if (name := session.describe_again(model, call).video_model) is None:
            return False
        # Someone's own Triton may have been told to load the detector alone.
        with suppress(ModelNotFoundError):
            codecs = session.transport.model_config(name, "", call).parameters[protocol.CODECS_PARAMETER]
            return demuxer.bitstream.codec in json.loads(codecs)
    return False


class ServerDecoding:
    def __init__(
        self, session: Session, query: Query, demuxer: Demuxer, max_fps: float | None, keeps_pixels: bool
    ) -> None:
        self.most_frames = _MOST_FRAMES_WITH_PIXELS if keeps_pixels else protocol.MOST_NEWEST
        # The server decodes a second group of pictures beside the first, once it has been sent that far.
        self.most_runs = USUAL_RUNS if keeps_pixels else protocol.MOST_UNANSWERED
        self._session, self._query = session, query
        self._bitstream, self._context = demuxer.bitstream, demuxer.context
        self._parameters = _parameters_of(demuxer, max_fps)
        self._orientation: Display | None = None
        self._follower = PixelFollower(self._parameters) if keeps_pixels else None
        self._awaiting_pixels: deque[Seen] = deque()
        self._hidden: set[int] = set()  # a clip that was trimmed without encoding starts with such frames
        self._unanswered: deque[_Sent] = deque()
        self._history = History()
        self._repeats_through = self._history.reported
        self._needs_header = self._is_first_run = True
        self._closed = threading.Event()
        self._model, self._sequence = self._open(session.describe(query.model, Call(session.timeout_s)))

    def send(self, run: Run) -> None:
        if self._orientation is None and (found := self._find_orientation(run.packets)):
            self._orientation = found
            self._parameters = self._parameters._replace(rotation=found.rotation, mirrored=found.mirrored)
        self._hidden.update(packet.pts or 0 for packet in run.packets if packet.is_discard)
        sent = _Sent(list(map(self._bitstream.take, run.packets)), run.newest, run.is_last)
        if self._follower:
            self._follower.add(self._with_header(sent.packets, self._is_first_run), run.is_last)
        self._is_first_run = False
        self._unanswered.append(sent)
        self._transmit(sent)

    def receive(self) -> list[Seen]:
        try:
            reply = self._sequence.receive()
        except SequenceLostError as error:
            reply = self._carry_on(error)
        times = np.frombuffer(reply.outputs[protocol.FRAME_TIMES], np.int64).tolist()
        fates = list(map(Fate, reply.outputs[protocol.FRAME_FATES]))
        self._history.add(self._unanswered.popleft().packets, times)
        reply = reply._replace(version=self._model.versions[0])
        found = iter(wire.read_detections(reply, self._model, self._query) if Fate.DETECTED in fates else ())
        seen = [
            Seen(timestamp, fate, next(found) if fate == Fate.DETECTED else None)
            for timestamp, fate in zip(times, fates, strict=True)
        ]
        new = [
            each
            for each in seen
            if each.timestamp > self._repeats_through and each.timestamp not in self._hidden
        ]
        return list(self._with_pixels(self._follower, new)) if self._follower else new

    def close(self) -> None:
        self._closed.set()
        self._sequence.close()

    def _open(self, model: ModelDescription) -> tuple[ModelDescription, PacketSequence]:
        transport = self._session.transport
        if model.video_model is None or not isinstance(transport, GrpcTransport):
            raise ServerError(f"{model.name!r} has been replaced by a model that takes no video")
        wanted = [name for name in model.outputs if self._query.masks or name != contract.DET_MASKS]
        outputs = (
            () if len(wanted) == len(model.outputs) else (*wanted, protocol.FRAME_TIMES, protocol.FRAME_FATES)
        )
        self._needs_header = True
        return model, PacketSequence(transport, model.video_model, outputs, self._session.timeout_s)

    def _transmit(self, sent: _Sent) -> None:
        own = self._parameters._replace(newest=sent.newest)
        packets = self._with_header(sent.packets, self._needs_header)
        self._needs_header = self._needs_header and not packets
        self._sequence.send(packets, self._query.parameters.to_wire() | own.to_wire(), sent.is_last)

    def _with_header(self, packets: list[RawPacket], is_needed: bool) -> list[RawPacket]:
        if not (is_needed and packets):
            return packets
        return [packets[0]._replace(data=self._bitstream.header + packets[0].data), *packets[1:]]

    def _carry_on(self, error: SequenceLostError) -> Reply:
        """The oldest run's reply, from a new sequence."""
        call, back_off = Call(self._session.timeout_s), BackOff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S, jitter=0.5)
        self._repeats_through = self._history.reported
        while self._history.is_whole and call.remaining_s > back_off.pause_s:
            self._sequence.close()
            if self._closed.wait(back_off.next_pause_s()):
                raise BoxwrightError("the video was closed")
            self._model, self._sequence = self._open(
                self._session.describe_again(self._query.model, Call(call.remaining_s))
            )
            try:
                return self._replay()
            except SequenceLostError as again:
                error = again
        raise ServerUnavailableError(f"the server lost this video, and could not take it up again ({error})")

    def _replay(self) -> Reply:
        done, held = self._history.split()
        for packets in _in_runs(done):
            self._transmit(_Sent(packets, 0, False))
            self._sequence.receive()
        oldest, *later = self._unanswered
        for sent in [oldest._replace(packets=held + oldest.packets), *later]:
            self._transmit(sent)
        return self._sequence.receive()

    def _find_orientation(self, packets: Sequence[Packet]) -> Display | None:
        """PyAV shows it only on a decoded frame."""
        for packet in packets:
            if packet.is_keyframe:
                with suppress(av.FFmpegError):
                    for frame in [*self._context.decode(packet), *self._context.decode(None)]:
                        return orientation_of(frame)
                self._context.flush_buffers()
        return None

    def _with_pixels(self, follower: PixelFollower, seen: list[Seen]) -> Iterator[Seen]:
        """The server's decoder may give a frame a packet or two sooner than ours."""
        waiting = self._awaiting_pixels
        waiting += seen
        while waiting and follower.reach(waiting[0].timestamp):
            each = waiting.popleft()
            if each.detections is None:
                yield each
            elif (pixels := follower.pixels(each.timestamp, self._orientation or Display())) is None:
                yield Seen(each.timestamp, Fate.DAMAGED)
            else:
                yield each._replace(pixels=pixels)


def _parameters_of(demuxer: Demuxer, max_fps: float | None) -> VideoParameters:
    context = demuxer.context
    parameters = VideoParameters(
        demuxer.bitstream.codec,
        int(context.colorspace),
        context.color_range == _FULL_RANGE,
        pixel_aspect=demuxer.pixel_aspect,
        low_latency=demuxer.is_live,
        max_fps=max_fps,
    )
    if context.color_trc not in protocol.HDR_TRANSFERS:
        return parameters
    return parameters._replace(transfer=int(context.color_trc), primaries=int(context.color_primaries))


def _in_runs(packets: list[RawPacket]) -> Iterator[list[RawPacket]]:
    start = nbytes = 0
    for stop, packet in enumerate(packets, 1):
        nbytes += len(packet.data)
        if nbytes >= MOST_RUN_BYTES or stop - start == protocol.MOST_PACKETS or stop == len(packets):
            yield packets[start:stop]
            start, nbytes = stop, 0
