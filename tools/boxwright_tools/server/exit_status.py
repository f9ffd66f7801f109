"""How a process ended, in words."""

import signal


def describe_exit(status: int) -> str:
    """`status` is as `subprocess` gives it."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), "unnamed")
    hint = ", which Linux sends when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({name}){hint}"
