from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import local_path
from boxwright_tools.console import log, out


def command(
    backend_dir: Annotated[
        Path | None,
        typer.Argument(
            parser=local_path,
            metavar="[DIR]",
            help="Triton's backend directory; by default that of the one on PATH.",
        ),
    ] = None,
) -> None:
    """Put the backend into an existing Triton, so that plain tritonserver can serve our repositories."""
    from boxwright_tools.server.installation import install_backend, system_backends

    backend_dir = backend_dir or system_backends()
    out.print(str(install_backend(backend_dir)))
    log.print(f"next: tritonserver --model-repository=model_repository --backend-directory={backend_dir}")
