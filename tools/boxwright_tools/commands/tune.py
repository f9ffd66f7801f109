from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import out

if TYPE_CHECKING:
    from boxwright_tools.measuring.search import Trial


def _above_zero(value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise typer.BadParameter(f"expected a number above 0, not {value}")
    return value


def command(
    name: Annotated[str, typer.Argument(help="A detector in the repository.")],
    images: Annotated[Path, typer.Option(help="A folder of images like those that it will be sent.")],
    repo: Annotated[Path, typer.Option(help="The model repository.")] = Path("model_repository"),
    max_p99_ms: Annotated[
        float | None, typer.Option(callback=_above_zero, help="Accept no higher p99 latency than this.")
    ] = None,
    budget_seconds: Annotated[
        float, typer.Option(callback=_above_zero, help="Start no new measurement after this long.")
    ] = 300,
    seconds: Annotated[
        float, typer.Option(max=600, callback=_above_zero, help="The least time for each measurement.")
    ] = 1.5,
    plot: Annotated[Path | None, typer.Option(help="Write a plot to this PNG, SVG or PDF file.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the winner, but do not write it.")] = False,
) -> None:
    """Find the fastest layout, instance counts, batch size and queue delay for this machine."""
    from boxwright_tools import repository
    from boxwright_tools.measuring import perf_analyzer, plots, search, tune, workload

    if plot:
        plots.check_plot_path(plot)
    perf_analyzer.find_perf_analyzer()
    version = repository.current_version(repo, name)
    prepared = repository.open_model(repo, name)
    _ = prepared.manifest.detector  # refuses a --tensors model, which takes no images
    goal = tune.Goal(max_p99_ms, budget_seconds, seconds)
    trials = tune.run_trials(prepared, workload.read_pictures(images), goal)

    won = search.winner(trials, max_p99_ms)
    out.print(_table(trials, won, max_p99_ms) + "\n")
    if plot:
        plots.plot_trade_off({tune.describe(t.serving): t.points for t in trials if t.points}, plot)
    best = won.best(max_p99_ms)
    if best is None:
        raise BoxwrightError(
            f"no setting kept p99 within {max_p99_ms:g} ms "
            f"(the lowest was {search.lowest_p99_ms(won):.1f} ms), so nothing was written"
        )
    out.print(f"Winner: {tune.describe(won.serving)}, at concurrency {best.concurrency}.")
    if won is trials[0]:
        out.print(f"Those are the present settings, so {name} is unchanged.")
    elif dry_run:
        out.print("Nothing was written.")
    elif repository.current_version(repo, name) != version:
        raise BoxwrightError(f"{name} moved to another version during the search, so nothing was written")
    else:
        out.print(f"Wrote version {tune.write_winner(repo, name, prepared, won.serving)} of {name}.")


def _table(trials: list["Trial"], won: "Trial", max_p99_ms: float | None) -> str:
    """Each setting at its best point, or else at its lowest latency."""
    from boxwright_tools.measuring.tables import markdown_table, measurement_cells
    from boxwright_tools.measuring.tune import instance_counts

    rows = []
    for trial in trials:
        serving, best = trial.serving, trial.best(max_p99_ms)
        point = best or min(trial.points, key=lambda point: point.p99_ms, default=None)
        verdict = "failed" if trial.failure else "over the limit" if best is None else ""
        rows.append(
            {
                "Layout": serving.layout,
                "Instances": instance_counts(serving),
                "Max batch": str(serving.max_batch),
                "Delay us": str(serving.queue_delay_us),
                **(measurement_cells(point) if point else {}),
                "Verdict": verdict or ("winner" if trial is won else ""),
            }
        )
    return markdown_table(rows)
