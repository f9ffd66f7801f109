"""The `boxwright` command: it parses flags and prints, and leaves the work to the other packages."""

from boxwright_tools.cli.app import main, make_app

__all__ = ["main", "make_app"]
