"""The processes around a server."""

from contextlib import suppress

import psutil


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def runners_of(server_pid, model):
    """Its living runners, those too whose starting front has gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if words[3:5] == ["boxwright.runner", model] and words[-2] == str(server_pid):
                found.append(process)
    return found
