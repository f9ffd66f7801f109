"""The event loop's side of the streams: it admits and ends them, submits their frames, and answers."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.runner.batcher import Task
from boxwright.runner.messages import Lost, Outcome, Refused, Result, VideoAnswer, VideoCall, VideoRun
from boxwright.runner.scheduler import Scheduler
from boxwright.runner.video.frame_budget import FrameBudget
from boxwright.runner.video.stream import Stream, Work
from boxwright.usage import Count, Usage
from boxwright_client.video.protocol import MOST_UNANSWERED, Fate

_COUNTS: dict[Fate, Count] = {
    Fate.DETECTED: "video_frames",
    Fate.THINNED: "video_frames_thinned",
    Fate.DROPPED: "video_frames_dropped",
    Fate.DAMAGED: "video_frames_damaged",
}
# So that one stream can fill a batch while its last is in the network.
_BATCHES_A_STREAM = 2


class VideoFront(Hashable, Protocol):
    def reply(self, message: list[VideoAnswer]) -> None: ...


@dataclass(slots=True)
class _Entry:
    front: VideoFront
    sequence: int | str
    unanswered: int = 0
    answered_at: float = 0.0


class VideoStreams:
    """For the event loop's thread alone."""

    def __init__(
        self, manifest: Manifest, device: int, scheduler: Scheduler, wake: Callable[[], object]
    ) -> None:
        self.usage = Usage()
        self._manifest, self._device, self._scheduler, self._wake = manifest, device, scheduler, wake
        self._limits = limits = manifest.serving.limits
        most_frames = _BATCHES_A_STREAM * manifest.serving.largest_lane_batch
        self._budget = FrameBudget(limits.decode_budget_bytes, most_frames)
        self._open: dict[tuple[VideoFront, int | str], Stream] = {}
        self._entries: dict[Stream, _Entry] = {}  # those too that have ended, and owe answers
        self._handed_over: deque[tuple[Stream, Work, Picture | None]] = deque()
        self._answers: dict[VideoFront, list[VideoAnswer]] = {}
        self._tokens = itertools.count()

    @property
    def count(self) -> int:
        return len(self._entries)

    def submit(self, front: VideoFront, call: VideoCall) -> None:
        for run in call.runs:
            if failure := self._admit(front, run):
                self._answer(front, VideoAnswer(run.number, failure=failure))
        for sequence in call.broken:
            if stream := self._open.get((front, sequence)):
                self._end(stream, abandon=False)

    def take_frames(self) -> None:
        while self._handed_over:
            stream, work, picture = self._handed_over.popleft()
            if picture:
                self._detect(stream, work, picture)
            else:
                self._note_progress(stream, work)

    def send_answers(self) -> None:
        while self._answers:
            front, answers = self._answers.popitem()
            front.reply(answers)

    def drop_front(self, front: VideoFront) -> None:
        for (owner, _), stream in list(self._open.items()):
            if owner is front:
                self._end(stream, abandon=True)

    def keep_house(self) -> None:
        """Triton says nothing of a client that has gone."""
        idle_since = time.monotonic() - self._limits.stream_idle_seconds
        for stream, entry in list(self._entries.items()):
            if not entry.unanswered and entry.answered_at < idle_since:
                self._end(stream, abandon=True)
                self.usage.count("video_streams_expired", 1)

    def _admit(self, front: VideoFront, run: VideoRun) -> Refused | Lost | None:
        stream = self._open.get((front, run.sequence))
        if run.starts:
            if stream:
                self._end(stream, abandon=True)
            if self.count >= self._limits.max_streams:
                message = (
                    f"this model has its limit of {self._limits.max_streams} video streams (--max-streams)"
                )
                return Refused("streams", message)
            stream = self._open[front, run.sequence] = Stream(
                self._manifest, self._device, self._budget, self._hand_over
            )
            self._entries[stream] = _Entry(front, run.sequence)
        if stream is None:
            return Lost("unknown")
        entry = self._entries[stream]
        # One more may come to end it.
        if entry.unanswered >= MOST_UNANSWERED + run.ends:
            self._end(stream, abandon=False)
            message = f"a stream may have {MOST_UNANSWERED} requests unanswered: wait before sending more"
            return Refused("too_large", message)
        entry.unanswered += 1
        stream.put(Work(run))
        if run.ends:
            self._end(stream, abandon=False)
        return None

    def _hand_over(self, stream: Stream, work: Work, picture: Picture | None) -> None:
        """On the stream's thread."""
        self._handed_over.append((stream, work, picture))
        self._wake()

    def _detect(self, stream: Stream, work: Work, picture: Picture) -> None:
        # No front's token has this form, so no client can ask for the result.
        job = replace(work.run.job, token=b"frame %d" % next(self._tokens))
        self._scheduler.submit([Task(job, None, picture)])
        detected = partial(self._detected, stream, work, picture, len(work.outcomes))
        work.outcomes.append(None)
        work.unfinished += 1
        self._scheduler.results.collect([job.token], False, detected)

    def _detected(
        self, stream: Stream, work: Work, picture: Picture, place: int, outcomes: list[Outcome]
    ) -> None:
        (work.outcomes[place],) = outcomes
        self._budget.give_back(stream, picture)
        self._note_progress(stream, work)

    def _note_progress(self, stream: Stream, work: Work) -> None:
        work.unfinished -= 1
        if work.unfinished:
            return
        results = [outcome for outcome in work.outcomes if isinstance(outcome, Result)]
        failure = work.failure or next(
            (each for each in work.outcomes if isinstance(each, Refused | Lost)), None
        )
        entry = self._entries[stream]
        entry.unanswered, entry.answered_at = entry.unanswered - 1, time.monotonic()
        self._answer(
            entry.front, VideoAnswer(work.run.number, work.times, bytes(work.fates), results, failure)
        )
        for fate in set(work.fates):
            self.usage.count(_COUNTS[Fate(fate)], work.fates.count(fate))
        if work.fallbacks:
            self.usage.count("video_decoder_fallbacks", work.fallbacks)
        if failure or self._open.get((entry.front, entry.sequence)) is not stream:
            self._end(stream, abandon=bool(failure))

    def _end(self, stream: Stream, abandon: bool) -> None:
        entry = self._entries[stream]
        if self._open.get((entry.front, entry.sequence)) is stream:
            del self._open[entry.front, entry.sequence]
        stream.close(abandon)
        if not entry.unanswered:
            del self._entries[stream]

    def _answer(self, front: VideoFront, answer: VideoAnswer) -> None:
        self._answers.setdefault(front, []).append(answer)
