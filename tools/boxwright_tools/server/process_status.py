"""How a process ended, in words, and whether one has been stopped."""

import signal
import time
from contextlib import suppress

import psutil

# A profiler or a debugger may stop a process for a moment.
_STOPPED_LIMIT_S = 3


class StoppedWatch:
    """A process that SIGSTOP has reached keeps its ports open, and answers nothing."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._stopped_at: float | None = None

    def is_overdue(self) -> bool:
        """To be called several times a second."""
        with suppress(psutil.NoSuchProcess):
            if self._process.status() == psutil.STATUS_STOPPED:
                self._stopped_at = self._stopped_at or time.monotonic()
                return time.monotonic() - self._stopped_at > _STOPPED_LIMIT_S
        self._stopped_at = None
        return False

    def resume(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.resume()


def describe_exit(status: int) -> str:
    """`status` is as `subprocess` gives it."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), "unnamed")
    hint = ", which Linux sends when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({name}){hint}"
