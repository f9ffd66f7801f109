from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.console import out

_PORT = typer.Option(min=1, max=65535)


def command(
    repo: Annotated[Path, typer.Option(help="The model repository.")] = Path("model_repository"),
    host: Annotated[str, typer.Option(help="The address that `serve` will listen on.")] = "127.0.0.1",
    http_port: Annotated[int, _PORT] = 8000,
    grpc_port: Annotated[int, _PORT] = 8001,
    metrics_port: Annotated[int, _PORT] = 8002,
) -> None:
    """Check that this machine can serve the repository, and say how to fix what is wrong."""
    from boxwright_tools.doctor import examine
    from boxwright_tools.server.settings import Settings

    failed = False
    for finding in examine(Settings(repo, host, http_port, grpc_port, metrics_port)):
        out.print(f"{finding.level:<8}{finding.subject}: {finding.text}")
        failed |= finding.level == "error"
    raise typer.Exit(int(failed))
