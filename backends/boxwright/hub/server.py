"""The hub itself: a thread for each worker, which has its orders run in the lanes."""

import mmap
import os
import socket
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from multiprocessing.connection import Connection

from msgspec import msgpack

from boxwright.hub import messages, sockets
from boxwright.hub.dispatch import Dispatcher, Reply, Work
from boxwright.pipeline import Pipeline

_ORDERS = msgpack.Decoder(messages.Order)


class Hub:
    def __init__(self, name: str, lanes: Sequence[Pipeline]) -> None:
        self._dispatcher = Dispatcher(lanes, _run_together)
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
                    pictures = messages.unpack_pictures(order.parcels, area)
                    reply = self._dispatcher.submit(Work(pictures, order.thresholds, order.want_masks))
                    worker.send_bytes(msgpack.encode(reply))


def _run_together(lane: Pipeline, orders: Sequence[Work]) -> list[Reply]:
    try:
        selected = lane.run_batch(
            [picture for work in orders for picture in work.pictures],
            [thresholds for work in orders for thresholds in work.thresholds],
            [wanted for work in orders for wanted in work.want_masks],
        )
        ends = accumulate((len(work.pictures) for work in orders), initial=0)
        # The first answer takes the whole batch's totals, so that they are counted once.
        return [
            messages.pack_answer(selected.part(slice(*span)), *lane.workspace.take_totals())
            for span in pairwise(ends)
        ]
    except Exception:
        if not lane.workspace.is_usable():
            os.write(2, f"{traceback.format_exc()}boxwright: the hub's CUDA context is lost\n".encode())
            os._exit(1)
        return [messages.Failure(traceback.format_exc())] * len(orders)
