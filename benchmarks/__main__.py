"""The one command: its parts, what each needs, and the order in which they run."""

import sys
import tempfile
from functools import wraps
from itertools import groupby
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import typer

from benchmarks import report
from benchmarks.study import Study, StudyOptions
from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, out


class Benchmark(NamedTuple):
    part: str
    function: str  # imported only when it runs, since a machine may lack another part's libraries
    shares: tuple[str, ...] = ()  # models whose servers stay up from one part to the next
    builds: tuple[str, ...] = ()  # further models
    needs: tuple[str, ...] = ("model", "images")  # options


# In the order in which they run. Neighbours with the same function are measured together, in turns.
_BENCHMARKS = (
    Benchmark("ensemble", "comparison:race", ("ensemble",)),
    Benchmark("fused", "comparison:race", ("fused",)),
    Benchmark("no-jpeg-engines", "comparison:race", builds=("ensemble",)),
    Benchmark("tuned", "comparison:race", builds=("batch-32",)),
    Benchmark("nothing", "comparison:race", needs=("images",)),
    Benchmark("formats", "breadth:formats", ("ensemble",), ("batch-32",)),
    Benchmark("mixed", "breadth:mixed", ("ensemble",)),
    Benchmark("masks", "breadth:masks", ("ensemble",), ("segmenter",), ("model", "segmenter", "images")),
    Benchmark("four-cores", "breadth:four_cores", builds=("ensemble",)),
    Benchmark("medium", "breadth:medium", ("medium",), ("medium-batch-32",), ("medium", "images")),
    Benchmark("large-pictures", "comparison:send_large_pictures", ("ensemble", "fused")),
    # These two fill the minute that the servers get to give their memory back.
    Benchmark("limits", "comparison:limits", builds=("batch-32",)),
    Benchmark("three-models", "comparison:three_models", builds=("ensemble",)),
    Benchmark("large-pictures", "comparison:memory_after_rest", ("ensemble", "fused")),
    Benchmark("1080p", "comparison:on_1080p", ("fused",)),
    Benchmark("low-score", "clients:at_low_score", ("fused",)),
    Benchmark("pose", "tasks:race", builds=("pose",), needs=("pose", "images")),
    Benchmark("classifier", "tasks:race", ("ensemble",), ("classifier",), ("model", "classifier", "images")),
    Benchmark("classes", "regions:classes", ("ensemble",)),
    Benchmark("tiles", "regions:tiles", ("ensemble",), needs=("model", "mosaic", "images")),
    Benchmark("ways", "clients:ways_in", ("ensemble",)),
    Benchmark("restart", "comparison:restart", ("ensemble",)),
    Benchmark("medium-files", "cameras:medium_files", ("medium",), needs=("medium", "images")),
    Benchmark("first-answer", "breadth:first_answer", builds=("ensemble",)),
    Benchmark("tile-growth", "regions:tile_growth", builds=("ensemble",), needs=("model", "mosaic")),
    Benchmark(
        "second-stage",
        "chains:second_stage",
        builds=("two-stages", "ensemble", "classifier"),
        needs=("model", "classifier", "images"),
    ),
    Benchmark(
        "chain",
        "chains:plates",
        builds=("ensemble", "plates", "reader"),
        needs=("model", "plates", "reader", "images"),
    ),
    Benchmark("prompts", "prompts:race", builds=("prompted",), needs=("prompted", "images")),
    Benchmark("jetson", "comparison:jetson", builds=("jetson",)),
    Benchmark("overload", "overload:overload"),
    Benchmark("video", "video:video", builds=("ensemble",)),
    Benchmark("cameras", "cameras:cameras", ("ensemble",)),
    Benchmark("history", "history:history", needs=()),
    Benchmark("maskrcnn", "maskrcnn_speed:race", needs=("images",)),
    Benchmark("cpu", "comparison:on_the_cpu", builds=("cpu-ensemble", "cpu-fused")),
    Benchmark("tracking", "video:tracking", needs=("sequences",)),
)
_PARTS = list(dict.fromkeys(each.part for each in _BENCHMARKS))


@wraps(StudyOptions, updated=())  # so that its fields are the command's options
def main(**given: Any) -> None:
    options = StudyOptions(**given)
    chosen = _chosen(options)
    with tempfile.TemporaryDirectory(prefix="boxwright-benchmarks-") as scratch:
        study = Study(options, Path(scratch))
        study.record_setup()
        raced = [each.part for each in chosen if each.part in ("ensemble", "fused", "jetson")]
        raced += ["ensemble"] * ("first-answer" in options.parts or "cameras" in options.parts)
        study.build(*(name for each in chosen for name in each.shares + each.builds), *study.others(raced))
        try:
            _run(study, chosen)
        finally:
            study.keep_serving(())
    out.print(report.markdown(study.results))
    report.plot(study.results, options.out / "results.svg")
    if study.failed:
        raise BoxwrightError(f"these failed: {', '.join(study.failed)}")


def _chosen(options: StudyOptions) -> list[Benchmark]:
    """Mistakes in the command are found before any time is spent."""
    if unknown := set(options.parts) - set(_PARTS):
        raise typer.BadParameter(f"there is no part {min(unknown)!r}. The parts are {', '.join(_PARTS)}")
    chosen = [each for each in _BENCHMARKS if each.part in options.parts]
    for each in chosen:
        if missing := [f"--{name}" for name in each.needs if getattr(options, name) is None]:
            raise typer.BadParameter(f"{each.part} needs {' and '.join(missing)}")
    return chosen


def _run(study: Study, chosen: list[Benchmark]) -> None:
    waiting = list(chosen)
    for function, group in groupby(chosen, lambda each: each.function):
        running = list(group)
        del waiting[: len(running)]
        failures = len(study.failed)
        with study.attempting(" ".join(each.part for each in running)):
            resolve_name(f"benchmarks.{function}")(study)
        (study.options.out / "results.md").write_text(report.markdown(study.results))
        wanted = {name for each in waiting for name in each.shares}
        wanted |= {"tuned" for each in waiting if each.part == "formats"}
        if len(study.failed) > failures:  # its servers may be broken, so later parts get new ones
            wanted -= {name for each in running for name in each.shares}
        study.keep_serving(wanted)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(epilog=f"Parts: {', '.join(_PARTS)}.")(main)
    try:
        app()
    except BoxwrightError as error:
        log.print(f"error: {error}")
        sys.exit(1)
