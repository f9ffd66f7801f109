"""The hub itself: a thread for each worker, which borrows a free lane for each batch."""

import mmap
import os
import socket
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import LifoQueue

from msgspec import msgpack

from boxwright.hub import messages, sockets
from boxwright.pipeline import Pipeline

_ORDERS = msgpack.Decoder(messages.Order)


class Hub:
    def __init__(self, name: str, lanes: Sequence[Pipeline]) -> None:
        # Last in, first out: a light load stays on one lane, whose caches are warm.
        self._free: LifoQueue[Pipeline] = LifoQueue()
        for lane in lanes:
            self._free.put(lane)
        self._pinned = lanes[0].workspace.pinned
        self._listener = sockets.listen(name)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            link, _ = self._listener.accept()
            if sockets.is_our_user(link):
                threading.Thread(target=self._serve, args=(link,), daemon=True).start()
            else:
                link.close()

    def _serve(self, link: socket.socket) -> None:
        with link, suppress(EOFError, ConnectionError):
            _, area_files, _, _ = socket.recv_fds(link, 1, 1)
            if not area_files:
                return
            with os.fdopen(area_files[0], "rb") as file:
                area = memoryview(mmap.mmap(file.fileno(), messages.AREA_BYTES))
            with Connection(link.detach()) as worker, self._pinned(area[: messages.PINNED_BYTES]):
                while True:
                    order = _ORDERS.decode(worker.recv_bytes())
                    worker.send_bytes(msgpack.encode(self._run(order, area)))

    def _run(self, order: messages.Order, area: memoryview) -> messages.Answer | messages.Failure:
        pictures = messages.unpack_pictures(order.parcels, area)
        lane = self._free.get()
        try:
            selected = lane.run_batch(pictures, order.thresholds, order.want_masks)
            return messages.pack_answer(selected, *lane.workspace.take_totals())
        except Exception:
            if not lane.workspace.is_usable():
                os.write(2, f"{traceback.format_exc()}boxwright: the hub's CUDA context is lost\n".encode())
                os._exit(1)
            return messages.Failure(traceback.format_exc())
        finally:
            self._free.put(lane)
