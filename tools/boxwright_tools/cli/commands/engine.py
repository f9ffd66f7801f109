from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Repo
from boxwright_tools.console import out


def command(
    name: Annotated[str | None, typer.Argument(help="Default: every model that is built for a GPU.")] = None,
    repo: Repo = DEFAULT_REPO,
) -> None:
    """Build a repository's TensorRT engines now, so that the server starts quickly."""
    from boxwright_tools.building.precision.prebuilt_engines import build_engines

    for graph_file, plan in build_engines(repo, name):
        out.print(f"{graph_file} -> {plan} ({plan.stat().st_size / 2**20:.1f} MiB)")
