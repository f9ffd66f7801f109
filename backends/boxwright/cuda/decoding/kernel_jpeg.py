"""Baseline JPEGs on any GPU: lays out a batch for `jpeg.cu`, and launches its kernels."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import cv2
import numpy as np

from boxwright.cuda.decoding.hardware_jpeg import make_room
from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import Address, DevicePicture, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.jpeg import JpegLayout, read_components
from boxwright.pictures import Picture

# As in jpeg.cu.
_THREADS, _RUN_BYTES, _PIECE_BYTES, _PIXELS_A_THREAD = 128, 16, 128, 8
_SIZEOF_FINDINGS, _SIZEOF_TOTALS, _SIZEOF_PIECE, _SIZEOF_BLOCK = 16640, 16, 32, 8
_GEOMETRY = struct.Struct("26i")
_PICTURE = struct.Struct(f"9Q2i{_GEOMETRY.size}s8x")
_ALIGNMENT = 16

# Two suffice for photos. Each further launch carries the truth through 16 kB of codes that never fall into
# step, as those of noise may not. A file that needs still more goes to the CPU.
_SYNCHRONISATIONS = 4
# The kernels count bits and pixels in 32 bits, and libjpeg refuses longer sides.
_MOST_FILE_BYTES, _MOST_PIXELS, _LONGEST_SIDE = 1 << 27, 1 << 30, 65500
# Pictures share launches until their working memory is this much of the budget. The next ones use it again.
_WORKING_SHARE = 1 / 4
# One picture alone may take what `sizing` allows a decoder beside the pixels.
_LARGEST_SHARE = 1 / 2
_HUFFMAN_TABLES, _START_OF_SCAN = b"\xff\xc4", b"\xff\xda"


class _Geometry(NamedTuple):
    packed: bytes
    blocks: int
    room: tuple[int, ...]  # for the ends of restart intervals, the blocks and the planes


class _Plan(NamedTuple):
    file: bytes | memoryview
    layout: JpegLayout
    geometry: _Geometry
    room: tuple[int, ...]  # for each of the arrays that the kernels' `Picture` points to, but the pixels


class KernelJpeg:
    def __init__(self, stream: CudaStream, budget_bytes: int) -> None:
        self._stream, self._budget_bytes = stream, budget_bytes
        self._buffers = GrowingBuffers(budget_bytes)
        self._working = GrowingBuffers(budget_bytes * _WORKING_SHARE)
        self._slots: list[int] = []
        self._read_headers = self._kernel("read_headers")
        self._measure, self._unstuff = self._kernel("measure_scans"), self._kernel("unstuff_scans")
        self._synchronise, self._locate = self._kernel("synchronise_pieces"), self._kernel("locate_blocks")
        self._decode_blocks, self._write_pixels = self._kernel("decode_blocks"), self._kernel("write_pixels")

    def takes(self, picture: Picture) -> bool:
        return self._plan(picture) is not None

    def decode(self, pictures: Mapping[int, Picture]) -> dict[int, DevicePicture]:
        """Queue those that it takes. The pixels of any that turn out `damaged` are not to be used.

        The results are valid until the next call, and the stream must be idle by then.
        """
        plans = {slot: plan for slot, picture in pictures.items() if (plan := self._plan(picture))}
        self._slots = list(plans)
        if not plans:
            return {}
        decoded = make_room(self._buffers, [plan.layout for plan in plans.values()])
        self._queue(list(plans.values()), [picture.pointer for picture in decoded])
        return dict(zip(plans, decoded, strict=True))

    def damaged(self) -> list[int]:
        """Once the stream is idle: the slots of the last call whose files must go to the CPU."""
        if not self._slots:
            return []
        flags = self._buffers.pinned("damaged", 0).array.data.cast("i")
        return [slot for slot, flag in zip(self._slots, flags, strict=False) if flag]

    def close(self) -> None:
        self._slots = []
        self._buffers.clear()
        self._working.clear()

    def _kernel(self, name: str) -> Kernel:
        return Kernel(self._stream, "jpeg", name, _THREADS)

    def _plan(self, picture: Picture) -> _Plan | None:
        file, layout = picture.content, picture.jpeg_layout
        if not (picture.is_plain_jpeg and layout and (geometry := _geometry(layout))):
            return None
        assert isinstance(file, bytes | memoryview)
        if _HUFFMAN_TABLES[1] not in layout.coding[0]:  # as in a webcam's frames
            file = b"".join([file[:2], _standard_huffman_tables(), file[2:]])
        nbytes = _aligned(len(file))
        totals = (nbytes // (_THREADS * _RUN_BYTES) + 1) * _SIZEOF_TOTALS
        pieces = (nbytes // _PIECE_BYTES + 1) * _SIZEOF_PIECE
        # The header is not unstuffed, which leaves room to read ahead.
        room = (nbytes, _SIZEOF_FINDINGS, nbytes, totals, pieces, *geometry.room)
        fits = nbytes <= _MOST_FILE_BYTES and sum(room) <= self._budget_bytes * _LARGEST_SHARE
        return _Plan(file, layout, geometry, room) if fits else None

    def _queue(self, plans: Sequence[_Plan], targets: Sequence[int]) -> None:
        needs = [_PICTURE.size + sum(plan.room) for plan in plans]
        groups = list(_groups(needs, self._budget_bytes * _WORKING_SHARE))
        working = self._working.device("working", max(sum(needs[group]) for group in groups)).pointer
        uploads = [_PICTURE.size + plan.room[0] for plan in plans]
        staging = self._buffers.pinned("files", sum(uploads))
        damaged = self._buffers.pinned("damaged", 4 * len(plans)).pointer
        for group in groups:
            start, nbytes = sum(uploads[: group.start]), sum(uploads[group])
            _lay_out(plans[group], targets[group], staging.array.data[start : start + nbytes], working)
            self._stream.copy(working, staging.pointer + start, nbytes)
            self._launch(plans[group], Address(working), Address(damaged + 4 * group.start))

    def _launch(self, plans: Sequence[_Plan], table: Address, damaged: Address) -> None:
        def grid(items: int, a_thread: int) -> tuple[int, int]:
            return items // (_THREADS * a_thread) + 1, len(plans)

        file_bytes = max([len(plan.file) for plan in plans])
        runs, pieces = grid(file_bytes, _RUN_BYTES), grid(file_bytes, _PIECE_BYTES)
        self._read_headers.launch((3 * 2, len(plans)), table)
        self._measure.launch(runs, table)
        self._unstuff.launch(runs, table)
        for launch in range(min(_SYNCHRONISATIONS, pieces[0])):
            self._synchronise.launch(pieces, table, launch)
        self._locate.launch(pieces, table)
        self._decode_blocks.launch(grid(max([plan.geometry.blocks for plan in plans]), 1), table)
        pixels = max([plan.layout.height * plan.layout.width for plan in plans])
        self._write_pixels.launch(grid(pixels, _PIXELS_A_THREAD), table, damaged)


def _lay_out(plans: Sequence[_Plan], targets: Sequence[int], upload: memoryview, working: int) -> None:
    """Fills `upload` with a table of the pictures and then their files. On the GPU, the rest follows."""
    file_at, free = len(plans) * _PICTURE.size, working + len(upload)
    for index, ((file, layout, geometry, room), target) in enumerate(zip(plans, targets, strict=True)):
        upload[file_at : file_at + len(file)] = file
        *arrays, free = accumulate(room[1:], initial=free)
        fields = (working + file_at, *arrays, target, len(file), layout.orientation, geometry.packed)
        _PICTURE.pack_into(upload, index * _PICTURE.size, *fields)
        file_at += room[0]


def _groups(needs: Sequence[int], limit: float) -> Iterator[slice]:
    start = used = 0
    for index, need in enumerate(needs):
        if used and used + need > limit:
            yield slice(start, index)
            start, used = index, 0
        used += need
    yield slice(start, len(needs))


@lru_cache(1024)
def _geometry(layout: JpegLayout) -> _Geometry | None:
    height, width, orientation, _ = layout
    components = read_components(layout)
    if (
        not (components and orientation)
        or max(height, width) > _LONGEST_SIDE
        or height * width > _MOST_PIXELS
    ):
        return None
    across, down = max(each.across for each in components), max(each.down for each in components)
    if any(across % each.across or down % each.down for each in components):
        return None
    *firsts, mcu_blocks = accumulate((each.across * each.down for each in components), initial=0)
    rows, columns = -(-height // (8 * down)), -(-width // (8 * across))
    fields = [height, width, rows, columns, 8 * down, 8 * across, mcu_blocks, len(components)]
    for component, first in zip(components, firsts, strict=True):
        fields += *component[:2], first, *component[2:]
    fields += [0, 0, mcu_blocks, 0, 0, 0] * (3 - len(components))
    blocks = rows * columns * mcu_blocks
    room = _aligned(4 * (rows * columns + 1)), _aligned(_SIZEOF_BLOCK * blocks), 64 * blocks
    return _Geometry(_GEOMETRY.pack(*fields), blocks, room)


@cache
def _standard_huffman_tables() -> bytes:
    """The segments that define the tables of T.81's annex K, which encoders use unless told to optimise."""
    file = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    return file[file.index(_HUFFMAN_TABLES) : file.index(_START_OF_SCAN)]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
