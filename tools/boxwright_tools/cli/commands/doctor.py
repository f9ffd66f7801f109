from typing import Annotated

import typer

from boxwright_tools.cli.server_flags import DEFAULT_REPO, Port, Repo
from boxwright_tools.console import out


def command(
    repo: Repo = DEFAULT_REPO,
    host: Annotated[str, typer.Option(help="The address that `serve` will listen on.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
) -> None:
    """Check that this machine can serve the repository, and say how to fix what is wrong."""
    from boxwright_tools.server.diagnostics import examine
    from boxwright_tools.server.settings import Settings

    failed = False
    for finding in examine(Settings(repo, host, http_port, grpc_port, metrics_port)):
        out.print(f"{finding.level:<8}{finding.subject}: {finding.text}")
        failed |= finding.level == "error"
    raise typer.Exit(int(failed))
