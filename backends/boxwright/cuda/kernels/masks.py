"""Launches `masks.cu`."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.kernels.compiler import Argument, Kernel
from boxwright.cuda.kernels.select import KeptRows
from boxwright.cuda.memory import Address, DeviceArray, GrowingBuffers, PinnedArray
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import Placement
from boxwright.manifest import COEFFICIENTS, KEPT_COLUMNS, MASK_PLANES, PROTOTYPES, MaskKind, Recipe
from boxwright.workspace import Kept

# The sizes of the kernels' structures.
_IMAGE_INTEGERS, _MASK_BYTES, _TOTALS_BYTES, _SPAN_BYTES = 7, 64, 16, 8
_MOST_CHARACTERS_A_RUN = 7
# The 32-bit words that are painted in one pass, unless one picture needs more. A usual batch takes a tenth.
_WORDS_AT_ONCE = 4 << 20
_FIRST_RUN_CAPACITY = 1 << 18
_MASKS_SIDE_BY_SIDE = 16  # of each image
_WORDS_A_BLOCK, _MOST_BLOCKS_A_MASK = 512, 64


class MaskEncoder:
    def __init__(
        self, stream: CudaStream, kind: MaskKind, recipe: Recipe, tensors: Mapping[str, DeviceArray]
    ) -> None:
        self._stream = stream
        self._kind = get_args(MaskKind).index(kind)
        planes = tensors[PROTOTYPES if kind == "prototypes" else MASK_PLANES]
        slots, *self._plane_shape = planes.shape
        has_coefficients = kind == "prototypes"
        weights = (
            (tensors[COEFFICIENTS], tensors[COEFFICIENTS].shape[1]) if has_coefficients else (Address(0), 0)
        )
        self._network: tuple[Argument, ...] = (
            self._kind,
            recipe.height,
            recipe.width,
            planes,
            *self._plane_shape,
            *weights,
        )
        self._locate = Kernel(stream, "masks", "locate_masks", threads=64)
        self._paint = Kernel(stream, "masks", "paint_masks", threads=128)
        self._encode = Kernel(stream, "masks", "encode_masks", threads=256)
        self._images = PinnedArray((slots, _IMAGE_INTEGERS), np.int32)
        self._counts, self._totals = DeviceArray((slots,), np.int32), DeviceArray((_TOTALS_BYTES,), np.uint8)
        self._buffers = GrowingBuffers()
        self._run_capacity = _FIRST_RUN_CAPACITY

    def queue(self, rows: KeptRows, placements: Sequence[Placement], wanted: Sequence[bool]) -> None:
        """Queues the masks of rows that may not have been selected yet. `collect` gives them."""
        images, buffers, runs = len(placements), self._buffers, self._run_capacity
        self._images.array[:images] = [
            (*placement, rows.most * want) for placement, want in zip(placements, wanted, strict=True)
        ]
        largest = max([each.source_width * (each.source_height // 32 + 1) for each in placements])
        words = max(largest, _WORDS_AT_ONCE)
        table = buffers.device("masks", images * rows.most * _MASK_BYTES)
        masks = (table, rows.most, self._counts)
        spans = buffers.pinned("spans", images * rows.most * _SPAN_BYTES)
        text = buffers.pinned("text", _MOST_CHARACTERS_A_RUN * runs)
        self._spans: NDArray[np.uint32] = np.ndarray((images, rows.most, 2), np.uint32, spans.array.data)
        self._text = text.array.data

        self._stream.clear(self._totals.pointer, _TOTALS_BYTES)
        painted = (buffers.device("words", 4 * words), words, self._totals)
        self._locate.launch((images,), self._images, *rows, *self._network, *painted, table, self._counts)
        blocks = min(largest // _WORDS_A_BLOCK + 1, _MOST_BLOCKS_A_MASK)
        self._paint.launch((images, _MASKS_SIDE_BY_SIDE, blocks), *masks, self._kind, *self._plane_shape)
        spelt = (buffers.device("run_ends", 4 * runs), runs, buffers.device("text", text.nbytes), text)
        self._encode.launch((images, _MASKS_SIDE_BY_SIDE), *masks, *spelt, self._totals, spans)

    def collect(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        """Once the stream is idle: the masks of the rows that were wanted.

        Those that found no room are made now, in further passes.
        """
        encoded = self._read(kept)
        while any(b"" in own for own in encoded):
            missing = [[row for row, counts in enumerate(own) if not counts] for own in encoded]
            again = [rows[left] for rows, left in zip(kept, missing, strict=True)]
            self._run(again, placements)
            for own, left, made in zip(encoded, missing, self._read(again), strict=True):
                for row, counts in zip(left, made, strict=True):
                    own[row] = counts
        return encoded

    def encode(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        """The masks of any rows that the host has."""
        self._run(kept, placements)
        return self.collect(kept, placements)

    def _run(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> None:
        shape = (len(kept), max(1, *map(len, kept)), KEPT_COLUMNS)
        rows = self._buffers.pinned("rows", 4 * int(np.prod(shape)))
        counts = self._buffers.pinned("counts", 4 * len(kept))
        np.ndarray(len(kept), np.int32, counts.array.data)[:] = list(map(len, kept))
        for target, own in zip(np.ndarray(shape, np.float32, rows.array.data), kept, strict=True):
            target[: len(own)] = own[:, :KEPT_COLUMNS]
        self.queue(KeptRows(rows, *shape[1:], counts, 1), placements, [True] * len(kept))
        self._stream.synchronize()

    def _read(self, kept: Sequence[Kept]) -> list[list[bytes]]:
        """A mask that found no room is empty, which no real one is."""
        text = self._text
        spans = [self._spans[slot, : len(rows)].tolist() for slot, rows in enumerate(kept)]
        needed = [start for own in spans for start, length in own if not length]
        self._run_capacity = max([self._run_capacity, *needed])
        return [[bytes(text[start : start + length]) for start, length in own] for own in spans]
