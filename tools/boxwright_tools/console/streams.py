"""Progress and notices go to stderr, so that stdout holds results alone."""

from rich.console import Console

# Markup is off because file names and labels are printed as they are.
log = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
