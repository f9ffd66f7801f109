"""The confusion matrix."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from boxwright_tools.evaluation.confusion import Confusion
from boxwright_tools.evaluation.plots.lettering import shortened

_MOST_CLASSES = 100


def confusion_matrix(confusion: Confusion, names: Mapping[int, str], title: str) -> Figure:
    """Past what can be read, the classes with the fewest mistakes share a row and a column."""
    mistakes: Counter[int] = Counter()
    for (truth, found), count in confusion.items():
        for id_ in (truth, found):
            if id_ is not None:
                mistakes[id_] += count * (truth != found)
    shown = sorted(id_ for id_, _ in mistakes.most_common(_MOST_CLASSES))
    ticks = [shortened(names[id_]) for id_ in shown]
    if others := len(mistakes) - len(shown):
        ticks.append(f"({others} other classes)")
    places = {id_: place for place, id_ in enumerate(shown)} | {None: len(ticks)}
    counts = np.zeros((len(ticks) + 1,) * 2, int)
    for (truth, found), count in confusion.items():
        counts[places.get(truth, len(shown)), places.get(found, len(shown))] += count
    if not counts[-1].any():
        counts = counts[:-1] if counts[:, -1].any() else counts[:-1, :-1]
    return _drawn(counts, ticks, title)


def _drawn(counts: NDArray[np.int_], ticks: list[str], title: str) -> Figure:
    rows, columns = counts.shape
    cell_inches = max(0.24, min(0.6, 8 / columns))
    side = max(6.5, 2.2 + cell_inches * columns)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    # The root lifts small shares, which are the mistakes that one looks for.
    axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    for row, column in np.argwhere(counts):
        text = str(counts[row, column])
        colour = "white" if shares[row, column] > 0.35 else "black"
        size = min(9, 100 * cell_inches / max(2, len(text)) - 1)
        axes.text(column, row, text, ha="center", va="center", size=size, color=colour, in_layout=False)
    axes.set_xticks(range(columns), [*ticks, "(missed)"][:columns], rotation=90)
    axes.set_yticks(range(rows), [*ticks, "(nothing there)"][:rows])
    # Lines to follow from a cell to its names.
    axes.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color="0.85", linewidth=0.4)
    axes.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color="0.85", linewidth=0.4)
    axes.set(title=f"{title}\nThe shade is the share of its row", xlabel="Found as", ylabel="True class")
    return figure
