"""Progress and notices go to stderr, so that stdout holds results alone."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

# Control codes other than tab and newline, and the marks that reverse the rest of a line.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Labels and file names come from other people's files, and must not drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


# Markup is off because file names and labels are printed as they are.
log = _PlainConsole(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
out = _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
