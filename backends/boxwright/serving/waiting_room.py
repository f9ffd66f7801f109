"""The requests that wait for a front: which of them go next, and when a newcomer is turned away.

Triton does not pass on a client's deadline. The room learns it from the age at which requests are given up.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from operator import attrgetter

from msgspec import Struct

from boxwright.serving.requests import Reply, Request

# A request is started in time if it has waited less than this share of its client's patience.
_TIMELY_SHARE = 0.5
# While it sheds load, the room holds this share, so that it is soon empty once the overload ends.
_HELD_SHARE = 1 / 3
_PATIENCE_LASTS_S = 10
# The room sheds load once this many requests more than a quarter of those answered have been given up.
_SHEDDING_SCORE, _ANSWER_SCORE = 4, -0.25
# Only those count that came this long after the first was given up.
_LASTING_S = 1
# Shedding ends once the room has stood empty, or has turned nobody away, for so long.
_IDLE_S, _CALM_S = 0.5, 3
# Work that has left the room cannot be taken back, so it leaves in short batches. An overload wastes the one
# that is under way when its clients start to give up.
_BATCH_SHARE, _SHORTEST_BATCH_S, _LONGEST_BATCH_S = 0.2, 0.1, 0.2

_arrival = attrgetter("arrived_at")


class Waiter(Struct, eq=False):
    request: Request
    send: Callable[[Reply], None]
    is_cancelled: Callable[[], bool]
    arrived_at: float
    pictures: int
    nbytes: int
    batch_key: Hashable = None  # only requests with the same one share a batch


class WaitingRoom:
    """First come, first served, until clients start to give up. It is not safe for threads by itself.

    The head of a line that is too long is all about to be given up, so serving it would answer nobody. Such
    requests are passed over until they are given up, or have outlasted the others' patience.
    """

    def __init__(self) -> None:
        self.waiters: list[Waiter] = []  # oldest first
        # These two include the requests that have been taken and have not yet left.
        self.pictures = self.nbytes = 0
        self._patience_s = 0.0
        self._first_given_up_at = self._last_given_up_at = self._shed_at = self._left_at = -math.inf
        self._score = 0.0

    def add(self, waiter: Waiter) -> None:
        if not self.pictures and waiter.arrived_at - self._left_at > _IDLE_S:
            self._shed_at = -math.inf
        self.waiters.append(waiter)
        self.pictures += waiter.pictures
        self.nbytes += waiter.nbytes

    def is_strained(self, now: float) -> bool:
        """Whether clients have lately given up, or been turned away."""
        return now - max(self._last_given_up_at, self._shed_at) < _PATIENCE_LASTS_S

    def sheds(self, seconds_a_picture: float, now: float) -> bool:
        """Whether to turn a newcomer away, because clients keep giving up sooner than it would start."""
        if now - self._shed_at > _CALM_S + self._patience_s or not self.waiters:
            return False
        if self.pictures * seconds_a_picture <= _HELD_SHARE * self._patience_s:
            return False
        self._shed_at = now
        return True

    def take(
        self, seconds_a_picture: float, most_pictures: float, most_bytes: int, now: float
    ) -> list[Waiter]:
        """The next batch, which has at least one request if any waits."""
        patience_s = self._patience_s if self.is_strained(now) else math.inf
        seconds = min(_LONGEST_BATCH_S, max(_SHORTEST_BATCH_S, _BATCH_SHARE * patience_s))
        most_pictures = min(most_pictures, seconds / seconds_a_picture)
        batch: list[Waiter] = []
        for waiter in self._in_turn(patience_s, now):
            most_pictures -= waiter.pictures
            most_bytes -= waiter.nbytes
            if batch and (min(most_pictures, most_bytes) < 0 or waiter.batch_key != batch[0].batch_key):
                break
            batch.append(waiter)
        taken = set(batch)
        self.waiters = [waiter for waiter in self.waiters if waiter not in taken]
        return batch

    def take_cancelled(self) -> list[Waiter]:
        """Those at the head of the line, where they are found when all have the same deadline."""
        alive = (at for at, waiter in enumerate(self.waiters) if not waiter.is_cancelled())
        count = next(alive, len(self.waiters))
        cancelled, self.waiters = self.waiters[:count], self.waiters[count:]
        return cancelled

    def leave(self, answered: list[Waiter], given_up: list[Waiter], now: float) -> None:
        """For every request that has been taken."""
        for waiter in chain(answered, given_up):
            self.pictures -= waiter.pictures
            self.nbytes -= waiter.nbytes
        self._score = max(0, self._score + _ANSWER_SCORE * len(answered))
        self._left_at = now
        if not given_up:
            return
        self._patience_s = now - max(map(_arrival, given_up))
        if now - self._last_given_up_at > max(_LASTING_S, self._patience_s):
            self._first_given_up_at, self._score = now, 0
        self._last_given_up_at = now
        # One client that goes away gives up much at once. An overload goes on with requests that came later.
        self._score += sum(waiter.arrived_at > self._first_given_up_at + _LASTING_S for waiter in given_up)
        if self._score >= _SHEDDING_SCORE:
            self._shed_at, self._score = now, _SHEDDING_SCORE

    def _in_turn(self, patience_s: float, now: float) -> Iterable[Waiter]:
        waiters = self.waiters
        late = bisect_left(waiters, now - patience_s, key=_arrival)
        timely = bisect_left(waiters, now - _TIMELY_SHARE * patience_s, key=_arrival)
        return chain(waiters[:late], waiters[timely:], reversed(waiters[late:timely]))
