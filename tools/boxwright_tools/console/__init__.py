"""The terminal: results on stdout, notices and progress on stderr, and tables."""

from boxwright_tools.console.streams import MultilineError, log, naming_failures, out, printable, write_stdout

__all__ = ["MultilineError", "log", "naming_failures", "out", "printable", "write_stdout"]
