"""The results as Markdown and as a plot. Whatever was not measured is left out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from boxwright_tools.console.tables import markdown_table
from boxwright_tools.measuring.reports import rate_text

Results = Mapping[str, Mapping[str, Any]]

_PLOTTED = {
    "baseline": "Baseline ensemble",
    "client_side": "Client-side processing",
    "ensemble": "Boxwright ensemble",
    "fused": "Boxwright fused",
    "bound": "Bound: decode and engine only",
    "decoder": "Limit: bare decoder",
    "engine": "Limit: bare engine",
}
_ROWS = _PLOTTED | {
    "fused_low_score": "Boxwright fused, score 0.001",
    "fused_1080p": "Boxwright fused, 1080p",
    "decoder_1080p": "Limit: bare decoder, 1080p",
    "ensemble_one_client": "Boxwright ensemble, one client",
    "fused_one_client": "Boxwright fused, one client",
    "bound_one_client": "Bound, one client",
    "cpu_bare_loop": "CPU: bare loop",
    "cpu_ensemble": "CPU: Boxwright ensemble",
    "cpu_fused": "CPU: Boxwright fused",
}


class _Target(NamedTuple):
    """An entry's figure, divided by the same figure of `against` where there is one."""

    text: str
    entry: str
    against: str | None
    limit: float
    figure: str = "images_per_second"
    at_least: bool = True


_TARGETS = (
    _Target("Fused / baseline", "fused", "baseline", 10),
    _Target("Fused / bound", "fused", "bound", 0.85),
    _Target("Fused / client-side", "fused", "client_side", 1),
    _Target("Ensemble / baseline", "ensemble", "baseline", 4),
    _Target("One client's p50, fused / bound", "fused_one_client", "bound_one_client", 1.2, "p50_ms", False),
    _Target("1080p, fused / bare decoder", "fused_1080p", "decoder_1080p", 0.7),
    _Target("Score 0.001 / score 0.25", "fused_low_score", "fused", 0.5),
    _Target("AP's distance from the reference", "fused_low_score", None, 0.003, "ap_distance", False),
    _Target("GPU memory of the largest process at batch 32, GB", "instance", None, 2, "gpu_gb", False),
    _Target("Warm restart of fused, s", "fused", None, 20, "ready_seconds", False),
    _Target("Warm restart of the ensemble, s", "ensemble", None, 20, "ready_seconds", False),
    _Target("CPU ensemble / bare loop", "cpu_ensemble", "cpu_bare_loop", 0.85),
    _Target("CPU fused / bare loop", "cpu_fused", "cpu_bare_loop", 0.85),
)


def markdown(results: Results) -> str:
    setup = ", ".join(f"{key} {value}" for key, value in results["setup"].items())
    tables = ([_row(title, entry) for title, entry in _measured(results, _ROWS)], list(_verdicts(results)))
    return (
        "\n\n".join([f"Measured with: {setup}.", *(markdown_table(rows) for rows in tables if rows)]) + "\n"
    )


def plot(results: Results, path: Path) -> None:
    entries = dict(_measured(results, _PLOTTED))
    if not entries:
        return
    rates = [entry["images_per_second"] for entry in entries.values()]
    lows, highs = zip(*(entry["spread"] for entry in entries.values()), strict=True)
    whiskers = [[abs(end - rate) for end, rate in zip(ends, rates, strict=True)] for ends in (lows, highs)]
    colours = ["#1f77b4" if title.startswith("Boxwright") else "#b0b0b0" for title in entries]
    figure = Figure(figsize=(7.5, 1 + 0.35 * len(entries)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(entries), rates, xerr=whiskers, color=colours)
    axes.bar_label(bars, [rate_text(rate) for rate in rates], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"Images a second on {results['setup']['device']}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def _measured(results: Results, titles: Mapping[str, str]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, title in titles.items():
        if "images_per_second" in results.get(name, {}):
            yield title, results[name]


def _row(title: str, entry: Mapping[str, Any]) -> dict[str, str]:
    figures = {"p50 ms": "p50_ms", "p99 ms": "p99_ms", "Mean batch": "mean_batch"}
    batch = {"batch": entry["max_batch"]} if "max_batch" in entry else {}
    setting = {**entry.get("instances", {}), **batch, **entry.get("setting", {})}
    return {
        "Contender": title,
        "Images/s": rate_text(entry["images_per_second"]),
        "Spread": " to ".join(map(rate_text, entry["spread"])),
        **{heading: f"{entry[key]:,.1f}" if key in entry else "" for heading, key in figures.items()},
        "Detections": str(entry.get("detections", "")),
        "Setting": ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in setting.items()),
    }


def _verdicts(results: Results) -> Iterator[dict[str, str]]:
    for target in _TARGETS:
        value = results.get(target.entry, {}).get(target.figure)
        divisor = results.get(target.against, {}).get(target.figure) if target.against else 1
        if value is not None and divisor:
            measured = value / divisor
            met = measured >= target.limit if target.at_least else measured <= target.limit
            yield {
                "Target": target.text,
                "Wanted": f"{'at least' if target.at_least else 'at most'} {target.limit:g}",
                "Measured": f"{measured:.4g}",
                "Met": "yes" if met else "NO",
            }
