"""Passes GPU tensors between ensemble steps: by ticket where it can, else through host memory.

Triton's own GPU tensors are never used. When its CUDA pool runs out, its Python backend leaves the rest of
the batch's buffers unfilled and still sends them, so the next step would read an earlier request's tensor.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.cuda.driver import CudaError
from boxwright.cuda.kernels.compiler import Kernel
from boxwright.cuda.lockers import TICKET_BYTES, Collector, Lockers, Ticket
from boxwright.cuda.memory import DeviceArray, PinnedArray
from boxwright.cuda.probe import find_gpus
from boxwright.cuda.stream import Stream
from boxwright.manifest import CANDIDATES, PIXELS, Serving
from boxwright_client.errors import BoxwrightError

_BATCHES_OF_LOCKERS = 4
_BLOCKS_A_PIECE = 32
# How long a step waits for the next to free lockers, which keeps it from running ahead. Mask tensors are not
# collected when nobody wants masks, so little is waited for theirs.
_PATIENCE_S = {PIXELS: 2.0, CANDIDATES: 2.0}
_MASK_PATIENCE_S = 0.1


class Handoff:
    def __init__(
        self, stream: Stream, serving: Serving, tensors: Mapping[str, DeviceArray], outputs: Collection[str]
    ) -> None:
        self._stream = stream
        self._tensors = tensors
        self._kernel = Kernel(stream, "move", "move_pieces", threads=256)
        self._moves = DeviceArray((serving.max_batch, 2), np.uint64)
        self._collector = Collector()
        self._staging: dict[str, PinnedArray] = {}
        self._lockers: dict[str, Lockers] = {}
        # With several GPUs the next step may run on one that cannot read this one's memory.
        if len(find_gpus()) == 1:
            count, lease_seconds = _BATCHES_OF_LOCKERS * serving.max_batch, serving.limits.max_batch_seconds
            with suppress(CudaError):  # some systems cannot share GPU memory between processes
                for name in outputs:
                    if tensors[name].slot_bytes != TICKET_BYTES:  # size is what tells the two apart
                        self._lockers[name] = Lockers(count, tensors[name].slot_bytes, lease_seconds)

    def send(self, name: str, spans: Sequence[slice]) -> list[NDArray[Any]]:
        """An array for each span of slots, valid from when the stream is idle until the next batch."""
        array = self._tensors[name]
        slots = [slot for span in spans for slot in range(span.start, span.stop)]
        lockers = self._lockers.get(name)
        tickets = lockers.rent(len(slots), _PATIENCE_S.get(name, _MASK_PATIENCE_S)) if lockers else None
        if lockers is None or tickets is None:
            return self._through_host(name, spans)
        pairs = zip(tickets, slots, strict=True)
        self._move([(lockers.address(ticket), array.slot(slot)) for ticket, slot in pairs], array.slot_bytes)
        remaining = iter(tickets)
        return [
            np.array(list(islice(remaining, span.stop - span.start)), np.int64).view(array.dtype)
            for span in spans
        ]

    def receive(self, name: str, parts: Sequence[NDArray[Any]]) -> None:
        """Fill a tensor's first slots. Call `release` once the stream is idle."""
        target = self._tensors[name]
        rows = [row for part in parts for row in part]
        if len(rows) > target.shape[0]:
            raise BoxwrightError(f"{len(rows)} images do not fit a batch of {target.shape[0]}")
        moves = []
        for slot, row in enumerate(rows):
            if row.nbytes == target.slot_bytes:
                self._stream.upload(target.slot(slot), row)
            elif row.nbytes == TICKET_BYTES:
                ticket = Ticket(*row.view(np.int64).tolist())
                moves.append((target.slot(slot), self._collector.address(ticket, target.slot_bytes)))
            else:
                raise BoxwrightError(f"{name} has {row.nbytes} bytes an image, not {target.slot_bytes}")
        self._move(moves, target.slot_bytes)

    def release(self) -> None:
        self._collector.release()

    def _through_host(self, name: str, spans: Sequence[slice]) -> list[NDArray[Any]]:
        array = self._tensors[name]
        if name not in self._staging:
            flat = array.shape[0], array.slot_bytes // array.dtype.itemsize
            self._staging[name] = PinnedArray(flat, array.dtype)
        host = self._staging[name].array
        slots = max((span.stop for span in spans), default=0)
        self._stream.copy(host.ctypes.data, array.pointer, slots * array.slot_bytes)
        return [host[span] for span in spans]

    def _move(self, targets_and_sources: Sequence[tuple[int, int]], nbytes: int) -> None:
        if targets_and_sources:
            self._stream.upload(self._moves.pointer, np.array(targets_and_sources, np.uint64))
            self._kernel.launch((_BLOCKS_A_PIECE, len(targets_and_sources)), self._moves, nbytes)
