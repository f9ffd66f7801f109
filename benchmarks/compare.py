"""Compare Boxwright with the usual ways of serving YOLOv8 on Triton. docs/speed.md has the method."""

import json
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from comparison import builds, contenders, cpu_line, limits, memory, ours, report, rivals
from comparison.servers import python_for
from comparison.study import CORES, Study

from boxwright.cuda.probe import find_gpus
from boxwright.manifest import Device
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, out
from boxwright_tools.measuring.perf_analyzer import find_perf_analyzer
from boxwright_tools.measuring.workload import read_pictures

# Each part, and the models that it needs built.
_PARTS = {
    **contenders.CONTENDERS,
    "1080p": ["fused"],
    "low-score": ["fused"],
    "large-pictures": ["ensemble", "fused"],
    "restart": ["ensemble"],
    "three-models": ["ensemble"],
    "limits": ["batch-32"],
    "jetson": ["jetson", "other-jetson"],
    "client-side": ["stock"],
    "cpu": list(cpu_line.MODELS),
    "report": [],
}
_GPU_PARTS = ("no-jpeg-engines", "large-pictures", "three-models", "jetson")
_SECONDS = {"gpu": 1.5, "cpu": 8.0}


def compare(
    model: Annotated[Path, typer.Argument(exists=True, help="A stock YOLOv8 export with a dynamic batch.")],
    images: Annotated[Path, typer.Option(help="A folder of JPEGs.")],
    folder: Annotated[Path, typer.Option("--out", help="For the results. Those already there are added to.")],
    device: Literal["gpu", "cpu"] = "gpu",
    only: Annotated[
        str | None, typer.Option(help=f"Some of {','.join(_PARTS)}. Default: all that apply, but cpu.")
    ] = None,
    annotations: Annotated[
        Path | None, typer.Option(exists=True, help="COCO instances, to score AP.")
    ] = None,
    against: Annotated[
        Path | None, typer.Option(help="Another checkout of Boxwright, as a contender.")
    ] = None,
    reference_ap: Annotated[float | None, typer.Option(help="The exporter's own AP on those images.")] = None,
    seconds: Annotated[float | None, typer.Option(min=0.1, help="For each final run.")] = None,
) -> None:
    """Write results.json, results.md and results.svg."""
    parts = only.replace(",", " ").split() if only else _usual_parts(device)
    parts = [part for part in parts if against or not part.startswith("other-")]
    if unknown := set(parts) - set(_PARTS):
        raise typer.BadParameter(f"there is no part {min(unknown)!r}", param_hint="--only")
    find_perf_analyzer()
    pictures = read_pictures(images)
    folder.mkdir(parents=True, exist_ok=True)
    results_file = folder / "results.json"
    results = json.loads(results_file.read_bytes()) if results_file.exists() else {}
    with tempfile.TemporaryDirectory(prefix="boxwright-compare-") as scratch:
        seconds = seconds or _SECONDS[device]
        study = Study(
            model,
            images,
            pictures,
            annotations,
            against and python_for(against, Path(scratch, "other")),
            device,
            seconds,
            Path(scratch),
            results_file,
            results,
        )
        if parts != ["report"] or not results:
            _record_setup(study)
        if reference_ap is not None:
            study.record("reference", ap=reference_ap)
        needed = {name for part in parts for name in _PARTS[part]}
        builds.build_all(study, sorted(name for name in needed if against or not name.startswith("other-")))
        failed = _run_parts(study, parts)
    _write_report(results, folder)
    if failed:
        raise BoxwrightError(f"these parts failed: {', '.join(failed)}")


def _usual_parts(device: Device) -> list[str]:
    return [part for part in _PARTS if part != "cpu" and (device == "gpu" or part not in _GPU_PARTS)]


def _run_parts(study: Study, parts: Collection[str]) -> list[str]:
    """The main figures come first. Gives the parts that failed."""
    failed = []

    def attempt(part: str, run: Callable[[], object], is_wanted: bool = False) -> None:
        try:
            if is_wanted or part in parts:
                run()
        except Exception:  # The other parts are still worth having.
            traceback.print_exc()
            failed.append(part)

    racing = [name for name in contenders.CONTENDERS if name in parts]
    also_served = [
        name
        for part in ("1080p", "low-score", "large-pictures", "restart")
        if part in parts
        for name in _PARTS[part]
    ]
    with contenders.served(study, dict.fromkeys([*racing, *also_served])) as servers:
        attempt("contenders", partial(contenders.race, study, {name: servers[name] for name in racing}), True)
        attempt("accuracy", partial(ours.accuracy, study, servers), True)
        large = memory.LargePictures(study, servers)
        attempt("large-pictures", large.send)
        # These fill the minute that the servers get to give their memory back.
        attempt("limits", partial(limits.limits, study))
        attempt("three-models", partial(memory.three_models, study))
        attempt("large-pictures", large.measure)
        attempt("1080p", partial(ours.on_1080p, study, servers))
        attempt("low-score", partial(ours.at_low_score, study, servers))
        attempt("restart", partial(ours.restart, study, servers))
    attempt("jetson", partial(memory.jetson, study))
    attempt("client-side", partial(rivals.client_side, study))
    attempt("cpu", partial(cpu_line.cpu_line, study))
    return failed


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
