"""Files are worked on side by side, but their results come out one file after another."""

import pickle
import tempfile
from collections.abc import Callable
from typing import IO

_IN_MEMORY_BYTES = 1 << 20


class TextOrder:
    """What is not yet due waits in temporary files. Sources that were never `expect`ed do not wait."""

    def __init__(self, write: Callable[[str, str], None]) -> None:
        self._write = write
        self._waiting: dict[str, IO[bytes]] = {}  # in order; the first is written straight out
        self._ended: set[str] = set()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def unended(self) -> int:
        return len(self._waiting) - len(self._ended)

    def expect(self, name: str) -> None:
        self._waiting[name] = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115

    def write(self, name: str, printed: str, recorded: str) -> None:
        if name in self._waiting and name != next(iter(self._waiting)):
            pickle.dump((printed, recorded), self._waiting[name])
        else:
            self._write(printed, recorded)

    def end(self, name: str) -> None:
        if name in self._waiting:
            self._ended.add(name)
        while (first := next(iter(self._waiting), None)) in self._ended:
            self._ended.remove(first)
            self._waiting.pop(first).close()
            if self._waiting:
                self._release(next(iter(self._waiting.values())))

    def end_all(self) -> None:
        for name in list(self._waiting):
            self.end(name)

    def _release(self, spool: IO[bytes]) -> None:
        size = spool.tell()
        spool.seek(0)
        while spool.tell() < size:
            self._write(*pickle.load(spool))
