"""Reports on work that takes minutes, such as building an engine, so that nobody takes it for a hang."""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_FIRST_REPORT_S = 2
_REPORT_INTERVAL_S = 15
# An open file with such a name tells `serve` of the work. It is unlinked, so a killed process leaves nothing.
_SIGN = "boxwright-progress-"


@contextmanager
def reporting(doing: str) -> Iterator[None]:
    """Says on stderr what is being done, for as long as the block lasts. A quick one says nothing."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        pause_s = _FIRST_REPORT_S
        while not done.wait(pause_s):
            minutes, seconds = divmod(round(time.monotonic() - start), 60)
            say(f"{doing}: {f'{minutes} min ' if minutes else ''}{seconds} s so far")
            pause_s = _REPORT_INTERVAL_S

    descriptor, name = tempfile.mkstemp(prefix=_SIGN)
    with os.fdopen(descriptor, "rb"):
        Path(name).unlink()
        threading.Thread(target=report, name="progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()


@contextmanager
def turn_at(lock_file: Path, awaited: str) -> Iterator[None]:
    """Holds a lock between processes, and reports the wait for it."""
    with reporting(f"waiting for {awaited}"):
        held = FileLock(lock_file).acquire()
    with held:
        yield


def is_reporting(pid: int) -> bool:
    """Whether a process of this user is inside `reporting`."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):  # closed meanwhile
                if descriptor.readlink().name.startswith(_SIGN):
                    return True
    return False


def say(text: str) -> None:
    """Prints a line on stderr in one write, so that the lines of several processes do not mix."""
    with suppress(OSError):
        print(f"boxwright: {text}\n", end="", file=sys.stderr, flush=True)
