"""The terminal: results on stdout, and notices, progress and usage errors on stderr."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn
from rich.text import Text

from boxwright_client.errors import BoxwrightError

# Control codes other than tab, and the marks that reverse the rest of a line.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Finding(NamedTuple):
    """A line of `doctor`'s report."""

    level: Literal["ok", "note", "warning", "error"]
    subject: str
    text: str  # with the fix, unless all is well


def printable(text: str) -> str:
    """The text with its control codes escaped, so that a label or file name cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class MultilineError(BoxwrightError):
    """An error that takes several lines, such as commands to copy. Any other is printed as one line."""

    def __str__(self) -> str:
        return "\n".join(self.args)


@contextmanager
def naming_failures(name: object) -> Iterator[None]:
    """Adds the file's name to a failed write's error, which the system leaves out."""
    try:
        yield
    except OSError as error:
        raise BoxwrightError(f"cannot write {name}: {error.strerror or error}") from error


def write_stdout(content: str | bytes) -> None:
    """Writes to stdout with no escaping and no buffering."""
    with _stdout_failures():
        if isinstance(content, str):
            print(content, end="", flush=True)
        else:
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()


@contextmanager
def _stdout_failures() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # a reader such as `head` has had enough, which needs no message
    except OSError:
        # Without this, Python would try the write again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        with naming_failures("stdout"):
            raise


class _StderrConsole(Console):
    """Each `print` gives one line, since line breaks are escaped too."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


class _StdoutConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str("\n".join(map(printable, text.split("\n"))), **options)

    def print(self, *objects: Any, **options: Any) -> None:
        with _stdout_failures():
            super().print(*objects, **options)


# Markup is off because file names and labels are printed as they are.
log = _StderrConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
out = _StdoutConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)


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


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """The keys are the headings. A row may lack some."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([printable(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


class UsageError(BoxwrightError):
    """The command line is wrong, rather than a file or the server."""

    def __init__(self, message: str, flag: str | None = None) -> None:
        super().__init__(message)
        self.flag = flag
