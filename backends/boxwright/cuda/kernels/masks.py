"""Launches `masks.cu`."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.memory import DeviceArray, GrowingBuffers
from boxwright.cuda.stream import CudaStream
from boxwright.geometry import Placement
from boxwright.manifest import COEFFICIENTS, MASK_PLANES, PROTOTYPES, MaskKind, Recipe
from boxwright.mask_geometry import MaskGeometry, locate_masks
from boxwright.workspace import Kept

_MASK = np.dtype(
    [
        *[(name, np.int64) for name in ("planes", "coefficients", "words")],
        *[(name, np.int32, 2) for name in ("start", "size", "source")],
        *[(name, np.float32, 2) for name in ("scale", "shift")],
    ]
)
_MOST_CHARACTERS_A_RUN = 7
# Masks are painted in groups of about this many 32-bit words, which bounds the memory for huge pictures.
_WORDS_AT_ONCE = 16 << 20
_MOST_BLOCKS_A_MASK = 64
_FIRST_RUN_CAPACITY = 1 << 20


class MaskEncoder:
    def __init__(
        self, stream: CudaStream, kind: MaskKind, recipe: Recipe, tensors: Mapping[str, DeviceArray]
    ) -> None:
        self._stream = stream
        self._kind = kind
        self._recipe = recipe
        self._planes = tensors[PROTOTYPES if kind == "prototypes" else MASK_PLANES]
        self._coefficients = tensors[COEFFICIENTS] if kind == "prototypes" else None
        self._paint = Kernel(stream, "masks", "paint_masks", threads=128)
        self._encode = Kernel(stream, "masks", "encode_masks", threads=128)
        self._buffers = GrowingBuffers()
        self._run_capacity = _FIRST_RUN_CAPACITY

    def encode(self, kept: Sequence[Kept], placements: Sequence[Placement]) -> list[list[bytes]]:
        counts = [len(rows) for rows in kept]
        encoded: list[bytes] = []
        if any(counts):
            rows = np.concatenate(kept)
            slots = np.repeat(np.arange(len(kept)), counts)
            places = np.array(placements)[slots]
            geometry = locate_masks(self._kind, self._recipe, self._planes.shape, rows[:, :4], places)
            table = self._describe(geometry, slots, rows[:, 6].astype(np.int64), places)
            words = table["size"][:, 0].astype(np.int64) * (table["size"][:, 1] // 32 + 1)
            cuts = np.flatnonzero(np.diff(np.cumsum(words) // _WORDS_AT_ONCE)) + 1
            for group, group_words in zip(np.split(table, cuts), np.split(words, cuts), strict=True):
                encoded += self._run_lengths(self._paint_group(group, group_words, geometry), len(group))
        remaining = iter(encoded)
        return [list(islice(remaining, count)) for count in counts]

    def _describe(
        self, geometry: MaskGeometry, slots: NDArray[Any], rows: NDArray[Any], places: NDArray[Any]
    ) -> NDArray[Any]:
        table: NDArray[Any] = np.zeros(len(rows), _MASK)
        table["planes"] = self._planes.pointer + slots * self._planes.slot_bytes
        if coefficients := self._coefficients:
            table["coefficients"] = (
                coefficients.pointer + (slots * coefficients.shape[1] + rows) * coefficients.shape[2] * 4
            )
        else:
            table["planes"] = table["planes"] + rows * (self._planes.slot_bytes // self._planes.shape[1])
        table["start"], table["size"] = geometry.start, geometry.stop - geometry.start
        table["source"] = places[:, 1::-1]
        table["scale"], table["shift"] = geometry.scale, geometry.shift
        return table

    def _paint_group(
        self, table: NDArray[Any], words: NDArray[np.int64], geometry: MaskGeometry
    ) -> DeviceArray:
        ends = np.cumsum(words)
        table["words"] = self._buffers.device("words", 4 * int(ends[-1])).pointer + 4 * (ends - words)
        masks = self._buffers.device("masks", table.nbytes)
        self._stream.upload(masks.pointer, table)
        blocks = min(int(words.max()) // self._paint.threads + 1, _MOST_BLOCKS_A_MASK)
        plane_shape, zero_border = self._planes.shape[1:], int(geometry.zero_border)
        self._paint.launch((len(table), blocks), masks, *plane_shape, zero_border, geometry.threshold)
        return masks

    def _run_lengths(self, masks: DeviceArray, count: int) -> list[bytes]:
        ledger = self._buffers.device("ledger", 8 * (count + 1))
        while True:
            run_ends = self._buffers.device("run_ends", 4 * self._run_capacity)
            text = self._buffers.device("text", _MOST_CHARACTERS_A_RUN * self._run_capacity)
            self._stream.clear(ledger.pointer, 8)
            self._encode.launch((count,), masks, run_ends, self._run_capacity, text, ledger)
            (runs, characters), *spans = (
                self._fetch(ledger, 8 * (count + 1)).view(np.uint32).reshape(-1, 2).tolist()
            )
            if runs <= self._run_capacity:
                break
            self._run_capacity = runs
        counts = self._fetch(text, characters).tobytes()
        return [counts[start : start + length] for start, length in spans]

    def _fetch(self, source: DeviceArray, nbytes: int) -> NDArray[np.uint8]:
        host = self._buffers.pinned("fetched", nbytes).array[:nbytes]
        self._stream.copy(host.ctypes.data, source.pointer, nbytes)
        self._stream.synchronize()
        return host
