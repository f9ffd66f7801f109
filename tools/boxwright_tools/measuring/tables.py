"""Measurements as plain tables, which read well in a terminal and paste into Markdown."""

from collections.abc import Mapping, Sequence

from boxwright_tools.measuring.perf_analyzer import Measurement


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """The keys are the headings. A row may lack some."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def rate_text(images_per_second: float) -> str:
    return f"{images_per_second:,.0f}" if images_per_second >= 100 else f"{images_per_second:.1f}"


def measurement_cells(point: Measurement) -> dict[str, str]:
    return {
        "Concurrency": str(point.concurrency),
        "Images/s": rate_text(point.images_per_second),
        "p50 ms": f"{point.p50_ms:,.1f}",
        "p99 ms": f"{point.p99_ms:,.1f}",
        "Mean batch": f"{point.mean_batch:.1f}",
    }
