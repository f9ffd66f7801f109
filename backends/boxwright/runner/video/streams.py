"""The event loop's side of the streams: it admits and ends them, submits their frames, and answers."""

import itertools
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.runner.batcher import QueuedJob
from boxwright.runner.messages import Lost, Outcome, PacketRun, Refused, Result, VideoAnswer, VideoCall
from boxwright.runner.scheduler import Scheduler
from boxwright.runner.video.stream import DecoderThread, DecodeTask, FrameBudget, Stream
from boxwright.usage import Count, Usage
from boxwright_client.video.protocol import MOST_UNANSWERED, Fate, VideoParameters

_COUNTS: dict[Fate, Count] = {
    Fate.DETECTED: "video_frames",
    Fate.THINNED: "video_frames_thinned",
    Fate.DROPPED: "video_frames_dropped",
    Fate.DAMAGED: "video_frames_damaged",
}
# So that decoders can fill a batch while their last is in the network.
_BATCHES_AHEAD = 2
# A batch costs Python as much as several frames do, so frames wait this long for others.
_GATHERING_S = 0.003
# One decoder gets only one of a GPU's video engines. More streams than this keep them busy anyway.
_MOST_STREAMS_WITH_TWO_DECODERS = 3


class FrontLink(Hashable, Protocol):
    def reply(self, message: list[VideoAnswer]) -> None: ...


@dataclass(slots=True)
class _StreamState:
    front: FrontLink
    sequence: int | str
    unanswered: deque[list[DecodeTask]] = field(default_factory=deque)  # the parts of each run
    answered_at: float = 0.0
    has_fallen_back: bool = False


