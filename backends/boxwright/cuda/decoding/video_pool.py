"""Pools of frame memory, streams and decoders. Making or freeing any of these stalls every video."""

import itertools
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.probe import find_gpus
from boxwright.cuda.stream import CudaStream
from boxwright.pictures import DeviceFrame

Item = TypeVar("Item")
_SPARE_SECONDS = 10
# Freeing a frame waits for the whole GPU, and closing a decoder holds Python's lock for a tenth of a second.
# So both are rare while any video is being decoded.
_FRAMES_FREED_A_SECOND, _FRAMES_FREED_A_BUSY_SECOND = 32, 2
_BUSY_SECONDS_TO_CLOSE_A_DECODER = 30
_DECODERS_CLOSED_FOR_A_NEW_ONE = 2
# Of a GPU's memory. A decoder takes about this many bytes a pixel, and a small one as many as at 1080p.
_SHARE_FOR_SPARE_DECODERS, _BYTES_A_PIXEL, _USUAL_PIXELS = 1 / 16, 20, 1920 * 1080
# One process could open no more than about 275 on an H200.
_MOST_DECODERS = 256


class Spares(Generic[Item]):
    """Unused items, by kind. Any thread may use it. It takes no lock, since finalisers put things here."""

    def __init__(self) -> None:
        self._by_kind: defaultdict[Hashable, deque[tuple[float, Item]]] = defaultdict(deque)

    def put(self, kind: Hashable, item: Item) -> None:
        self._by_kind[kind].append((time.monotonic(), item))

    def take(self, kind: Hashable) -> Item | None:
        """The newest, so that those which are not needed grow old."""
        try:
            return self._by_kind[kind].pop()[1]
        except IndexError:
            return None

    def items(self) -> list[Item]:
        return [item for spares in list(self._by_kind.values()) for _, item in spares.copy()]

    def drop_old(self, seconds: float, most: int) -> None:
        oldest_kept = time.monotonic() - seconds
        for kind, spares in self._by_kind.copy().items():
            try:
                while most and spares[0][0] < oldest_kept:
                    spares.popleft()
                    most -= 1
            except IndexError:
                self._by_kind.pop(kind, None)


class SpareDecoder(Protocol):
    kind: Hashable
    pixel_count: int


class PooledFrame(DeviceFrame):
    memory: DeviceArray | None = None
    spares: Spares[tuple[DeviceArray, Any]]

    def __del__(self) -> None:
        if self.memory:
            self.spares.put(self.memory.nbytes, (self.memory, self.written))


class VideoPool:
    """One GPU's spare streams, frame memory and decoders. Any thread may use it."""

    def __init__(self, gpu_index: int) -> None:
        self._gpu_index = gpu_index
        self._most_spare_bytes = _SHARE_FOR_SPARE_DECODERS * find_gpus()[gpu_index].memory_bytes
        self._is_busy = False
        self._borrowers: weakref.WeakSet[object] = weakref.WeakSet()
        self._streams: Spares[CudaStream] = Spares()
        self._memory: Spares[tuple[DeviceArray, Any]] = Spares()
        self._decoders: Spares[SpareDecoder] = Spares()
        threading.Thread(target=self._free_spares, name="video-pool", daemon=True).start()

    def lend_stream(self, borrower: object) -> CudaStream:
        self._borrowers.add(borrower)
        stream = self._streams.take(None) or CudaStream(self._gpu_index)
        weakref.finalize(borrower, self._streams.put, None, stream).atexit = False
        return stream

    def fill(self, frames: Sequence[PooledFrame], sources: Sequence[int], stream: CudaStream) -> None:
        """Give each frame memory, and queue a copy into it."""
        self._is_busy = True
        for frame, source in zip(frames, sources, strict=True):
            memory, unread = self._memory.take(frame.nbytes) or (DeviceArray((frame.nbytes,), "uint8"), None)
            frame.spares, frame.memory, frame.pointer = self._memory, memory, memory.pointer
            if unread:  # a frame that was dropped may still be on its way into this memory
                stream.wait_for(unread)
            stream.copy_on_device(memory.pointer, source, memory.nbytes)
        written = stream.mark()
        for frame in frames:
            frame.written = written

    def take_decoder(self, kind: Hashable) -> Any:
        """Without one the caller opens another, so spares past the limit are closed now, and no sooner."""
        if decoder := self._decoders.take(kind):
            return decoder
        pixels = sum(max(_USUAL_PIXELS, each.pixel_count) for each in self._decoders.items())
        if pixels * _BYTES_A_PIXEL >= self._most_spare_bytes or len(self._borrowers) >= _MOST_DECODERS:
            self.close_spare_decoders()
        return None

    def close_spare_decoders(self) -> bool:
        """Enough to make room for a new one. False if there are none."""
        has_spares = bool(self._decoders.items())
        self._decoders.drop_old(0, _DECODERS_CLOSED_FOR_A_NEW_ONE)
        return has_spares

    def keep_decoder(self, decoder: SpareDecoder) -> None:
        """However many there are: to close a hundred at once would stop the other cameras for ten seconds."""
        self._decoders.put(decoder.kind, decoder)

    def _free_spares(self) -> None:
        for second in itertools.count(1):
            time.sleep(1)
            is_busy, self._is_busy = self._is_busy, False
            self._memory.drop_old(
                _SPARE_SECONDS, _FRAMES_FREED_A_BUSY_SECOND if is_busy else _FRAMES_FREED_A_SECOND
            )
            if not (is_busy and second % _BUSY_SECONDS_TO_CLOSE_A_DECODER):
                self._decoders.drop_old(_SPARE_SECONDS, 1)
