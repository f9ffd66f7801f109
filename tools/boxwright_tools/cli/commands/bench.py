import json
from typing import Annotated

import typer

from boxwright_tools.cli.client_flags import url_option
from boxwright_tools.cli.common_flags import Plot, SampleImages
from boxwright_tools.console import log, out

_MOST_CONCURRENCY = 4096


def command(
    name: Annotated[str, typer.Argument(help="A served detector.")],
    images: SampleImages,
    url: Annotated[str, url_option("HOST:PORT for gRPC, or an http:// URL.")] = "localhost:8001",
    metrics_url: Annotated[
        str | None,
        typer.Option(help="Its metrics address. Default: port 8002, if --url has the usual port."),
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(help="Requests in flight, such as 1,8,64. Default: double until throughput levels off."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=600, help="The least time for each concurrency.")
    ] = 3,
    plot: Plot = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure a served model's throughput and latency with perf_analyzer."""
    concurrencies = _parse_concurrencies(concurrency) if concurrency is not None else []

    from boxwright_tools.measuring import benchmark, perf_analyzer, reports

    if plot:
        reports.check_plot_path(plot, images)
    perf_analyzer.find_perf_analyzer()
    result = benchmark.run_benchmark(name, images, url, metrics_url, concurrencies, seconds)
    out.print(json.dumps(result.as_json()) if as_json else reports.benchmark_tables(result))
    if plot:
        reports.plot_trade_off({name: [point.measurement for point in result.points]}, plot)
        log.print(f"wrote {plot}")


def _parse_concurrencies(text: str) -> list[int]:
    try:
        counts = sorted({int(word) for word in text.replace(",", " ").split()})
    except ValueError:
        counts = []
    if not counts or counts[0] < 1 or counts[-1] > _MOST_CONCURRENCY:
        message = f"expected whole numbers from 1 to {_MOST_CONCURRENCY}, such as 1,8,64, not {text!r}"
        raise typer.BadParameter(message, param_hint="--concurrency")
    return counts
