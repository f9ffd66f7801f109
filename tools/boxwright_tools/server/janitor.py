"""A script that waits for its parent to die, and then ends Triton's processes and removes their files.

A parent that does its own cleaning kills it. It runs with `-I -S`, so it imports only the standard library.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

_CHECK_S = 0.25
_EXIT_S = 0.2  # a process that is dying may still make a file


def janitor_command(group: int, folder: Path, shared_memory: Path) -> list[str]:
    """`shared_memory` is a pattern for Triton's files."""
    return [sys.executable, "-I", "-S", __file__, *map(str, (os.getpid(), group, folder, shared_memory))]


def _clean_up(group: int, folder: Path, shared_memory: Path) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    time.sleep(_EXIT_S)
    for path in shared_memory.parent.glob(shared_memory.name):
        path.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    parent, group, folder, shared_memory = sys.argv[1:]
    # The end of a pipe would not come for as long as a fork of the parent lives.
    while os.getppid() == int(parent):
        time.sleep(_CHECK_S)
    _clean_up(int(group), Path(folder), Path(shared_memory))
