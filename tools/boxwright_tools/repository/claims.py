"""How `serve` shows other commands that it follows a repository, or has a model loaded.

A claim is a shared lock on the folder. It writes nothing, other containers see it, and it ends with `serve`.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

_POLL_S = 0.05


class Claim:
    """Holds a folder's lock. It does nothing if the folder is missing, or its file system has no locks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self.renew()

    def renew(self) -> None:
        """Takes the lock again, since another folder may have replaced the one at this path."""
        self.close()
        with suppress(OSError):
            self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def is_claimed(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(descriptor)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def wait_until_unclaimed(folder: Path, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while is_claimed(folder):
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_S)
    return True
