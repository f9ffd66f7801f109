"""Decides which lane runs which workers' orders. Orders that have had to wait run as one batch."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from queue import SimpleQueue
from typing import NamedTuple

from boxwright.hub.messages import Answer, Failure
from boxwright.pictures import Picture
from boxwright.pipeline import Pipeline
from boxwright_client.contract import Thresholds

# A light batch costs the GPU and Python much the same whatever it holds. One decodes while another is in
# the network, and a third does better to wait and grow.
_LIGHT_BATCHES_AT_ONCE = 2
# In pictures of the network's size. A larger picture counts for more, since it takes longer to decode.
_LIGHT_BELOW = 16

Reply = Answer | Failure


class Work(NamedTuple):
    """The arguments of `Pipeline.run_batch`."""

    pictures: Sequence[Picture]
    thresholds: Sequence[Thresholds]
    want_masks: Sequence[bool]


class _Waiter(NamedTuple):
    work: Work
    # Its reply, or the batch that it must run to get that.
    inbox: SimpleQueue[Reply | Callable[[], Reply]]


class Dispatcher:
    """It has no threads: of the callers whose work is in a batch, the first runs it for all."""

    def __init__(self, lanes: Sequence[Pipeline], run: Callable[[Pipeline, list[Work]], list[Reply]]) -> None:
        """`run` gives a reply for each piece of work, and must not raise."""
        workspace = lanes[0].workspace
        self._max_batch = workspace.serving.max_batch
        self._network_pixels = workspace.detector.recipe.height * workspace.detector.recipe.width
        self._run = run
        self._free = list(lanes)
        self._waiting: list[_Waiter] = []
        self._light_batches = 0
        self._lock = threading.Lock()

    def submit(self, work: Work) -> Reply:
        waiter = _Waiter(work, SimpleQueue())
        with self._lock:
            self._waiting.append(waiter)
            self._start_batches()
        message = waiter.inbox.get()
        return message() if callable(message) else message

    def _start_batches(self) -> None:
        while self._waiting and self._free:
            totals = accumulate(len(waiter.work.pictures) for waiter in self._waiting)
            count = max(1, sum(total <= self._max_batch for total in totals))
            batch, rest = self._waiting[:count], self._waiting[count:]
            is_light = not rest and self._is_light(batch)
            if is_light and self._light_batches >= _LIGHT_BATCHES_AT_ONCE:
                return
            self._waiting = rest
            self._light_batches += is_light
            # Last in, first out: a light load stays on lanes whose caches are warm.
            batch[0].inbox.put(partial(self._lead, self._free.pop(), batch, is_light))

    def _is_light(self, batch: Sequence[_Waiter]) -> bool:
        pictures = [picture for waiter in batch for picture in waiter.work.pictures]
        load = sum(max(1, picture.pixel_count / self._network_pixels) for picture in pictures)
        return load < min(_LIGHT_BELOW, self._max_batch)

    def _lead(self, lane: Pipeline, batch: Sequence[_Waiter], is_light: bool) -> Reply:
        own, *others = self._run(lane, [waiter.work for waiter in batch])
        with self._lock:
            self._free.append(lane)
            self._light_batches -= is_light
            self._start_batches()
        for waiter, reply in zip(batch[1:], others, strict=True):
            waiter.inbox.put(reply)
        return own
