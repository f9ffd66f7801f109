"""The terminal: results on stdout, notices and progress on stderr, and tables."""

from boxwright_tools.console.streams import log, out, printable

__all__ = ["log", "out", "printable"]
