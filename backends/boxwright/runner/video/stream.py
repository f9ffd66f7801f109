"""One stream's decoding. It has threads of its own, so a slow or damaged stream holds up no other."""

import re
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from queue import SimpleQueue

from msgspec.structs import replace

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Lost, Outcome, PacketRun, Refused
from boxwright_client.video.protocol import Fate, VideoParameters

# A new decoder can start at a packet that has both sequence parameters and an IDR picture.
_UNITS = {
    "h264": (re.compile(rb"\0\0\x01[\x27\x47\x67]"), re.compile(rb"\0\0\x01[\x25\x45\x65]")),
    "hevc": (re.compile(rb"\0\0\x01\x42"), re.compile(rb"\0\0\x01[\x26\x28]")),
}
_HEADER_BYTES = 4096
# A decoder is flushed at the end of each turn, which makes short turns slow.
_FEWEST_PACKETS_A_TURN = 24


class FrameBudget:
    """Holds decoders back while the network is behind, since decoded frames are large.

    A stream with no frame in the network never waits, so one cannot starve another.
    """

    def __init__(self, most_bytes: int, most_frames_each: int) -> None:
        self._most_bytes, self._most_frames_each = most_bytes, most_frames_each
        self._lock = threading.Lock()
        self._bytes = 0
        self._frames: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, threading.Event] = {}

    def take(self, stream: Hashable, picture: Picture) -> None:
        nbytes, freed = _bytes_of(picture), None
        with self._lock:
            frames = self._frames[stream]
            if frames >= self._most_frames_each or (frames and self._bytes + nbytes > self._most_bytes):
                freed = self._waiting[stream] = threading.Event()
            self._frames[stream] += 1
            self._bytes += nbytes
        if freed:
            freed.wait()

    def give_back(self, stream: Hashable, picture: Picture) -> None:
        """Wakes only that stream's decoder, since waking them all would cost more than it gains."""
        with self._lock:
            self._bytes -= _bytes_of(picture)
            self._frames[stream] -= 1
            if not self._frames[stream]:
                del self._frames[stream]
            if freed := self._waiting.pop(stream, None):
                freed.set()


def _bytes_of(picture: Picture) -> int:
    return len(picture.content) if isinstance(picture.content, bytes) else picture.content.nbytes


class GroupCutter:
    """Cuts a recording's runs where closed groups of pictures start, so that two decoders can take turns."""

    def __init__(self, parameters: VideoParameters) -> None:
        # A camera has no backlog to share out, and `max_fps` needs one decoder to see every frame.
        is_wanted = not (parameters.low_latency or parameters.max_fps)
        self._units = _UNITS.get(parameters.codec, ()) if is_wanted else ()
        self._packets_this_turn = 0

    def parts(self, run: PacketRun, may_cut: bool) -> Iterator[PacketRun]:
        """Each but the last `ends` its decoder's turn."""
        start = 0
        if may_cut and self._units and run.parameters.newest is None:
            for at, is_key in enumerate(run.keys):
                is_due = is_key and self._packets_this_turn + at - start >= _FEWEST_PACKETS_A_TURN
                if is_due and all(unit.search(run.packets[at], 0, _HEADER_BYTES) for unit in self._units):
                    yield _part(run, slice(start, at), ends=True)
                    start, self._packets_this_turn = at, 0
        self._packets_this_turn += len(run.packets) - start
        yield _part(run, slice(start, None), run.ends)


def _part(run: PacketRun, span: slice, ends: bool) -> PacketRun:
    return replace(run, packets=run.packets[span], times=run.times[span], keys=run.keys[span], ends=ends)


@dataclass(slots=True, eq=False)
class DecodeTask:
    """A decoder's part of a run. That decoder's thread writes the frames, and the loop the outcomes."""

    run: PacketRun
    decoder: "DecoderThread"
    times: list[int] = field(default_factory=list)
    fates: bytearray = field(default_factory=bytearray)
    failure: Refused | Lost | None = None
    has_fallen_back: bool = False
    outcomes: list[Outcome | None] = field(default_factory=list)
    unfinished: int = 1  # its decoding, and each frame that is in the network


# A frame of this work to be detected, or None once all are decoded.
HandOver = Callable[[DecodeTask, Picture | None], None]


class Stream:
    """It has one decoder, or two that take turns."""

    def __init__(self, parameters: VideoParameters, new_decoder: Callable[[], "DecoderThread"]) -> None:
        self._cutter, self._new_decoder = GroupCutter(parameters), new_decoder
        self._decoders = [new_decoder()]

    def put(self, run: PacketRun, may_take_turns: bool) -> list[DecodeTask]:
        works: list[DecodeTask] = []
        for part in self._cutter.parts(run, may_take_turns):
            if works:
                current, *others = self._decoders
                self._decoders = [others[0] if others else self._new_decoder(), current]
            works.append(self._decoders[0].put(part))
        return works

    def close(self, abandon: bool) -> None:
        """After the work that it has, unless that is abandoned."""
        for decoder in self._decoders:
            decoder.close(abandon)


class DecoderThread:
    def __init__(
        self,
        manifest: Manifest,
        device: int,
        parameters: VideoParameters,
        budget: FrameBudget,
        hand_over: HandOver,
    ) -> None:
        self._manifest, self._device, self._parameters = manifest, device, parameters
        self._budget, self._hand_over = budget, hand_over
        self._queue: SimpleQueue[DecodeTask | None] = SimpleQueue()
        self._is_abandoned = False
        threading.Thread(target=self._run, name="video", daemon=True).start()

    def put(self, run: PacketRun) -> DecodeTask:
        self._queue.put(work := DecodeTask(run, self))
        return work

    def close(self, abandon: bool) -> None:
        self._is_abandoned |= abandon
        self._queue.put(None)

    def _run(self) -> None:
        decoder = None
        failure: Refused | Lost | None = None
        for work in iter(self._queue.get, None):
            try:
                if not failure:
                    # Here, so that the event loop never waits for FFmpeg to load, and only video loads it.
                    from boxwright.runner.video.decoder import StreamDecoder

                    decoder = decoder or StreamDecoder(self._manifest, self._device, self._parameters)
                    self._pass_on(work, decoder.frames(work.run))
            except RefusalError as refusal:
                failure = Refused(refusal.cause, str(refusal))
            except Exception:
                traceback.print_exc()
                failure = Lost("failed")
            work.failure = failure = failure or (Lost("unknown") if self._is_abandoned else None)
            work.has_fallen_back = decoder is not None and decoder.has_fallen_back
            self._hand_over(work, None)
        if decoder:
            decoder.close()

    def _pass_on(self, work: DecodeTask, frames: Iterable[tuple[int, Fate, Picture | None]]) -> None:
        for timestamp, fate, picture in frames:
            if self._is_abandoned:
                return
            work.times.append(timestamp)
            work.fates.append(fate)
            if picture:
                self._budget.take(self, picture)
                self._hand_over(work, picture)
