"""The report of `boxwright eval`, for a terminal."""

import shlex
from collections.abc import Sequence
from typing import Any, get_args

from rich.cells import cell_len

from boxwright_tools.console import printable
from boxwright_tools.evaluation.comparison import Kind

_AP_HEADINGS = ("AP", "AP50", "AP75", "small", "medium", "large")
_NARROWEST_COLUMN = 6
_Cell = str | int | float | None


def describe(report: dict[str, Any]) -> str:
    title = f"{report['model']} version {report['version']}, {report['images']} images"
    lines = [title, *(_classifier if report["task"] == "classify" else _detector)(report)]
    return "\n".join(map(printable, lines))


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
