"""One stream's thread. It decodes, so a slow or damaged stream holds up no other."""

import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from queue import SimpleQueue

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Lost, Outcome, Refused, VideoRun
from boxwright.runner.video.frame_budget import FrameBudget
from boxwright_client.video.protocol import Fate


@dataclass(slots=True, eq=False)
class Work:
    """A run, and its answer so far. The stream's thread writes the frames, and the loop the outcomes."""

    run: VideoRun
    times: list[int] = field(default_factory=list)
    fates: bytearray = field(default_factory=bytearray)
    failure: Refused | Lost | None = None
    fallbacks: int = 0  # from NVDEC to software
    outcomes: list[Outcome | None] = field(default_factory=list)
    unfinished: int = 1  # its decoding, and each frame that is in the network


# A frame of this work to be detected, or None once all are decoded.
HandOver = Callable[["Stream", Work, Picture | None], None]


class Stream:
    def __init__(self, manifest: Manifest, device: int, budget: FrameBudget, hand_over: HandOver) -> None:
        self._manifest, self._device = manifest, device
        self._budget, self._hand_over = budget, hand_over
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._is_abandoned = False
        threading.Thread(target=self._run, name="video", daemon=True).start()

    def put(self, work: Work) -> None:
        self._queue.put(work)

    def close(self, abandon: bool) -> None:
        """After the work that it has, unless that is abandoned."""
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

                    decoder = decoder or StreamDecoder(self._manifest, self._device, work.run.parameters)
                    self._pass_on(work, decoder.frames(work.run))
            except RefusalError as refusal:
                failure = Refused(refusal.cause, str(refusal))
            except Exception:
                traceback.print_exc()
                failure = Lost("failed")
            work.failure = failure = failure or (Lost("unknown") if self._is_abandoned else None)
            work.fallbacks = decoder.take_fallbacks() if decoder else 0
            self._hand_over(self, work, None)

    def _pass_on(self, work: Work, frames: Iterable[tuple[int, Fate, Picture | None]]) -> None:
        for timestamp, fate, picture in frames:
            if self._is_abandoned:
                return
            work.times.append(timestamp)
            work.fates.append(fate)
            if picture:
                self._budget.take(self, picture)
                self._hand_over(self, work, picture)
