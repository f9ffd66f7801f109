"""The memory that a runner shares with its fronts: their pictures, and a ledger of the work that waits."""

import math
import mmap
import os
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack

import numpy as np
from msgspec import Struct

from boxwright.pictures import Picture
from boxwright.runner.messages import Job, SharedPicture
from boxwright_client.memory_files import create_memory_file

# Address space only: a page takes memory once it is written.
_MAPPED_BYTES = 1 << 35
# The runner pins this much, so that the GPU fetches files by itself, in two thirds of the time.
PINNED_BYTES = 16 << 20
_TRAILER = struct.Struct("q")  # after the mapped bytes: how many of them to pin
_IN_USE = b"\1"
_ENTRY = struct.Struct("qq")  # requests, bytes
_MOST_FRONTS = 64
_PACE, _PACE_AT = struct.Struct("d"), _MOST_FRONTS * _ENTRY.size
_LEDGER_BYTES = _PACE_AT + _PACE.size


class Extent(Struct, order=True):
    """A part of a shared memory. In a front's, it holds one call's pictures, after a flag for each."""

    start: int
    stop: int
    pictures: int = 0
    written_at: float = 0


def find_room(taken: Iterable[Extent], nbytes: int) -> int:
    """The lowest place, whose pages are warm."""
    start = 0
    for extent in sorted(taken):
        if start + nbytes <= extent.start:
            break
        start = extent.stop
    return start


class PictureWriter:
    """The front's end."""

    def __init__(self, is_pinned: bool = True) -> None:
        """Memory that is not pinned is all given back when it is not in use."""
        self.file = create_memory_file("boxwright-pictures")
        self._pinned_bytes = PINNED_BYTES if is_pinned else 0
        os.pwrite(self.file, _TRAILER.pack(self._pinned_bytes), _MAPPED_BYTES)
        self._memory = mmap.mmap(self.file, _MAPPED_BYTES)
        self._extents: list[Extent] = []  # oldest first
        self._has_spilled = False

    def write(self, jobs: Sequence[Job], pictures: Sequence[Picture]) -> None:
        """Give each job its picture."""
        contents = [
            each.ravel().data if isinstance(each := picture.host_content, np.ndarray) else each
            for picture in pictures
        ]
        nbytes = len(contents) + sum(map(len, contents))
        # CUDA cannot copy from memory that is partly pinned.
        first = find_room([*self._in_use(), Extent(self._pinned_bytes, self._pinned_bytes)], nbytes)
        self._extents.append(Extent(first, first + nbytes, len(jobs), time.monotonic()))
        self._has_spilled |= first >= self._pinned_bytes
        memory = self._memory
        memory.seek(first)
        memory.write(_IN_USE * len(jobs))
        for flag, (job, picture, content) in enumerate(zip(jobs, pictures, contents, strict=True), first):
            start = memory.tell()
            shape = picture.content.shape if isinstance(picture.content, np.ndarray) else None
            if self._pinned_bytes:
                memory.write(content)
            else:  # a large file, in new pages: this way, other threads can run meanwhile
                memory.seek(start + os.pwrite(self.file, content, start))
            job.picture = SharedPicture(flag, start, memory.tell(), shape, *picture[1:])

    def unfinished(self) -> tuple[int, float]:
        """How many pictures are in calls that the runner has not finished, and the oldest call's age."""
        if not (extents := self._in_use()):
            return 0, 0
        return sum([extent.pictures for extent in extents]), time.monotonic() - extents[0].written_at

    def release_spare_memory(self) -> None:
        if self._has_spilled:
            end = max([self._pinned_bytes, *(extent.stop for extent in self._in_use())])
            self._memory.madvise(mmap.MADV_REMOVE, -(-end // mmap.PAGESIZE) * mmap.PAGESIZE)
            self._has_spilled = end > self._pinned_bytes

    def close(self) -> None:
        self._memory.close()
        os.close(self.file)

    def _in_use(self) -> list[Extent]:
        find = self._memory.find
        self._extents = [e for e in self._extents if find(_IN_USE, e.start, e.start + e.pictures) >= 0]
        return self._extents


class PictureReader:
    """The runner's end. Jobs refer to it, so it outlasts a front that has gone."""

    def __init__(self, file: int) -> None:
        self._memory = memoryview(mmap.mmap(file, _MAPPED_BYTES))
        self.file = os.dup(file)  # for the processes that decode files
        weakref.finalize(self, os.close, self.file)
        (self._pinned_bytes,) = _TRAILER.unpack(os.pread(file, _TRAILER.size, _MAPPED_BYTES))

    def pin(self, pinned: Callable[[memoryview], AbstractContextManager[None]]) -> None:
        if self._pinned_bytes:
            stack = ExitStack()
            stack.enter_context(pinned(self._memory[: self._pinned_bytes]))
            weakref.finalize(self, stack.close)

    def read(self, shared: SharedPicture) -> Picture:
        """Nothing is copied."""
        view, shape = self._memory[shared.start : shared.stop], shared.frame_shape
        content = np.frombuffer(view, np.uint8).reshape(shape) if shape else view
        return Picture(
            content,
            shared.pixel_count,
            shared.is_plain_jpeg,
            shared.orientation,
            shared.jpeg_layout,
            shared.value_range,
            shared.has_more_pages,
        )

    def release(self, shared: SharedPicture) -> None:
        self._memory[shared.flag] = 0


def create_ledger() -> int:
    """For the runner, which hands the file to each front."""
    file = create_memory_file("boxwright-ledger")
    os.ftruncate(file, _LEDGER_BYTES)
    return file


def post_pace(ledger: int, seconds_a_picture: float) -> None:
    os.pwrite(ledger, _PACE.pack(seconds_a_picture), _PACE_AT)


class Ledger:
    """How much work waits in each front of one runner, and that runner's pace, as one front sees them.

    A front writes only its own entry, so it needs no lock. Until `share`, it sees no other.
    """

    def __init__(self, front: int) -> None:
        self._offset = front % _MOST_FRONTS * _ENTRY.size
        self._memory = mmap.mmap(-1, _LEDGER_BYTES)

    def share(self, file: int) -> None:
        self._memory = mmap.mmap(file, _LEDGER_BYTES)

    def post(self, requests: int, nbytes: int) -> None:
        _ENTRY.pack_into(self._memory, self._offset, requests, nbytes)

    def seconds_a_picture(self) -> float:
        """In the runner's last batch, without the wait for a lane."""
        return float(_PACE.unpack_from(self._memory, _PACE_AT)[0]) or math.inf

    def totals(self) -> tuple[int, int]:
        """The requests and the bytes of all fronts."""
        values = memoryview(self._memory)[:_PACE_AT].cast("q").tolist()
        return sum(values[::2]), sum(values[1::2])
