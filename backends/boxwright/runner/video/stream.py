"""One stream's threads. They decode, so a slow or damaged stream holds up no other."""

import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Lost, Outcome, PacketRun, Refused
from boxwright.runner.video.frame_budget import FrameBudget
from boxwright.runner.video.groups import GroupCutter
from boxwright_client.video.protocol import Fate, VideoParameters


@dataclass(slots=True, eq=False)
class Work:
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
HandOver = Callable[[Work, Picture | None], None]


class Stream:
    """It has one decoder, or two that take turns."""

    def __init__(self, parameters: VideoParameters, new_decoder: Callable[[], "DecoderThread"]) -> None:
        self._cutter, self._new_decoder = GroupCutter(parameters), new_decoder
        self._decoders = [new_decoder()]

    def put(self, run: PacketRun, may_take_turns: bool) -> list[Work]:
        works: list[Work] = []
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
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._is_abandoned = False
        threading.Thread(target=self._run, name="video", daemon=True).start()

    def put(self, run: PacketRun) -> Work:
        self._queue.put(work := Work(run, self))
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

    def _pass_on(self, work: Work, frames: Iterable[tuple[int, Fate, Picture | None]]) -> None:
        for timestamp, fate, picture in frames:
            if self._is_abandoned:
                return
            work.times.append(timestamp)
            work.fates.append(fate)
            if picture:
                self._budget.take(self, picture)
                self._hand_over(work, picture)
