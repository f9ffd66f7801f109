"""One stream's decoding. Streams take turns on a pool of threads, so a slow one holds up no other."""

import math
import re
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from boxwright.manifest import Manifest
from boxwright.pictures import Picture
from boxwright.refusal import RefusalError
from boxwright.runner.messages import Lost, Outcome, PacketRun, Refused
from boxwright.usage import Fallback
from boxwright_client.video.protocol import Fate, VideoParameters

if TYPE_CHECKING:
    from boxwright.runner.video.decoder import StreamDecoder

# A new decoder can start at a packet that has both sequence parameters and an IDR picture.
_UNITS = {
    "h264": (re.compile(rb"\0\0\x01[\x27\x47\x67]"), re.compile(rb"\0\0\x01[\x25\x45\x65]")),
    "hevc": (re.compile(rb"\0\0\x01\x42"), re.compile(rb"\0\0\x01[\x26\x28]")),
}
_HEADER_BYTES = 4096
# A decoder is flushed at the end of each turn, which makes short turns slow.
_FEWEST_PACKETS_A_TURN = 24
# A thread mostly waits for one of a GPU's video engines, so it takes several for each to keep them all busy.
_MOST_THREADS = 32
# A GPU opens one decoder at a time, so cameras that wait for theirs have threads of their own.
_OPENING_THREADS = 4
# It opens them far more slowly while it decodes. So while more than this many wait, new cameras give way.
_FEW_OPENINGS, _NEW_FOR_S = 8, 15.0


class FrameBudget:
    """Holds decoders back while the network is behind, since decoded frames are large.

    A stream with no frame in the network never waits, so one cannot starve another.
    """

    def __init__(self, most_bytes: int, most_frames_each: int) -> None:
        self.most_live_frames = (
            0  # in all, since a frame that has been decoded is not shed however late it is
        )
        self._most_bytes, self._most_frames_each = most_bytes, most_frames_each
        self._lock = threading.Lock()
        self._bytes = self._all_frames = 0
        self._frames: Counter[Hashable] = Counter()
        self._waiting: dict[Hashable, threading.Event] = {}

    def take(self, stream: Hashable, picture: Picture, is_live: bool) -> float:
        """The seconds that it waited."""
        nbytes, freed = _bytes_of(picture), None
        with self._lock:
            frames = self._frames[stream]
            is_full = self._bytes + nbytes > self._most_bytes or (
                is_live and self._all_frames >= self.most_live_frames
            )
            if frames >= self._most_frames_each or (frames and is_full):
                freed = self._waiting[stream] = threading.Event()
            self._frames[stream] += 1
            self._all_frames += 1
            self._bytes += nbytes
        if not freed:
            return 0
        started = time.monotonic()
        freed.wait()
        return time.monotonic() - started

    def give_back(self, stream: Hashable, picture: Picture) -> None:
        """Wakes only that stream's decoder, since waking them all would cost more than it gains."""
        with self._lock:
            self._bytes -= _bytes_of(picture)
            self._frames[stream] -= 1
            self._all_frames -= 1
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
        if may_cut and self._units and run.parameters.newest is None and run.due_at is None:
            for at, is_key in enumerate(run.keys):
                is_due = is_key and self._packets_this_turn + at - start >= _FEWEST_PACKETS_A_TURN
                if is_due and all(unit.search(run.packets[at], 0, _HEADER_BYTES) for unit in self._units):
                    yield _part(run, slice(start, at), ends=True)
                    start, self._packets_this_turn = at, 0
        self._packets_this_turn += len(run.packets) - start
        yield _part(run, slice(start, None), run.ends) if start else run


def _part(run: PacketRun, span: slice, ends: bool) -> PacketRun:
    return replace(run, packets=run.packets[span], times=run.times[span], keys=run.keys[span], ends=ends)


@dataclass(slots=True, eq=False)
class DecodeTask:
    """A decoder's part of a run. A thread of the pool writes the frames, and the loop the outcomes."""

    run: PacketRun
    decoder: "DecoderQueue"
    times: list[int] = field(default_factory=list)
    fates: bytearray = field(default_factory=bytearray)
    failure: Refused | Lost | None = None
    fallback: Fallback | None = None
    is_starting: bool = False  # what it sheds is lost to the opening of decoders
    busy_s: float = 0.0
    waited_s: float = 0.0  # of those, for the network
    outcomes: list[Outcome | None] = field(default_factory=list)
    unfinished: int = 1  # its decoding, and each frame that is in the network


