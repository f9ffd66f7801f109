import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from boxwright_tools.console import log, out

if TYPE_CHECKING:
    from boxwright_tools.measuring.bench import Benchmark

_MOST_CONCURRENCY = 4096
_STEPS = ("queue", "preprocess", "engine", "postprocess", "decode", "letterbox", "network", "select", "masks")


def command(
    name: Annotated[str, typer.Argument(help="A served detector.")],
    images: Annotated[Path, typer.Option(help="A folder of images like those that it will be sent.")],
    url: Annotated[str, typer.Option(help="The server's gRPC address.")] = "localhost:8001",
    metrics_url: Annotated[
        str | None, typer.Option(help="Its metrics address. Default: port 8002, where --url has port 8001.")
    ] = None,
    concurrency: Annotated[
        str | None,
        typer.Option(help="Requests in flight, such as 1,8,64. Default: double until throughput levels off."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=600, help="The least time for each concurrency.")
    ] = 3,
    plot: Annotated[Path | None, typer.Option(help="Write a plot to this PNG, SVG or PDF file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Measure a served model's throughput and latency with perf_analyzer."""
    concurrencies = _parse_concurrencies(concurrency) if concurrency is not None else []

    from boxwright_tools.measuring import bench, perf_analyzer, plots

    if plot:
        plots.check_plot_path(plot)
    perf_analyzer.find_perf_analyzer()
    result = bench.run_benchmark(name, images, url, metrics_url, concurrencies, seconds)
    out.print(json.dumps(result.as_json()) if as_json else _report(result))
    if plot:
        plots.plot_trade_off({name: [point.measurement for point in result.points]}, plot)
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


def _report(result: "Benchmark") -> str:
    from boxwright_tools.measuring.tables import markdown_table, measurement_cells

    speeds, requests, stages = [], [], []
    for point in result.points:
        memory = "-" if point.gpu_memory_mib is None else f"{point.gpu_memory_mib:,.0f}"
        speeds.append({**measurement_cells(point.measurement), "GPU MiB": memory})
        first = {"Concurrency": str(point.measurement.concurrency)}
        requests.append(first | _in_order(point.measurement.server_ms))
        stages.append(first | _in_order(point.stage_ms))
    parts = [
        markdown_table(speeds),
        "Milliseconds that a request spends in the server:",
        markdown_table(requests),
    ]
    if any(point.stage_ms for point in result.points):
        parts += ["Milliseconds of each stage for one image:", markdown_table(stages)]
    return "\n\n".join([*parts, "To repeat the fastest row:", result.fastest.command])


def _in_order(milliseconds: dict[str, float]) -> dict[str, str]:
    """As a request meets them."""
    names = [step for step in _STEPS if step in milliseconds] + list(milliseconds)
    return {name: f"{milliseconds[name]:.3f}" for name in names}