class VideoStreams:
    """For the event loop's thread alone."""

    def __init__(self, manifest: Manifest, device: int, scheduler: Scheduler) -> None:
        self.usage = Usage()
        self._manifest, self._device, self._scheduler = manifest, device, scheduler
        self._limits = limits = manifest.serving.limits
        self._batch = manifest.serving.largest_lane_batch
        self._budget = FrameBudget(_BATCHES_AHEAD * limits.decode_budget_bytes, _BATCHES_AHEAD * self._batch)
        self._unanswered, self._taken_at = 0, 0.0
        self._open: dict[tuple[FrontLink, int | str], Stream] = {}
        self._entries: dict[Stream, _StreamState] = {}  # the open ones, and ended ones that still owe answers
        self._handed_over: deque[tuple[Stream, DecodeTask, Picture | None]] = deque()
        self._answers: dict[FrontLink, list[VideoAnswer]] = {}
        self._tokens = itertools.count()

    @property
    def count(self) -> int:
        return len(self._entries)

    @property
    def is_busy(self) -> bool:
        """While it is, the loop polls for frames. Waking it for each would pass Python's lock to and fro."""
        return self._unanswered > 0

    def submit(self, front: FrontLink, call: VideoCall) -> None:
        for run in call.runs:
            if failure := self._admit(front, run):
                self._answer(front, VideoAnswer(run.number, failure=failure))
        for sequence in call.broken:
            if stream := self._open.get((front, sequence)):
                self._end(stream, abandon=False)

    def take_frames(self) -> None:
        now = time.monotonic()
        if len(self._handed_over) < self._batch and now < self._taken_at + _GATHERING_S:
            return
        while self._handed_over:
            self._taken_at = now
            stream, work, picture = self._handed_over.popleft()
            if picture:
                self._detect(stream, work, picture)
            else:
                self._note_progress(stream, work)

    def send_answers(self) -> None:
        while self._answers:
            front, answers = self._answers.popitem()
            front.reply(answers)

    def drop_front(self, front: FrontLink) -> None:
        for (owner, _), stream in list(self._open.items()):
            if owner is front:
                self._end(stream, abandon=True)

    def keep_house(self) -> None:
        """Ends idle streams, since Triton does not say when a client has gone."""
        idle_since = time.monotonic() - self._limits.stream_idle_seconds
        for stream, entry in list(self._entries.items()):
            if not entry.unanswered and entry.answered_at < idle_since:
                self._end(stream, abandon=True)
                self.usage.count("video_streams_expired", 1)

    def _admit(self, front: FrontLink, run: PacketRun) -> Refused | Lost | None:
        stream = self._open.get((front, run.sequence))
        if run.starts:
            if stream:
                self._end(stream, abandon=True)
            if self.count >= self._limits.max_streams:
                message = (
                    f"this model has its limit of {self._limits.max_streams} video streams (--max-streams)"
                )
                return Refused("streams", message)
            stream = self._open[front, run.sequence] = self._new_stream(run.parameters)
            self._entries[stream] = _StreamState(front, run.sequence)
        if stream is None:
            return Lost("unknown")
        entry = self._entries[stream]
        # The request that ends a stream is allowed beyond the limit.
        if len(entry.unanswered) >= MOST_UNANSWERED + run.ends:
            self._end(stream, abandon=False)
            message = f"a stream may have {MOST_UNANSWERED} requests unanswered: wait before sending more"
            return Refused("too_large", message)
        self._unanswered += 1
        entry.unanswered.append(stream.put(run, self.count <= _MOST_STREAMS_WITH_TWO_DECODERS))
        if run.ends:
            self._end(stream, abandon=False)
        return None

    def _new_stream(self, parameters: VideoParameters) -> Stream:
        def hand_over(work: DecodeTask, picture: Picture | None) -> None:
            """On a decoder's thread."""
            self._handed_over.append((stream, work, picture))

        new_decoder = partial(
            DecoderThread, self._manifest, self._device, parameters, self._budget, hand_over
        )
        stream = Stream(parameters, new_decoder)
        return stream

    def _detect(self, stream: Stream, work: DecodeTask, picture: Picture) -> None:
        # No front's token has this form, so no client can ask for the result.
        job = replace(work.run.job, token=b"frame %d" % next(self._tokens))
        self._scheduler.submit([QueuedJob(job, None, picture)])
        detected = partial(self._detected, stream, work, picture, len(work.outcomes))
        work.outcomes.append(None)
        work.unfinished += 1
        self._scheduler.results.collect([job.token], False, detected)

    def _detected(
        self, stream: Stream, work: DecodeTask, picture: Picture, place: int, outcomes: list[Outcome]
    ) -> None:
        (work.outcomes[place],) = outcomes
        self._budget.give_back(work.decoder, picture)
        self._note_progress(stream, work)

    def _note_progress(self, stream: Stream, work: DecodeTask) -> None:
        """Runs are answered in order, so a failure in a later one cannot cost an earlier one its frames."""
        work.unfinished -= 1
        if work.unfinished:
            return
        entry = self._entries[stream]
        while entry.unanswered and not any(part.unfinished for part in entry.unanswered[0]):
            parts, entry.answered_at = entry.unanswered.popleft(), time.monotonic()
            self._unanswered -= 1
            self._answer(entry.front, answer := _joined(parts))
            for fate in set(answer.fates):
                self.usage.count(_COUNTS[Fate(fate)], answer.fates.count(fate))
            if not entry.has_fallen_back and any(part.has_fallen_back for part in parts):
                entry.has_fallen_back = True
                self.usage.count("video_decoder_fallbacks", 1)
            if answer.failure or self._open.get((entry.front, entry.sequence)) is not stream:
                self._end(stream, abandon=bool(answer.failure))

    def _end(self, stream: Stream, abandon: bool) -> None:
        entry = self._entries[stream]
        if self._open.get((entry.front, entry.sequence)) is stream:
            del self._open[entry.front, entry.sequence]
        stream.close(abandon)
        if not entry.unanswered:
            del self._entries[stream]

    def _answer(self, front: FrontLink, answer: VideoAnswer) -> None:
        self._answers.setdefault(front, []).append(answer)


def _joined(parts: list[DecodeTask]) -> VideoAnswer:
    outcomes = [outcome for part in parts for outcome in (part.failure, *part.outcomes)]
    return VideoAnswer(
        parts[0].run.number,
        [timestamp for part in parts for timestamp in part.times],
        b"".join([part.fates for part in parts]),
        [outcome for outcome in outcomes if isinstance(outcome, Result)],
        next((outcome for outcome in outcomes if isinstance(outcome, Refused | Lost)), None),
    )
