from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.client_flags import as_bad_parameter
from boxwright_tools.cli.common_flags import DeviceName, local_path
from boxwright_tools.web.settings import DEFAULT_PORT


def command(
    images: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[IMAGE...]", exists=True, help="Default: a photo of a cup of coffee."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            parser=local_path,
            metavar="PATH",
            help="A folder for the annotated pictures, or one picture's name.",
        ),
    ] = Path("demo-output"),
    device: Annotated[
        DeviceName, typer.Option(help="auto takes this machine's GPU if it can.")
    ] = DeviceName.auto,
    web: Annotated[
        bool, typer.Option("--web", help="Keep serving, and open the page of `boxwright web` on the model.")
    ] = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The page's, with --web.")] = DEFAULT_PORT,
) -> None:
    """Download DETR, serve it on Triton, and draw what it finds."""
    if web:
        from boxwright_tools.demo.in_browser import run_web_demo

        with as_bad_parameter():
            run_web_demo(images or [], port, device.value)
        return
    from boxwright_tools.demo.walkthrough import run_demo

    with as_bad_parameter():
        succeeded = run_demo(images or [], output, device.value)
    if not succeeded:
        raise typer.Exit(1)
