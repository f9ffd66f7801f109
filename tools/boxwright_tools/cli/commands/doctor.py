from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Port, Repo
from boxwright_tools.console import out

if TYPE_CHECKING:
    from boxwright_tools.server.diagnostics import Finding


def command(
    repo: Repo = DEFAULT_REPO,
    host: Annotated[str, typer.Option(help="The address that `serve` will listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    self_test: Annotated[
        bool,
        typer.Option(
            "--self-test",
            help="Instead, run the GPU's kernels, decoders and a small engine against the CPU, "
            "and print a report to paste into an issue.",
        ),
    ] = False,
) -> None:
    """Check that this machine can serve the repository, and say how to fix what is wrong."""
    from boxwright_tools.server import diagnostics
    from boxwright_tools.server.settings import ServerSettings

    settings, errors = ServerSettings(repo, host, http_port, grpc_port, metrics_port), 0
    for finding in _self_test() if self_test else diagnostics.examine(settings):
        out.print(f"{finding.level:<8}{finding.subject}: {finding.text}")
        errors += finding.level == "error"
    if self_test:
        out.print(f"The self-test {'failed' if errors else 'passed'}.")
    raise typer.Exit(int(errors > 0))


def _self_test() -> Iterator["Finding"]:
    from boxwright_tools.server.diagnostics import describe_machine

    gpus = yield from describe_machine()
    for gpu in gpus:
        from boxwright_tools.server.self_test import try_gpu  # needs CUDA's packages

        for finding in try_gpu(gpu):
            yield finding._replace(subject=f"GPU {gpu.index}, {finding.subject}") if gpus[1:] else finding
