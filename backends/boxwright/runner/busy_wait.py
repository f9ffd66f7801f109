"""When to poll through a wait. Waking a core that has gone to sleep adds up to 0.2 ms to a request."""

import time

from boxwright import sizing

_LONGEST_S = 0.005
# A run of this many short waits means a light load on a quick network. Any other load needs the core more.
_SHORT_WAITS = 8


class BusyWait:
    """For one wait after another."""

    def __init__(self) -> None:
        self._is_allowed = sizing.has_core_to_spare()
        self._short_waits = 0
        self._until = 0.0

    def begin(self) -> None:
        self._until = time.monotonic() + _LONGEST_S

    def is_on(self) -> bool:
        return self._short_waits >= _SHORT_WAITS and time.monotonic() < self._until

    def end(self) -> None:
        """Without a `begin`, it counts as a long wait."""
        was_short = self._is_allowed and time.monotonic() < self._until
        self._short_waits, self._until = self._short_waits + 1 if was_short else 0, 0.0
