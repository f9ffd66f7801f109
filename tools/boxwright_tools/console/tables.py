"""Plain tables, which read well in a terminal and paste into Markdown."""

from collections.abc import Mapping, Sequence

from boxwright_tools.console.streams import printable


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """The keys are the headings. A row may lack some."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([printable(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)
