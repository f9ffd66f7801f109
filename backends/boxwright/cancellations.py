"""A table of the requests whose clients have gone, in a file that Triton, its fronts and the proxy share.

Triton tells an ensemble's steps nothing of a cancellation, and does not notice an HTTP client leave. So the
guard (`cancellation.c`) and the proxy give each request a number, as the correlation id that each step sees.
"""

import itertools
import mmap
import os
import secrets
from collections.abc import Callable
from pathlib import Path

TABLE_VARIABLE = "BOXWRIGHT_CANCELLATIONS"
_ENTRIES = 1 << 16
# The top byte of our numbers, which tells them apart from a client's own ids.
_MARK, _MARK_SHIFT = 0x5B, 56


class Cancellations:
    def __init__(self, path: Path) -> None:
        """Makes the table if it is missing. A sparse file would cause SIGBUS once the disk was full."""
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, 8 * _ENTRIES)
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")
        # The count starts at random, because several processes number requests and the table outlasts them.
        self._unused = itertools.count((_MARK << _MARK_SHIFT) + secrets.randbits(_MARK_SHIFT - 1))

    def new_number(self) -> int:
        return next(self._unused)

    def cancel(self, number: int) -> None:
        self._numbers[number % _ENTRIES] = number

    def watch(self, correlation_id: int | str) -> Callable[[], bool] | None:
        """A function that tells whether this request is cancelled. None if the id is not one of ours."""
        if isinstance(correlation_id, str) or correlation_id >> _MARK_SHIFT != _MARK:
            return None
        return lambda: self._numbers[correlation_id % _ENTRIES] == correlation_id
