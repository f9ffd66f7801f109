from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.client_flags import as_bad_parameter
from boxwright_tools.cli.server_flags import DeviceName


def command(
    images: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[IMAGE...]", exists=True, help="Default: a photo of a cup of coffee."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A folder for the annotated pictures, or one picture's name."),
    ] = Path("demo-output"),
    device: Annotated[
        DeviceName, typer.Option(help="auto takes this machine's GPU if it can.")
    ] = DeviceName.auto,
) -> None:
    """Download DETR, serve it on Triton, and draw what it finds."""
    from boxwright_tools.demo import run_demo

    with as_bad_parameter():
        succeeded = run_demo(images or [], output, device.value)
    if not succeeded:
        raise typer.Exit(1)
