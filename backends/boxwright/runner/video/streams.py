"""The event loop's side of the streams: it admits and ends them, submits their frames, and answers."""

import itertools
import math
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
from boxwright.runner.messages import (
    Lost,
    Outcome,
    PacketRequest,
    PacketRun,
    Refused,
    Result,
    RunAnswer,
    VideoAnswer,
    VideoCall,
)
from boxwright.runner.scheduler import Scheduler
from boxwright.runner.video.stream import DecoderPool, DecodeTask, FrameBudget, StreamDecoders
from boxwright.usage import Count, Usage
from boxwright_client.video.protocol import MOST_UNANSWERED, Fate, Limit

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
# A request of many streams waits only briefly for its slowest, since its client sends nothing meanwhile. What
# is not ready goes in a later reply. Once answers are late anyway, fewer requests leave more time for frames.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S, _WAIT_BY_LATENESS = 0.008, 0.05, 0.15
# Live streams may have as many frames in the network as it gets through in this time.
_NETWORK_QUEUE_S = 0.2
# Beside a GPU, a loop that takes this long to come round lacks a core, or Python's lock.
_STARVED_TURN_S = 0.01


class FrontLink(Hashable, Protocol):
    def reply(self, message: list[VideoAnswer]) -> None: ...


@dataclass(slots=True, eq=False)
class _Run:
    tasks: list[DecodeTask] = field(default_factory=list)
    answer: RunAnswer | None = None
    came_at: float = field(default_factory=time.monotonic)


@dataclass(slots=True, eq=False)
class _Request:
    number: int
    runs: list[_Run]
    answer_by: float


@dataclass(slots=True, eq=False)
class _Sequence:
    front: FrontLink
    open_streams: dict[int, "_Stream"] = field(default_factory=dict)
    requests: deque[_Request] = field(default_factory=deque)
    owed: list[_Run] = field(default_factory=list)  # of requests that were answered without them
    used_at: float = 0.0


@dataclass(slots=True, eq=False)
class _Stream:
    sequence: _Sequence
    number: int
    decoders: StreamDecoders
    unanswered: deque[_Run] = field(default_factory=deque)
    answered_at: float = 0.0
    has_fallen_back: bool = False

    @property
    def is_open(self) -> bool:
        return self.sequence.open_streams.get(self.number) is self


class LoadGauge:
    """Tells what holds live streams back, from where the time of the last few seconds went."""

    _MEMORY = 0.8  # from one reading to the next

    def __init__(self, is_on_gpu: bool) -> None:
        self._limit: Limit = "decoder"
        self.turns = 0  # of the event loop
        self._is_on_gpu, self._read_at = is_on_gpu, time.monotonic()
        self._busy_s = self._waited_s = 0.0

    def add(self, task: DecodeTask) -> None:
        self._busy_s += task.busy_s
        self._waited_s += task.waited_s

    def limit_of(self, task: DecodeTask) -> Limit:
        if task.is_starting:
            return "start"
        # Frames from the CPU are slow to bring to the GPU, which looks like a slow network.
        return "decoder" if task.fallback == "refused" else self._limit

    def read(self) -> None:
        now = time.monotonic()
        if self._is_on_gpu and now - self._read_at > self.turns * _STARVED_TURN_S:
            self._limit = "cores"
        else:
            self._limit = "network" if 2 * self._waited_s > self._busy_s else "decoder"
        self.turns, self._read_at = 0, now
        self._busy_s *= self._MEMORY
        self._waited_s *= self._MEMORY