class DecoderPool:
    """What a runner's decoders share."""

    def __init__(self, manifest: Manifest, device: int, budget: FrameBudget) -> None:
        self.manifest, self.device, self.budget = manifest, device, budget
        self.threads = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="video")
        self.opening_threads = ThreadPoolExecutor(_OPENING_THREADS, thread_name_prefix="video-opening")
        self.opening: set[DecoderQueue] = set()
        # Each frame that is to be detected, and then None once all of a task's are decoded.
        self.decoded: deque[tuple[DecodeTask, Picture | None]] = deque()


class StreamDecoders:
    """One decoder, or two that take turns."""

    def __init__(self, parameters: VideoParameters, pool: DecoderPool) -> None:
        self._parameters, self._pool = parameters, pool
        self._cutter = GroupCutter(parameters)
        self._decoders = [DecoderQueue(parameters, pool)]

    def put(self, run: PacketRun, may_take_turns: bool) -> list[DecodeTask]:
        tasks: list[DecodeTask] = []
        for part in self._cutter.parts(run, may_take_turns):
            if tasks:
                current, *others = self._decoders
                self._decoders = [
                    others[0] if others else DecoderQueue(self._parameters, self._pool),
                    current,
                ]
            tasks.append(self._decoders[0].put(part))
        return tasks

    def close(self, abandon: bool) -> None:
        """After the work that it has, unless that is abandoned."""
        for decoder in self._decoders:
            decoder.close(abandon)


class DecoderQueue:
    """One decoder's tasks. After each, it goes to the back of the pool's queue."""

    def __init__(self, parameters: VideoParameters, pool: DecoderPool) -> None:
        self._parameters, self._pool = parameters, pool
        self._lock = threading.Lock()
        self._tasks: deque[DecodeTask | None] = deque()  # None closes the decoder
        self._decoder: StreamDecoder | None = None
        self._failure: Refused | Lost | None = None
        self._opened_at = self._new_until = -math.inf
        self._is_starting = False
        if parameters.low_latency and pool.manifest.serving.device == "gpu":
            self._opened_at = self._new_until = math.inf
            pool.opening.add(self)

    def put(self, run: PacketRun) -> DecodeTask:
        self._add(task := DecodeTask(run, self))
        return task

    def close(self, abandon: bool) -> None:
        if abandon:
            self._failure = self._failure or Lost("unknown")
        self._add(None)

    def _add(self, task: DecodeTask | None) -> None:
        with self._lock:
            self._tasks.append(task)
            is_first = len(self._tasks) == 1
        if is_first:
            pool = self._pool
            (pool.opening_threads if self in pool.opening else pool.threads).submit(self._take_a_turn)

    def _take_a_turn(self) -> None:
        if (task := self._tasks[0]) is None:
            if self._decoder:
                self._decoder.close()
            self._decoder = None
            return
        started = time.monotonic()
        try:
            self._decode(task)
        except RefusalError as refusal:
            self._failure = Refused(refusal.cause, str(refusal))
        except Exception:
            traceback.print_exc()
            self._failure = Lost("failed")
        if self in self._pool.opening:
            self._pool.opening.remove(self)
            self._opened_at = time.monotonic()
            self._new_until = self._opened_at + _NEW_FOR_S
        task.failure, task.busy_s = self._failure, time.monotonic() - started
        if self._decoder:
            task.fallback = self._decoder.fallback
        self._pool.decoded.append((task, None))
        with self._lock:
            self._tasks.popleft()
            has_more = bool(self._tasks)
        if has_more:
            self._pool.threads.submit(self._take_a_turn)

    def _decode(self, task: DecodeTask) -> None:
        if self._failure:
            return
        pool, run, is_live = self._pool, task.run, task.run.due_at is not None
        if is_live and len(pool.opening) > _FEW_OPENINGS and time.monotonic() < self._new_until:
            run = replace(run, due_at=-math.inf)  # so all of it is shed, but for a first key frame
        was_held_up = run.due_at is not None and run.due_at < self._opened_at
        task.is_starting = was_held_up or self._is_starting
        if self._decoder is None:
            # Here, so that the event loop never waits for FFmpeg to load, and only video loads it.
            from boxwright.runner.video.decoder import StreamDecoder

            self._decoder = StreamDecoder(pool.manifest, pool.device, self._parameters)
        for timestamp, fate, picture in self._decoder.frames(run):
            if self._failure:
                return
            task.times.append(timestamp)
            task.fates.append(fate)
            if picture:
                task.waited_s += pool.budget.take(self, picture, is_live)
                pool.decoded.append((task, picture))
        # Once it sheds, it goes on until a key frame.
        self._is_starting = task.is_starting and (not task.fates or task.fates[-1] == Fate.DROPPED)
