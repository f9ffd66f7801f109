"""The progress bar of `detect` and `eval`."""

import sys

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from boxwright_tools.console.streams import log


def progress_bar() -> Progress:
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=log,
        transient=True,
        disable=not log.is_terminal,
        # Results scroll above the bar only if they are bound for the same screen.
        redirect_stdout=sys.stdout.isatty(),
    )
