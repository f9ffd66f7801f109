"""The options with which commands reach a server. Light enough for `--help`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from boxwright_client.contract import Parameters, Thresholds, parse_parameters
from boxwright_client.errors import InvalidInputError
from boxwright_client.transport import Tls
from boxwright_tools.console import UsageError, printable

if TYPE_CHECKING:
    from boxwright_client.client import Client

_PANEL = "Connection"


def url_option(help: str) -> object:
    return typer.Option(help=help, envvar="BOXWRIGHT_URL", rich_help_panel=_PANEL)


Model = Annotated[str, typer.Argument(metavar="NAME", help="The served model.", show_default=False)]
Iou = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=1,
        help="NMS drops a box that overlaps a better one by more.",
        show_default=str(Thresholds().iou_threshold),
    ),
]
MaxDetections = Annotated[
    int | None,
    typer.Option(
        min=1, help="The most objects in a picture.", show_default="all, up to 1,000, or 10,000 with --tile"
    ),
]
Classes = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LABEL[=SCORE],...",
        help="Keep only these labels, each above its own score if it has one; repeatable. "
        'Quote "a label, like this".',
    ),
]
Tile = Annotated[
    int,
    typer.Option(metavar="PIXELS", min=0, help="Look at a large picture in tiles of this side. 0 is off."),
]
Url = Annotated[str, url_option("HOST:PORT for gRPC, or a grpcs://, http:// or https:// URL.")]
Timeout = Annotated[float, typer.Option(help="Seconds to wait for each answer.", rich_help_panel=_PANEL)]
TlsCa = Annotated[
    Path | None, typer.Option(help="Use TLS, trusting this PEM certificate.", rich_help_panel=_PANEL)
]
TlsCert = Annotated[
    Path | None, typer.Option(help="This client's PEM certificate, for mutual TLS.", rich_help_panel=_PANEL)
]
TlsKey = Annotated[Path | None, typer.Option(help="The key of --tls-cert.", rich_help_panel=_PANEL)]
TlsFiles = tuple[Path | None, Path | None, Path | None]  # those three, in order


@contextmanager
def as_bad_parameter(kind: type[Exception] = UsageError) -> Iterator[None]:
    """So that the command prints its usage, and exits with 2."""
    try:
        yield
    except kind as error:
        flag = error.flag if isinstance(error, UsageError) else None
        raise typer.BadParameter(printable(str(error)), param_hint=flag) from error


def joined(classes: list[str] | None) -> str | None:
    return ",".join(classes) if classes else None


def checked_parameters(parameters: Parameters) -> Parameters:
    """Typer's ranges let NaN through."""
    with as_bad_parameter(InvalidInputError):
        return parse_parameters(parameters._asdict())


def tls_of(files: TlsFiles) -> Tls | None:
    with as_bad_parameter(InvalidInputError):
        return Tls(*files) if any(files) else None


def connect(url: str, timeout_s: float, tls_files: TlsFiles, shared_memory: bool = False) -> "Client":
    from boxwright_client import Client

    with as_bad_parameter(InvalidInputError):
        return Client(url, timeout_s=timeout_s, tls=tls_of(tls_files), shared_memory=shared_memory)
