"""Precision against recall, both against the score threshold, and the confusion matrix."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from numpy.typing import NDArray

from boxwright_tools.evaluation.comparison import RECALLS
from boxwright_tools.evaluation.detector import DetectorOutcome
from boxwright_tools.evaluation.operating_points import Confusion
from boxwright_tools.evaluation.plots.fonts import shortened

_MOST_PANELS = 120
_PANEL_INCHES = 1.7, 1.5
_MOST_CLASSES = 100


def overall_curves(outcome: DetectorOutcome) -> Figure:
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    trade_off, by_score = figure.subplots(1, 2)
    for kind, comparison in outcome.comparisons.items():
        mean = np.mean(list(comparison.curves.values()), axis=0)
        trade_off.plot(RECALLS, mean, label=f"{kind}, AP50 {comparison.overall.ap50:.3f}")
    trade_off.set(title="The mean of the classes, at an overlap of 0.5", xlabel="Recall", ylabel="Precision")
    scores = np.linspace(outcome.least_score, 1, 200)
    points = np.array([outcome.ranking.at(score)[1:] for score in scores], float)
    by_score.plot(scores, points, label=["Precision", "Recall", "F1"])
    best = outcome.best
    by_score.axvline(best.score, color="grey", linestyle=":", label=f"Best F1, {best.f1:.3f} at {best.score}")
    by_score.set(title="All objects together", xlabel="Score threshold")
    for axes in (trade_off, by_score):
        _frame(axes)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=4, frameon=False, columnspacing=1)
    return figure


def class_curves(outcome: DetectorOutcome, names: Mapping[int, str]) -> Figure:
    """A panel for each class, since lines of many colours cannot be told apart."""
    scores = outcome.main.by_category
    shown = sorted(scores, key=lambda id_: scores[id_].ap50)[:_MOST_PANELS]
    columns = math.ceil(math.sqrt(len(shown)))
    rows = math.ceil(len(shown) / columns)
    width, height = max(7, 0.8 + columns * _PANEL_INCHES[0]), max(4.5, 1.5 + rows * _PANEL_INCHES[1])
    figure = Figure(figsize=(width, height))
    # Fixed margins, because a layout engine takes many seconds over this many panels.
    left, right, bottom, top = 0.75 / width, 1 - 0.2 / width, 0.6 / height, 1 - 0.9 / height
    figure.subplots_adjust(left, bottom, right, top, wspace=0.12, hspace=0.45)
    grid = figure.add_gridspec(rows, columns)
    for place, id_ in enumerate(shown):
        axes, curve = figure.add_subplot(grid[place]), outcome.main.curves[id_]
        axes.fill_between(RECALLS, curve, alpha=0.15, linewidth=0)
        axes.plot(RECALLS, curve)
        if best := outcome.best_by_category.get(id_):
            axes.plot(best.recall, best.precision or 0, "o", color="C1", markersize=4, clip_on=False)
        objects = outcome.rankings[id_].objects
        axes.set_title(
            f"{shortened(names[id_], 22)}\nAP50 {scores[id_].ap50:.2f}, n = {objects}", size=8, pad=3
        )
        _frame(axes)
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"])
        axes.tick_params(
            labelsize=7, labelleft=place % columns == 0, labelbottom=place + columns >= len(shown)
        )
    which = (
        "Each class" if len(shown) == len(scores) else f"The weakest {len(shown)} of {len(scores)} classes"
    )
    figure.suptitle(f"{which}, weakest first. The dot is its best F1", y=1 - 0.15 / height)
    figure.supxlabel("Recall", y=0.1 / height)
    figure.supylabel("Precision", x=0.1 / width)
    return figure


def _frame(axes: Axes) -> None:
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)


def confusion_matrix(confusion: Confusion, names: Mapping[int, str], title: str) -> Figure:
    """The matrix of true against found classes. If there are too many, the least confused share one row."""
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
