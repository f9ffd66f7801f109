from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.client_flags import url_option
from boxwright_tools.console import out


def command(
    names: Annotated[
        list[str] | None, typer.Argument(help="The models that must answer; by default all that are loaded.")
    ] = None,
    repo: Annotated[Path | None, typer.Option(help="Every model in this repository must answer.")] = None,
    url: Annotated[str, url_option("The server's HTTP or gRPC address.")] = "localhost:8000",
    timeout: Annotated[float, typer.Option(min=0.01, help="Seconds to wait for each answer.")] = 10,
) -> None:
    """Run a real inference on a server's models, as a health check. Exits with 1 if one fails."""
    from boxwright_tools.server.health_check import HealthProbe

    wanted = list(names or ())
    if repo:
        from boxwright_tools.repository import list_models

        wanted += list_models(repo)
    with closing(HealthProbe(url, timeout)) as probe:
        for name in dict.fromkeys(wanted or probe.loaded_models()):
            out.print(f"{name} {probe.check(name)}")
