"""The results as Markdown and as a plot. Whatever was not measured is left out."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from boxwright_tools.console import markdown_table
from boxwright_tools.measuring.reports import rate_text

Results = Mapping[str, Mapping[str, Any]]

# Each contender's title, colour and line.
_CONTENDERS = {
    "ensemble": ("Boxwright ensemble", "#1f77b4", "-"),
    "fused": ("Boxwright fused", "#2ca02c", "-"),
    "no-jpeg-engines": ("Boxwright ensemble, no JPEG engines", "#1f77b4", ":"),
    "other-ensemble": ("Other checkout's ensemble", "#9ecae1", "--"),
    "other-fused": ("Other checkout's fused", "#a1d99b", "--"),
    "tuned": ("Tuned ensemble", "#d62728", "-"),
    "nothing": ("Limit: a model that does nothing", "#909090", "--"),
}
_RATE = "images_per_second"


class _Target(NamedTuple):
    """A figure, divided by another where there is one. Each is a path through the results, joined by "/"."""

    figure: str
    against: str | None
    limit: float | None = None
    at_least: bool = True


def _targets(loads: list[int]) -> Iterator[_Target]:
    def share(name: str, of: str, limit: float | None = None) -> _Target:
        return _Target(f"{name}/{_RATE}", f"{of}/{_RATE}", limit)

    for layout, engine_share in (("ensemble", 0.55), ("fused", 0.7)):
        yield from (share(f"{layout}@{n}", f"other-{layout}@{n}") for n in loads)
        yield share(f"{layout}@32", "tuned@32", 2.4)
        yield share(f"{layout}@512", "engine", engine_share)
        yield share(f"cpu-{layout}", "cpu-bare-loop", 0.85)
        yield _Target(f"{layout}/gpu_gib", None, 2.2, at_least=False)
        yield _Target(f"{layout}/host_gib", None, 3.5, at_least=False)
        for kind in ("gpu_gib", "own_host_gib"):
            yield _Target(
                f"{layout}-large/after/{kind}", f"{layout}-large/before/{kind}", 1.2, at_least=False
            )
    yield from (share(f"no-jpeg-engines@{n}", f"tuned@{n}", 2 if n == 32 else 1) for n in loads)
    yield share("four-cores-no-jpeg-engines", "four-cores", 0.75)
    yield from (share(f"ensemble-{kind}", f"tuned-{kind}", 1.1) for kind in ("png", "webp", "progressive"))
    for size in ("1080p", "12-megapixel"):
        yield _Target(f"jpegs-among-{size}-pngs/p99_ms", "jpegs-alone/p99_ms", 2, at_least=False)
    yield share("medium", "medium-engine", 0.85)
    yield share("medium-1080p", "medium-engine", 1.1)
    yield share("medium-files", "medium-engine", 0.9)
    yield share("masks", "boxes", 0.7)
    for start in ("first-answer/cold_s", "first-answer/warm_s"):
        yield _Target(f"ensemble-{start}", f"other-ensemble-{start}", 1.5, at_least=False)
    yield _Target("restart/seconds", None, 10, at_least=False)
    yield _Target("three-models/gpu_gib", None, 6, at_least=False)
    yield share("three-models", "one-of-three", 0.6)
    yield share("fused-1080p", "decoder-1080p", 0.7)
    yield share("fused-low-score", "fused@512", 0.5)
    yield share("pose", "pose-as-boxes")
    yield share("classifier", "detector")
    yield share("filtered", "unfiltered")
    yield share("second-stage", "client-side-stage")
    yield share("with-classifier", "without-classifier", 0.6)
    yield share("chain", "client-side-chain", 4)
    for name in ("cameras-100", "cameras-100-hevc"):
        yield _Target(f"{name}/answered", None, 0.99)
        for figure, most in (("p99_ms", 250), ("cores", 4), ("host_gib", 1.5)):
            yield _Target(f"{name}/{figure}", None, most, at_least=False)
    yield _Target("cameras-100-watch/answered", None, 0.99)
    for figure, most in (("alert_p99_ms", 300), ("cores", 4)):
        yield _Target(f"cameras-100-watch/{figure}", None, most, at_least=False)
    yield _Target("cameras-40-on-4-cores/answered", None, 0.99)
    for name in ("cameras-150", "cameras-200"):
        yield _Target(f"{name}/of_16_files", None, 0.85)
        yield _Target(f"{name}/worst_of_fair_share", None, 0.5)
        yield _Target(f"{name}/then/dropped", None, 0, at_least=False)
    yield from (_Target(f"files-{n}/fps", f"other-files-{n}/fps", 1) for n in (1, 8, 16))


def markdown(results: Results) -> str:
    raced = {name for name in _CONTENDERS if _points(results, name)}
    loads = sorted({load for name in raced for load in _points(results, name)})
    others = [name for name in results if name != "setup" and name.partition("@")[0] not in raced]
    tables = (
        [_contender_row(results, name, loads) for name in _CONTENDERS if name in raced],
        [_other_row(name, results[name]) for name in others],
        list(_verdicts(results, loads)),
    )
    legend = (
        f"Measured with: {_listed(results['setup'])}. A cell has images a second, then p50 and p99 in ms."
    )
    return "\n\n".join([legend, *(markdown_table(rows) for rows in tables if rows)]) + "\n"


def plot(results: Results, path: Path) -> None:
    """Throughput against p99, with a point for each load."""
    if not any(_points(results, name) for name in _CONTENDERS):
        return
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import ScalarFormatter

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
    axes.set(xscale="log", xlabel="p99 in ms, by requests in flight", ylim=(0, None))
    axes.set_ylabel(f"Images a second on {results['setup']['device']}")
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})


def _points(results: Results, name: str) -> dict[int, Mapping[str, Any]]:
    loads = sorted(int(key.partition("@")[2]) for key in results if key.startswith(f"{name}@"))
    return {load: results[f"{name}@{load}"] for load in loads}


def _cell(entry: Mapping[str, Any]) -> str:
    latency = f" ({entry['p50_ms']:,.1f}, {entry['p99_ms']:,.1f})" if "p50_ms" in entry else ""
    return rate_text(entry[_RATE]) + latency


def _contender_row(results: Results, name: str, loads: list[int]) -> dict[str, str]:
    points, entry = _points(results, name), results.get(name, {})
    columns = {"GPU GiB": "gpu_gib", "Host GiB": "host_gib", "Detections": "detections", "AP": "ap"}
    return {
        "Contender": _CONTENDERS[name][0],
        **{f"{load} in flight": _cell(points[load]) if load in points else "" for load in loads},
        **{heading: str(entry.get(key) or "") for heading, key in columns.items()},
        "Setting": _listed(entry.get("setting", {})),
    }


def _other_row(name: str, entry: Mapping[str, Any]) -> dict[str, str]:
    left_out = (_RATE, "p50_ms", "p99_ms", "runs", "search") if _RATE in entry else ()
    more = _listed({key: json.dumps(value) for key, value in entry.items() if key not in left_out})
    return {"Also measured": name, "Images/s": _cell(entry) if _RATE in entry else "", "Figures": more}


def _listed(figures: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in figures.items())


def _verdicts(results: Results, loads: list[int]) -> Iterator[dict[str, str]]:
    for target in _targets(loads):
        value = _look_up(results, target.figure)
        divisor = _look_up(results, target.against) if target.against else 1
        if value is not None and divisor:
            measured = value / divisor
            names = (name.removesuffix(f"/{_RATE}") for name in (target.figure, target.against) if name)
            row = {"Figure": " over ".join(names), "Wanted": "", "Measured": f"{measured:.4g}", "Met": ""}
            if target.limit is not None:
                met = measured >= target.limit if target.at_least else measured <= target.limit
                row["Wanted"] = f"{'at least' if target.at_least else 'at most'} {target.limit:g}"
                row["Met"] = "yes" if met else "NO"
            yield row


def _look_up(results: Any, path: str) -> Any:
    for key in path.split("/"):
        results = results.get(key) if results else None
    return results
