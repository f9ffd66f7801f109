from typing import Annotated

import typer

from boxwright_client.errors import BoxwrightError
from boxwright_tools.cli.common_flags import DEFAULT_REPO, Plot, Repo, SampleImages
from boxwright_tools.console import out

_TrialPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="For the trials' servers. Default: any free port.")
]


def _above_zero(value: float | None) -> float | None:
    if value is not None and not value > 0:
        raise typer.BadParameter(f"expected a number above 0, not {value}")
    return value


def command(
    name: Annotated[str, typer.Argument(help="A detector in the repository.")],
    images: SampleImages,
    repo: Repo = DEFAULT_REPO,
    max_p99_ms: Annotated[
        float | None, typer.Option(callback=_above_zero, help="Accept no higher p99 latency than this.")
    ] = None,
    budget_seconds: Annotated[
        float, typer.Option(callback=_above_zero, help="Start no new measurement after this long.")
    ] = 300,
    seconds: Annotated[
        float, typer.Option(max=600, callback=_above_zero, help="The least time for each measurement.")
    ] = 1.5,
    plot: Plot = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the winner, but do not write it.")] = False,
    http_port: _TrialPort = None,
    grpc_port: _TrialPort = None,
    metrics_port: _TrialPort = None,
) -> None:
    """Find the fastest layout, instance counts, batch size and queue delay for this machine."""
    from boxwright_tools import repository
    from boxwright_tools.measuring import perf_analyzer, reports, tuner, workload
    from boxwright_tools.server.settings import ServerPorts

    if plot:
        reports.check_plot_path(plot, images)
    perf_analyzer.find_perf_analyzer()
    version = repository.current_version(repo, name)
    prepared = repository.open_model(repo, name)
    _ = prepared.manifest.detector  # refuses a --tensors model, which takes no images
    ports = ServerPorts(http_port, grpc_port, metrics_port)
    goal = tuner.TuningGoal(max_p99_ms, budget_seconds, seconds, ports)
    pictures = workload.read_pictures(images, prepared.manifest.serving.limits.value_range)
    trials = tuner.run_trials(prepared, pictures, goal)

    won = tuner.winner(trials, max_p99_ms)
    out.print(reports.trials_table(trials, won, max_p99_ms) + "\n")
    if plot:
        reports.plot_trade_off({tuner.describe(t.serving): t.points for t in trials if t.points}, plot)
    best = won.best(max_p99_ms)
    if best is None:
        raise BoxwrightError(
            f"no setting kept p99 within {max_p99_ms:g} ms "
            f"(the lowest was {tuner.lowest_p99_ms(won):.1f} ms), so nothing was written"
        )
    out.print(f"Winner: {tuner.describe(won.serving)}, at concurrency {best.concurrency}.")
    if won is trials[0]:
        out.print(f"Those are the present settings, so {name} is unchanged.")
    elif dry_run:
        out.print("Nothing was written.")
    else:
        written = tuner.write_winner(repo, name, version, prepared, won.serving)
        out.print(f"Wrote version {written} of {name}.")
