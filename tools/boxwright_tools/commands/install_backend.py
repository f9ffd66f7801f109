from pathlib import Path
from typing import Annotated

import typer

from boxwright_client.errors import BoxwrightError
from boxwright_tools.console import log, out


def command(
    backend_dir: Annotated[
        Path | None,
        typer.Argument(
            file_okay=False, help="Triton's backend directory; by default that of the one on PATH."
        ),
    ] = None,
) -> None:
    """Put the backend into an existing Triton, so that plain tritonserver can serve our repositories."""
    from boxwright_tools.server.installation import find_triton, install_backend

    if backend_dir is None:
        triton = find_triton()
        if triton.from_wheel:
            raise BoxwrightError(
                "there is no tritonserver on PATH: name its backend directory, "
                "or get a command for the bundled one from `boxwright serve --print-command`"
            )
        backend_dir = triton.backends
    out.print(str(install_backend(backend_dir)))
    log.print(f"next: tritonserver --model-repository=model_repository --backend-directory={backend_dir}")
