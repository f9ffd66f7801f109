"""The results as Markdown and as a plot. Whatever was not measured is left out."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from boxwright_tools.console.tables import markdown_table
from boxwright_tools.measuring.reports import rate_text
from comparison.study import LOADS, at_load

Results = Mapping[str, Mapping[str, Any]]

# Each contender's title, colour and line.
_CONTENDERS = {
    "ensemble": ("Boxwright ensemble", "#1f77b4", "-"),
    "fused": ("Boxwright fused", "#2ca02c", "-"),
    "no-jpeg-engines": ("Boxwright ensemble, no JPEG engines", "#1f77b4", ":"),
    "other-ensemble": ("Other checkout's ensemble", "#9ecae1", "--"),
    "other-fused": ("Other checkout's fused", "#a1d99b", "--"),
    "tuned": ("Tuned ensemble", "#d62728", "-"),
    "usual": ("Usual ensemble", "#ff7f0e", "-"),
    "nothing": ("Limit: a model that does nothing", "#909090", "--"),
}
_OTHERS = {
    "engine": "Limit: bare engine",
    "decoder": "Limit: bare decoder",
    "decoder-1080p": "Limit: bare decoder, 1080p",
    "fused-1080p": "Boxwright fused, 1080p",
    "fused-low-score": "Boxwright fused, score 0.001",
    "client-side": "Client-side processing",
    "three-models": "Three models together",
    "one-of-three": "One of the three alone",
    "cpu-bare-loop": "CPU: bare loop",
    "cpu-ensemble": "CPU: Boxwright ensemble",
    "cpu-fused": "CPU: Boxwright fused",
}
_RATE = "images_per_second"


class _Target(NamedTuple):
    """A figure, divided by another where there is one. Each is a path through the results, joined by "/"."""

    figure: str
    against: str | None
    limit: float
    at_least: bool = True


def _targets() -> Iterator[_Target]:
    for layout, p50_share, engine_share in (("ensemble", 0.6, 0.55), ("fused", 1.1, 0.7)):
        yield from (_Target(f"{layout}@{n}/{_RATE}", f"other-ensemble@{n}/{_RATE}", 2.3) for n in (8, 32))
        yield _Target(f"{layout}@32/{_RATE}", f"tuned@32/{_RATE}", 2.4)
        yield _Target(f"{layout}@1/p50_ms", f"other-{layout}@1/p50_ms", p50_share, at_least=False)
        yield _Target(f"{layout}@512/{_RATE}", f"engine/{_RATE}", engine_share)
        yield _Target(f"{layout}/gpu_gib", None, 2.5, at_least=False)
        yield _Target(f"{layout}/host_gib", None, 3.5, at_least=False)
        for kind in ("gpu_gib", "own_host_gib"):
            yield _Target(
                f"{layout}-large/after/{kind}", f"{layout}-large/before/{kind}", 1.2, at_least=False
            )
    yield from (_Target(f"no-jpeg-engines@{n}/{_RATE}", f"tuned@{n}/{_RATE}", 1) for n in LOADS)
    yield _Target("ensemble/restart_seconds", None, 10, at_least=False)
    yield _Target("three-models/gpu_gib", None, 6, at_least=False)
    yield _Target(f"three-models/{_RATE}", f"one-of-three/{_RATE}", 0.6)
    yield _Target(f"fused-1080p/{_RATE}", f"decoder-1080p/{_RATE}", 0.7)
    yield _Target(f"fused-low-score/{_RATE}", f"fused@512/{_RATE}", 0.5)
    yield from (
        _Target(f"cpu-{layout}/{_RATE}", f"cpu-bare-loop/{_RATE}", 0.85) for layout in ("ensemble", "fused")
    )


def markdown(results: Results) -> str:
    setup = ", ".join(f"{key} {value}" for key, value in results["setup"].items())
    tables = (
        [_contender_row(results, name) for name in _CONTENDERS if _points(results, name)],
        [
            _other_row(title, results[name])
            for name, title in _OTHERS.items()
            if _RATE in results.get(name, {})
        ],
        list(_verdicts(results)),
    )
    legend = f"Measured with: {setup}. A cell has images a second, then p50 and p99 in ms."
    return "\n\n".join([legend, *(markdown_table(rows) for rows in tables if rows)]) + "\n"


def plot(results: Results, path: Path) -> None:
    """Throughput against p99, with a point for each load."""
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for name, (title, colour, line) in _CONTENDERS.items():
        points = _points(results, name)
        places = {in_flight: (entry["p99_ms"], entry[_RATE]) for in_flight, entry in points.items()}
        if places:
            axes.plot(
                *zip(*places.values(), strict=True), line, color=colour, marker="o", markersize=4, label=title
            )
        for in_flight, place in places.items() if name in ("fused", "tuned") else ():
            axes.annotate(
                str(in_flight), place, (-4, 6), textcoords="offset points", ha="right", color=colour
            )
    if not axes.lines:
        return
    axes.set(xscale="log", xlabel="p99 in ms, by requests in flight", ylim=(0, None))
    axes.set_ylabel(f"Images a second on {results['setup']['device']}")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def _points(results: Results, name: str) -> dict[int, Mapping[str, Any]]:
    return {load: results[at_load(name, load)] for load in LOADS if at_load(name, load) in results}


def _cell(entry: Mapping[str, Any]) -> str:
    latency = f" ({entry['p50_ms']:,.1f}, {entry['p99_ms']:,.1f})" if "p50_ms" in entry else ""
    return rate_text(entry[_RATE]) + latency


def _contender_row(results: Results, name: str) -> dict[str, str]:
    points, entry = _points(results, name), results.get(name, {})
    columns = {"GPU GiB": "gpu_gib", "Host GiB": "host_gib", "Detections": "detections", "AP": "ap"}
    return {
        "Contender": _CONTENDERS[name][0],
        **{f"{load} in flight": _cell(points[load]) if load in points else "" for load in LOADS},
        **{heading: str(entry.get(key) or "") for heading, key in columns.items()},
        "Setting": _setting(entry),
    }


def _other_row(title: str, entry: Mapping[str, Any]) -> dict[str, str]:
    spread = " to ".join(map(rate_text, entry["spread"]))
    return {"Also measured": title, "Images/s": _cell(entry), "Spread": spread, "Setting": _setting(entry)}


def _setting(entry: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in entry.get("setting", {}).items())


def _verdicts(results: Results) -> Iterator[dict[str, str]]:
    for target in _targets():
        value = _look_up(results, target.figure)
        divisor = _look_up(results, target.against) if target.against else 1
        if value and divisor:
            measured = value / divisor
            met = measured >= target.limit if target.at_least else measured <= target.limit
            names = (name.removesuffix(f"/{_RATE}") for name in (target.figure, target.against) if name)
            yield {
                "Target": " over ".join(names),
                "Wanted": f"{'at least' if target.at_least else 'at most'} {target.limit:g}",
                "Measured": f"{measured:.4g}",
                "Met": "yes" if met else "NO",
            }


def _look_up(results: Any, path: str) -> Any:
    for key in path.split("/"):
        results = results.get(key) if results else None
    return results
