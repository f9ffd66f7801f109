"""A worker's line to the hub."""

import mmap
import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection

from msgspec import msgpack

from boxwright.hub import messages, sockets
from boxwright.pictures import Picture
from boxwright.pipeline import Selected
from boxwright_client.contract import Thresholds
from boxwright_client.errors import BoxwrightError

_REPLIES = msgpack.Decoder(messages.Answer | messages.Failure)
# A batch of larger files or frames gives the rest of its memory back.
_RETAINED_BYTES = 256 << 20


class Relay:
    """Connects on first use, since a worker may be ready before its hub is."""

    def __init__(self, name: str) -> None:
        self.is_cut_off = False
        self._stage_seconds: dict[str, float] = defaultdict(float)
        self._decoder_fallbacks = 0
        self._name = name
        self._hub: Connection | None = None
        self._area_file = os.memfd_create(name)
        os.ftruncate(self._area_file, messages.AREA_BYTES)
        self._area = mmap.mmap(self._area_file, messages.AREA_BYTES)

    def run_batch(
        self, pictures: Sequence[Picture], thresholds: Sequence[Thresholds], want_masks: Sequence[bool]
    ) -> Selected:
        """As `Pipeline.run_batch`."""
        parcels = messages.pack_pictures(pictures, self._area)
        order = msgpack.encode(messages.Order(parcels, thresholds, want_masks))
        # The second try is for a hub that has made way for a newer one.
        encoded = self._ask(order) or self._ask(order)
        if self._area.tell() > _RETAINED_BYTES:
            self._area.madvise(mmap.MADV_REMOVE, _RETAINED_BYTES)
        if encoded is None:
            self.is_cut_off = True
            raise BoxwrightError("this model's hub is not running")
        reply = _REPLIES.decode(encoded)
        if isinstance(reply, messages.Failure):
            raise BoxwrightError(f"the hub failed on this batch:\n{reply.traceback}")
        for stage, seconds in reply.stage_seconds.items():
            self._stage_seconds[stage] += seconds
        self._decoder_fallbacks += reply.decoder_fallbacks
        return messages.unpack_answer(reply)

    def take_totals(self) -> tuple[dict[str, float], int]:
        """As `Workspace.take_totals`, of the hub's work for this worker."""
        totals = self._stage_seconds, self._decoder_fallbacks
        self._stage_seconds, self._decoder_fallbacks = defaultdict(float), 0
        return totals

    def close(self) -> None:
        self._hang_up()
        self._area.close()
        os.close(self._area_file)

    def _ask(self, order: bytes) -> bytes | None:
        try:
            if self._hub is None:
                if (link := sockets.connect(self._name)) is None:
                    return None
                with link:
                    socket.send_fds(link, [b"\0"], [self._area_file])
                    self._hub = Connection(link.detach())
            self._hub.send_bytes(order)
            return self._hub.recv_bytes()
        except (EOFError, OSError):
            self._hang_up()
            return None

    def _hang_up(self) -> None:
        if self._hub:
            self._hub.close()
        self._hub = None
