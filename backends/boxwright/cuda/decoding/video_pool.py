"""GPU memory and streams that video decoders take turns with, since allocating stalls the whole GPU."""

import threading
import weakref
from collections import deque

from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.stream import Stream

_MOST_SPARE_BYTES = 256 << 20


class FramePool:
    """For one GPU and any thread. What it lends comes back when its borrower is freed."""

    def __init__(self, gpu_index: int) -> None:
        self._gpu_index = gpu_index
        self._lock = threading.Lock()
        # Finalisers only append to these, since they may run while the lock is held.
        self._spare_memory: deque[DeviceArray] = deque()
        self._spare_streams: deque[Stream] = deque()

    def lend_stream(self, borrower: object) -> Stream:
        with self._lock:
            stream = self._spare_streams.pop() if self._spare_streams else Stream(self._gpu_index)
        weakref.finalize(borrower, self._spare_streams.append, stream).atexit = False
        return stream

    def lend_memory(self, borrower: object, nbytes: int) -> int:
        with self._lock:
            memory = self._take_spare(nbytes) or DeviceArray((nbytes,), "uint8")
        weakref.finalize(borrower, self._spare_memory.append, memory).atexit = False
        return memory.pointer

    def _take_spare(self, nbytes: int) -> DeviceArray | None:
        spare, passed_bytes = self._spare_memory, 0
        for _ in range(len(spare)):
            if (memory := spare.popleft()).nbytes == nbytes:
                return memory
            # Those of sizes that no stream has any longer are freed here.
            if (passed_bytes := passed_bytes + memory.nbytes) <= _MOST_SPARE_BYTES:
                spare.append(memory)
        return None
