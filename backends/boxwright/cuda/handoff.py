"""Passes GPU tensors between ensemble steps: by ticket where it can, else as Triton's own GPU tensors."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from boxwright.cuda.compiler import Kernel
from boxwright.cuda.dlpack import Lender, borrow
from boxwright.cuda.driver import CudaError
from boxwright.cuda.lockers import TICKET_BYTES, Collector, Lockers, Ticket
from boxwright.cuda.memory import DeviceArray
from boxwright.cuda.probe import find_gpus
from boxwright.cuda.stream import Stream
from boxwright.manifest import CANDIDATES, PIXELS, Serving
from boxwright.workspace import ForeignTensor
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
        self._lenders = {name: Lender(tensors[name], stream.gpu.index) for name in outputs}
        self._lockers: dict[str, Lockers] = {}
        # With several GPUs the next step may run on one that cannot read this one's memory.
        if len(find_gpus()) == 1:
            count, lease_seconds = _BATCHES_OF_LOCKERS * serving.max_batch, serving.limits.max_batch_seconds
            with suppress(CudaError):  # some systems cannot share GPU memory between processes
                for name in outputs:
                    self._lockers[name] = Lockers(count, tensors[name].slot_bytes, lease_seconds)

    def send(self, name: str, spans: Sequence[slice]) -> list[object]:
        """One value for each span of slots. They may be used once the stream is idle."""
        array = self._tensors[name]
        slots = [slot for span in spans for slot in range(span.start, span.stop)]
        lockers = self._lockers.get(name)
        tickets = lockers.rent(len(slots), _PATIENCE_S.get(name, _MASK_PATIENCE_S)) if lockers else None
        if not (lockers and tickets):
            return [self._lenders[name].lend(span.start, span.stop) for span in spans]
        pairs = zip(tickets, slots, strict=True)
        self._move([(lockers.address(ticket), array.slot(slot)) for ticket, slot in pairs], array.slot_bytes)
        remaining = iter(tickets)
        return [
            np.array(list(islice(remaining, span.stop - span.start)), np.int64).view(array.dtype)
            for span in spans
        ]

    def receive(self, name: str, parts: Sequence[ForeignTensor]) -> None:
        """Fill a tensor's first slots. Call `release` once the stream is idle."""
        target = self._tensors[name]
        sources = [source for part in parts for source in self._locate(part, target.slot_bytes)]
        if len(sources) > target.shape[0]:
            raise BoxwrightError(f"{len(sources)} images do not fit a batch of {target.shape[0]}")
        for slot, (address, is_local) in enumerate(sources):
            if not is_local:  # on another GPU, or on the host because Triton's CUDA pool ran out
                self._stream.copy(target.slot(slot), address, target.slot_bytes)
        local = [(target.slot(slot), address) for slot, (address, is_local) in enumerate(sources) if is_local]
        self._move(local, target.slot_bytes)

    def release(self) -> None:
        self._collector.release()

    def _locate(self, part: ForeignTensor, nbytes: int) -> list[tuple[int, bool]]:
        """Each image's address, and whether that is on this GPU."""
        if part.is_cpu() and (values := part.as_numpy())[0].nbytes == TICKET_BYTES != nbytes:
            tickets = (Ticket(*numbers) for numbers in values.view(np.int64).tolist())
            return [(self._collector.address(ticket, nbytes), True) for ticket in tickets]
        tensor = borrow(part.to_dlpack())
        if tensor.slot_bytes != nbytes:
            raise BoxwrightError(f"a tensor has {tensor.slot_bytes} bytes an image, not {nbytes}")
        is_local = tensor.gpu_index == self._stream.gpu.index
        return [(tensor.pointer + slot * nbytes, is_local) for slot in range(tensor.slots)]

    def _move(self, targets_and_sources: Sequence[tuple[int, int]], nbytes: int) -> None:
        if targets_and_sources:
            self._stream.upload(self._moves.pointer, np.array(targets_and_sources, np.uint64))
            self._kernel.launch((_BLOCKS_A_PIECE, len(targets_and_sources)), self._moves, nbytes)
