"""Lets one of a model's workers at a time run its network on a GPU.

Left alone, the GPU switches between their batches every few milliseconds, and each switch costs time.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from boxwright.cache import digest


class Turns:
    """Linux frees an `flock` when its holder dies, and wakes a waiter where `filelock` would poll."""

    def __init__(self, folder: Path, gpu_index: int) -> None:
        # The workers of one server are its children.
        name = f"boxwright-turns-{digest(os.getppid(), os.fsencode(folder), gpu_index)}"
        self._path = Path(tempfile.gettempdir(), name)
        self._file = os.open(self._path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)

    @contextmanager
    def take(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._file)
        self._path.unlink(missing_ok=True)