class VideoStreams:
    """For the event loop's thread alone."""

    def __init__(self, manifest: Manifest, device: int, scheduler: Scheduler) -> None:
        self.usage = Usage()
        self._scheduler = scheduler
        self._limits = limits = manifest.serving.limits
        self._batch = manifest.serving.largest_lane_batch
        budget = FrameBudget(_BATCHES_AHEAD * limits.decode_budget_bytes, _BATCHES_AHEAD * self._batch)
        self._pool = DecoderPool(manifest, device, budget)
        self._gauge = LoadGauge(manifest.serving.device == "gpu")
        self._sequences: dict[tuple[FrontLink, int | str], _Sequence] = {}
        self._asking: set[_Sequence] = set()  # those with a request to answer
        self._streams: set[_Stream] = set()  # the open ones, and ended ones that still owe answers
        self._owners: dict[DecodeTask, _Stream] = {}
        self._taken_at = 0.0
        self._tokens = itertools.count()

    @property
    def count(self) -> int:
        return len(self._streams)

    @property
    def is_busy(self) -> bool:
        """While it is, the loop polls for frames. Waking it for each would pass Python's lock to and fro."""
        return bool(self._owners)

    def submit(self, front: FrontLink, call: VideoCall) -> None:
        for request in call.requests:
            key = front, request.sequence
            if request.starts:
                self._end_sequence(key)
                self._sequences[key] = _Sequence(front)
            if sequence := self._sequences.get(key):
                self._take(sequence, request)
            else:
                front.reply([VideoAnswer(request.number, failure=Lost("unknown"))])
            if request.ends:
                self._end_sequence(key, abandon=False)

    def take_frames(self) -> None:
        now, decoded = time.monotonic(), self._pool.decoded
        self._gauge.turns += 1
        if not decoded or (len(decoded) < self._batch and now < self._taken_at + _GATHERING_S):
            return
        self._taken_at = now
        pictures: dict[DecodeTask, list[Picture]] = {}
        ended = []
        while decoded:
            task, picture = decoded.popleft()
            if picture:
                pictures.setdefault(task, []).append(picture)
            else:
                ended.append(task)
        for task, its_own in pictures.items():
            self._detect(task, its_own)
        for task in ended:
            self._gauge.add(task)
            self._note_progress(task)

    def send_answers(self) -> None:
        if not self._asking:
            return
        now = time.monotonic()
        answers: dict[FrontLink, list[VideoAnswer]] = {}
        for sequence in list(self._asking):
            while sequence.requests:
                request = sequence.requests[0]
                runs = sequence.owed + request.runs
                if now < request.answer_by and not all(run.answer for run in reversed(runs)):
                    break
                sequence.requests.popleft()
                sequence.owed, sequence.used_at = [run for run in runs if not run.answer], now
                answer = VideoAnswer(request.number, [run.answer for run in runs if run.answer])
                answers.setdefault(sequence.front, []).append(answer)
            else:
                self._asking.remove(sequence)
        for front, its_own in answers.items():
            front.reply(its_own)

    def drop_front(self, front: FrontLink) -> None:
        for key in [key for key in self._sequences if key[0] is front]:
            self._end_sequence(key)

    def keep_house(self) -> None:
        """Ends idle streams, since Triton does not say when a client has gone."""
        idle_since = time.monotonic() - self._limits.stream_idle_seconds
        for stream in list(self._streams):
            if not stream.unanswered and stream.answered_at < idle_since:
                self._end(stream, abandon=True)
                self.usage.count("video_streams_expired", 1)
        for key, sequence in list(self._sequences.items()):
            if not (sequence.open_streams or sequence.requests) and sequence.used_at < idle_since:
                self._end_sequence(key)
        self._gauge.read()
        seconds_a_picture = self._scheduler.seconds_a_picture or _NETWORK_QUEUE_S
        budget = self._pool.budget
        # One small batch says little of what the network can do, so this falls only by halves.
        budget.most_live_frames = max(
            round(_NETWORK_QUEUE_S / seconds_a_picture), budget.most_live_frames // 2
        )

    def _take(self, sequence: _Sequence, request: PacketRequest) -> None:
        runs = [self._start(sequence, run) for run in request.runs]
        for answer in request.refused:
            runs.append(_Run(answer=answer))
            if stream := sequence.open_streams.get(answer.stream):
                self._end(stream, abandon=False)
        now = time.monotonic()
        late_s = now - sequence.owed[0].came_at if sequence.owed else 0
        wait_s = min(max(_SHORTEST_WAIT_S, _WAIT_BY_LATENESS * late_s), _LONGEST_WAIT_S)
        answer_by = now + wait_s if request.is_shared and not request.ends else math.inf
        sequence.requests.append(_Request(request.number, runs, answer_by))
        self._asking.add(sequence)

    def _start(self, sequence: _Sequence, run: PacketRun) -> _Run:
        stream = self._admit(sequence, run)
        if not isinstance(stream, _Stream):
            return _Run(answer=RunAnswer(run.stream, failure=stream))
        started = _Run(stream.decoders.put(run, self.count <= _MOST_STREAMS_WITH_TWO_DECODERS))
        stream.unanswered.append(started)
        for task in started.tasks:
            self._owners[task] = stream
        if run.ends:
            self._end(stream, abandon=False)
        return started

    def _admit(self, sequence: _Sequence, run: PacketRun) -> _Stream | Refused | Lost:
        stream = sequence.open_streams.get(run.stream)
        if run.starts:
            if stream:
                self._end(stream, abandon=True)
            if self.count >= (most := self._limits.max_streams):
                return Refused("streams", f"this model has its limit of {most} video streams (--max-streams)")
            stream = _Stream(sequence, run.stream, StreamDecoders(run.parameters, self._pool))
            sequence.open_streams[run.stream] = stream
            self._streams.add(stream)
        if stream is None:
            return Lost("unknown")
        # The request that ends a stream is allowed beyond the limit.
        if len(stream.unanswered) >= MOST_UNANSWERED + run.ends:
            self._end(stream, abandon=False)
            message = f"a stream may have {MOST_UNANSWERED} requests unanswered: wait before sending more"
            return Refused("too_large", message)
        return stream

    def _detect(self, task: DecodeTask, pictures: list[Picture]) -> None:
        # No front's token has this form, so no client can ask for the result.
        jobs = [replace(task.run.job, token=b"frame %d" % next(self._tokens)) for _ in pictures]
        self._scheduler.submit([QueuedJob(job, None, each) for job, each in zip(jobs, pictures, strict=True)])
        detected = partial(self._detected, task, pictures, len(task.outcomes))
        task.outcomes += [None] * len(pictures)
        task.unfinished += 1
        self._scheduler.results.collect([job.token for job in jobs], False, detected)

    def _detected(
        self, task: DecodeTask, pictures: list[Picture], place: int, outcomes: list[Outcome]
    ) -> None:
        task.outcomes[place : place + len(outcomes)] = outcomes
        for picture in pictures:
            self._pool.budget.give_back(task.decoder, picture)
        self._note_progress(task)

    def _note_progress(self, task: DecodeTask) -> None:
        """Runs are answered in order, so a failure in a later one cannot cost an earlier one its frames."""
        task.unfinished -= 1
        if task.unfinished:
            return
        stream = self._owners.pop(task)
        while stream.unanswered and not any(each.unfinished for each in stream.unanswered[0].tasks):
            run, stream.answered_at = stream.unanswered.popleft(), time.monotonic()
            tasks, run.tasks = run.tasks, []
            run.answer = answer = _joined(tasks)
            for fate in set(answer.fates):
                self.usage.count(_COUNTS[Fate(fate)], answer.fates.count(fate))
            if Fate.DROPPED in answer.fates and tasks[0].run.parameters.newest is None:
                answer.limit = self._gauge.limit_of(tasks[0])
            if not stream.has_fallen_back and tasks[-1].fallback:
                stream.has_fallen_back = True
                self.usage.count("video_decoder_fallbacks", 1)
            if answer.failure or not stream.is_open:
                self._end(stream, abandon=bool(answer.failure))

    def _end_sequence(self, key: tuple[FrontLink, int | str], abandon: bool = True) -> None:
        if sequence := self._sequences.pop(key, None):
            for stream in list(sequence.open_streams.values()):
                self._end(stream, abandon)

    def _end(self, stream: _Stream, abandon: bool) -> None:
        if stream.is_open:
            del stream.sequence.open_streams[stream.number]
        stream.decoders.close(abandon)
        if not stream.unanswered:
            self._streams.discard(stream)


def _joined(tasks: list[DecodeTask]) -> RunAnswer:
    outcomes = [outcome for task in tasks for outcome in (task.failure, *task.outcomes)]
    results = [outcome for outcome in outcomes if isinstance(outcome, Result)]
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, Refused | Lost)), None):
        return RunAnswer(tasks[0].run.stream, failure=failure)
    times = [timestamp for task in tasks for timestamp in task.times]
    return RunAnswer(tasks[0].run.stream, times, b"".join([task.fates for task in tasks]), results)
