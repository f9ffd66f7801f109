"""Holds each job's outcome from the end of its batch until a front collects it, or its lease ends."""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from msgspec.structs import replace

from boxwright.runner.messages import Lost, Outcome, Result, Unfinished

# An ensemble's steps cannot tell whether masks are wanted, so those of requests for boxes alone pile up.
# Whoever wants them asks straight after the boxes, so dropping the oldest starves nobody.
MOST_MASK_BYTES = 128 << 20
# Results with tiny masks would never reach that limit, so their number has one too.
MOST_LEFT_BEHIND = 16_384
_UNKNOWN = Lost("unknown")

OnOutcomes = Callable[[list[Outcome]], None]


@dataclass(slots=True, eq=False)
class _Collector:
    tokens: Sequence[bytes]
    keep: bool
    reply: OnOutcomes
    in_parts: bool
    missing: int = 0

    @property
    def is_due(self) -> bool:
        return not self.missing or (self.in_parts and self.missing < len(self.tokens))


class ResultStore:
    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._pending: dict[bytes, list[_Collector]] = {}
        # Each outcome with the end of its lease, soonest first.
        self._finished: OrderedDict[bytes, tuple[float, Outcome]] = OrderedDict()
        # The size of each result whose boxes have been collected, and whose masks have not.
        self._left_behind: OrderedDict[bytes, int] = OrderedDict()
        self._left_bytes = 0

    def __len__(self) -> int:
        return len(self._pending) + len(self._finished)

    def knows(self, tokens: Iterable[bytes]) -> bool:
        return all(token in self._pending or token in self._finished for token in tokens)

    def expect(self, tokens: Iterable[bytes]) -> None:
        for token in tokens:
            self._pending[token] = []

    def collect(self, tokens: Sequence[bytes], keep: bool, reply: OnOutcomes, in_parts: bool = False) -> None:
        """`reply` is called once: when the last of these jobs has finished or, `in_parts`, the first."""
        collector = _Collector(tokens, keep, reply, in_parts)
        for token in tokens:
            if token in self._pending:
                self._pending[token].append(collector)
                collector.missing += 1
        if collector.is_due:
            reply(self._hand_over(collector))

    def finish(self, tokens: Sequence[bytes], outcomes: Sequence[Outcome]) -> None:
        deadline, collectors = time.monotonic() + self._lease_seconds, []
        for token, outcome in zip(tokens, outcomes, strict=True):
            self._finished[token] = deadline, outcome
            collectors += self._pending.pop(token)
        for collector, count in Counter(collectors).items():
            collector.missing -= count
            if collector.is_due:
                collector.reply(self._hand_over(collector))

    def expire(self) -> None:
        now = time.monotonic()
        if ended := {token for token, _ in takewhile(lambda item: item[1][0] <= now, self._finished.items())}:
            # A request's first pictures may finish long before its last, with their collector waiting.
            collectors = {collector for each in self._pending.values() for collector in each}
            for token in ended.difference(*(collector.tokens for collector in collectors)):
                self._drop(token)

    def _hand_over(self, collector: _Collector) -> list[Outcome]:
        take = self._without_masks if collector.keep else self._drop
        outcomes = [
            self._withdraw(collector, token) if token in self._pending else take(token)
            for token in collector.tokens
        ]
        if not collector.keep:
            return outcomes
        while len(left := self._left_behind) > len(outcomes) and (
            self._left_bytes > MOST_MASK_BYTES or len(left) > MOST_LEFT_BEHIND
        ):
            self._drop(next(iter(left)))
        return outcomes

    def _withdraw(self, collector: _Collector, token: bytes) -> Unfinished:
        self._pending[token].remove(collector)
        return Unfinished()

    def _without_masks(self, token: bytes) -> Outcome:
        _, outcome = self._finished.get(token, (0, _UNKNOWN))
        if not isinstance(outcome, Result) or outcome.masks is None:
            return outcome
        if token not in self._left_behind:
            self._left_behind[token] = nbytes = len(outcome.kept) + sum(map(len, outcome.masks))
            self._left_bytes += nbytes
        return replace(outcome, masks=None)

    def _drop(self, token: bytes) -> Outcome:
        self._left_bytes -= self._left_behind.pop(token, 0)
        return self._finished.pop(token, (0, _UNKNOWN))[1]
