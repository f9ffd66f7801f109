"""Keeps what is slow to make and to free, for whoever next needs the same kind."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Spares(Generic[Item]):
    """For any thread. It takes no lock, since finalisers put things here."""

    def __init__(self) -> None:
        self._by_kind: defaultdict[Hashable, deque[tuple[float, Item]]] = defaultdict(deque)

    def put(self, kind: Hashable, item: Item) -> None:
        self._by_kind[kind].append((time.monotonic(), item))

    def take(self, kind: Hashable) -> Item | None:
        """The newest, so that those which are not needed grow old."""
        try:
            return self._by_kind[kind].pop()[1]
        except IndexError:
            return None

    def items(self) -> list[Item]:
        return [item for spares in list(self._by_kind.values()) for _, item in spares.copy()]

    def drop_old(self, seconds: float, most: int) -> None:
        oldest_kept = time.monotonic() - seconds
        for kind, spares in self._by_kind.copy().items():
            try:
                while most and spares[0][0] < oldest_kept:
                    spares.popleft()
                    most -= 1
            except IndexError:
                self._by_kind.pop(kind, None)
