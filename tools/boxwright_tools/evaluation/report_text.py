"""The report of `boxwright eval`, for a terminal."""

import shlex
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, get_args

from rich.cells import cell_len

from boxwright_tools.console import printable
from boxwright_tools.evaluation.comparison import AveragePrecision, Kind

_AP_HEADINGS = ("AP", "AP50", "AP75", "small", "medium", "large")
_NARROWEST_COLUMN = 6
_Cell = str | int | float | None


def describe(report: dict[str, Any]) -> str:
    lines = [_title(report), *(_classifier if report["task"] == "classify" else _detector)(report)]
    return "\n".join(map(printable, lines))


def side_by_side(reports: Mapping[str, dict[str, Any]]) -> str:
    """A column for each model, under its key. Two models also get the second's gain over the first."""
    first, *_ = every = list(reports.values())
    headings = [*reports, *["change"] * (len(every) == 2)]

    def row(*values: float | None) -> list[_Cell]:
        gains = [None if a is None or b is None else f"{b - a:+.4f}" for a, b in pairwise(values)]
        return [*values, *gains] if len(values) == 2 else [*values]

    def figure(entry: dict[str, Any], path: Sequence[str]) -> Any:
        return reduce(lambda value, key: value and value[key], path, entry)

    overall: dict[str, tuple[str, ...]]
    if first["task"] == "classify":
        overall, by_class, count = {"top-1": ("top1",), "top-5": ("top5",)}, ["top-1"], "images"
    else:
        kinds = [kind for kind in get_args(Kind) if any(report[kind] for report in every)]
        overall = {
            f"{kind} {heading}": (kind, key)
            for kind in kinds
            for heading, key in zip(_AP_HEADINGS, AveragePrecision._fields, strict=True)
        } | {"best F1": ("best_f1", "f1")}
        by_class, count = [f"{kind} AP" for kind in kinds], "objects"
    totals = [[name, *row(*(figure(report, path) for report in every))] for name, path in overall.items()]
    lines = [*map(_title, every), "", *_table([["", *headings], *totals])]
    # Two categories may share a name.
    classes = [{(each["name"], each[count]): each for each in report["classes"]} for report in every]
    for name in by_class:
        rows = [
            [*key, *row(*(figure(own[key], overall[name]) if key in own else None for own in classes))]
            for key in dict.fromkeys(key for own in classes for key in own)
        ]
        lines += ["", *_table([[name, count, *headings], *rows])]
    return "\n".join(map(printable, lines))


def _title(report: dict[str, Any]) -> str:
    return f"{report['model']} version {report['version']}, {report['images']} images"


def _classifier(report: dict[str, Any]) -> list[str]:
    keys = ("name", "images", "top1", "top5", "precision")
    rows = [[entry[key] for key in keys] for entry in report["classes"]]
    return [
        *_table([["top-1", report["top1"]], ["top-5", report["top5"]]]),
        "",
        *_table([["class", "images", "top-1", "top-5", "precision"], *rows]),
    ]


def _detector(report: dict[str, Any]) -> list[str]:
    kinds = [kind for kind in get_args(Kind) if report[kind] is not None]
    main = "oriented" if "oriented" in kinds else "box"
    others = [kind for kind in kinds if kind != main]
    rows = [
        [
            *(entry["name"], entry["objects"], entry[main]["ap"], entry[main]["ap50"]),
            *(entry[kind] and entry[kind]["ap"] for kind in others),
            *(entry["precision"], entry["recall"]),
            *((own["f1"], str(own["score"])) if (own := entry["best_f1"]) else (None, None)),
        ]
        for entry in report["classes"]
    ]
    headings = ["class", "objects", "AP", "AP50", *(f"{kind} AP" for kind in others)]
    best = report["best_f1"]
    if best["f1"]:
        advice = [
            f"Best F1: {best['f1']:.4f} with --score {best['score']}, where precision is "
            f"{best['precision']:.4f} and recall {best['recall']:.4f}. The table uses this score.",
            f"Best F1 of each class: --classes {shlex.quote(best['classes'])}",
        ]
    else:
        advice = ["No detection is right, so no threshold is best."]
    return [
        *_table([["", *_AP_HEADINGS], *([kind, *report[kind].values()] for kind in kinds)]),
        "",
        *_table([[*headings, "precision", "recall", "best F1", "at score"], *rows]),
        "",
        *advice,
    ]


def _table(rows: Sequence[Sequence[_Cell]]) -> list[str]:
    """Names to the left and figures to the right. A Chinese character takes two columns."""
    texts = [[_text(cell) for cell in row] for row in rows]
    first, *rest = (max(map(cell_len, column)) for column in zip(*texts, strict=True))
    widths = [2 + max(width, _NARROWEST_COLUMN) for width in rest]
    return [
        name + " " * (max(first, 4) - cell_len(name)) + "".join(map(str.rjust, figures, widths))
        for name, *figures in texts
    ]


def _text(cell: _Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.4f}"
    return "-" if cell is None else printable(" ".join(str(cell).split()))
