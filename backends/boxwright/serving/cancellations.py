"""Which requests have been cancelled, from the table that the guard's `cancellation.c` keeps inside Triton.

Triton itself tells an ensemble's steps nothing, and asking it about any other request is a round trip.
"""

import mmap
import os
from collections.abc import Callable

_FILE_VARIABLE = "BOXWRIGHT_CANCELLATIONS"
_NUMBERED = 0xB0C5


class Cancellations:
    def __init__(self) -> None:
        file = os.environ.get(_FILE_VARIABLE)
        self._numbers = memoryview(mmap.mmap(int(file), 0, prot=mmap.PROT_READ)).cast("Q") if file else None

    def watch(self, correlation_id: int | str) -> Callable[[], bool] | None:
        """None for a request that the guard has not numbered."""
        numbers = self._numbers
        if numbers is None or isinstance(correlation_id, str) or correlation_id >> 48 != _NUMBERED:
            return None
        return lambda: numbers[correlation_id % len(numbers)] == correlation_id
