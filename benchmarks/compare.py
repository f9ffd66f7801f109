"""Compare Boxwright with the usual ways of serving YOLOv8 on Triton. docs/speed.md has the method."""

import json
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from comparison import builds, cpu_line, limits, memory, ours, report, rivals
from comparison.study import CORES, Study

from boxwright.cuda.probe import find_gpus
from boxwright.manifest import Device
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, out
from boxwright_tools.measuring.perf_analyzer import find_perf_analyzer
from boxwright_tools.measuring.workload import read_pictures

# Each part, and the models that it needs built.
_PARTS = {
    "fused": ["fused"],
    "low-score": ["fused"],
    "1080p": ["fused"],
    "bound": ["fused"],
    "baseline": ["stock"],
    "client-side": ["stock"],
    "ensemble": ["ensemble"],
    "limits": ["fused"],
    "memory": ["fused"],
    "cpu": list(cpu_line.MODELS),
    "report": [],
}
_SECONDS = {"gpu": 2.4, "cpu": 8.0}


def compare(
    model: Annotated[Path, typer.Argument(exists=True, help="A stock YOLOv8 export with a dynamic batch.")],
    images: Annotated[Path, typer.Option(help="A folder of JPEGs.")],
    folder: Annotated[Path, typer.Option("--out", help="For the results. Those already there are added to.")],
    device: Literal["gpu", "cpu"] = "gpu",
    only: Annotated[
        str | None, typer.Option(help=f"Some of {','.join(_PARTS)}. Default: all but cpu.")
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(exists=True, help="COCO instances, to score AP.")
    ] = None,
    reference_ap: Annotated[float | None, typer.Option(help="The exporter's own AP on those images.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0.1, help="For each final run.")] = None,
) -> None:
    """Write results.json, results.md and results.svg."""
    parts = only.replace(",", " ").split() if only else [part for part in _PARTS if part != "cpu"]
    if unknown := set(parts) - set(_PARTS):
        raise typer.BadParameter(f"there is no part {min(unknown)!r}", param_hint="--only")
    find_perf_analyzer()
    pictures = read_pictures(images)
    folder.mkdir(parents=True, exist_ok=True)
    results_file = folder / "results.json"
    results = json.loads(results_file.read_bytes()) if results_file.exists() else {}
    failed = []
    with tempfile.TemporaryDirectory(prefix="boxwright-compare-") as scratch:
        seconds = seconds or _SECONDS[device]
        study = Study(
            model,
            images,
            pictures,
            annotations,
            reference_ap,
            device,
            seconds,
            Path(scratch),
            results_file,
            results,
        )
        if parts != ["report"] or not results:
            _record_setup(study)
        builds.build_all(study, sorted({name for part in parts for name in _PARTS[part]}))
        for name, run in _sessions(study, parts):
            try:
                run()
            except Exception:  # The other parts are still worth having.
                traceback.print_exc()
                failed.append(name)
    _write_report(results, folder)
    if failed:
        raise BoxwrightError(f"these parts failed: {', '.join(failed)}")


def _sessions(study: Study, parts: Collection[str]) -> Iterator[tuple[str, Callable[[], None]]]:
    """Parts that can share a server do. The main figures come first."""
    bound = partial(rivals.bound, study) if "bound" in parts else None
    large, low_score = "1080p" in parts, "low-score" in parts
    if "fused" in parts or low_score:
        yield "fused or bound", partial(ours.fused, study, bound or study.compare, large, low_score)
    else:
        if large:
            yield "1080p", partial(ours.fused, study, None, large, low_score)
        if bound:
            yield "bound", bound
    if any(wanted := [part in parts for part in ("baseline", "client-side")]):
        yield "baseline or client-side", partial(rivals.stock_rivals, study, *wanted)
    alone = {
        "ensemble": ours.ensemble,
        "limits": limits.limits,
        "memory": memory.memory,
        "cpu": cpu_line.cpu_line,
    }
    for part, run in alone.items():
        if part in parts:
            yield part, partial(run, study)


def _record_setup(study: Study) -> None:
    setup = {
        "device": _device_name(study.device),
        "cores": CORES,
        "model": study.source.name,
        "images": len(study.pictures),
        "mean kB": round(sum(map(len, study.pictures)) / len(study.pictures) / 1000),
    }
    if study.results.get("setup", setup) != setup:
        raise BoxwrightError(
            f"{study.results_file} is of another setup, {study.results['setup']}: change --out"
        )
    study.record("setup", **setup)


def _device_name(device: Device) -> str:
    if device == "cpu":
        return "CPU"
    gpus = find_gpus()
    if len(gpus) > 1:
        raise BoxwrightError("the comparison is of one GPU: choose it with CUDA_VISIBLE_DEVICES")
    return gpus[0].name


def _write_report(results: dict[str, Any], folder: Path) -> None:
    text = report.markdown(results)
    (folder / "results.md").write_text(text)
    out.print(text)
    report.plot(results, folder / "results.svg")


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(compare)
    try:
        app()
    except BoxwrightError as error:
        log.print(f"error: {error}")
        sys.exit(1)
