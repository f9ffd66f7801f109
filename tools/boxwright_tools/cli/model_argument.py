"""The argument MODEL: a served model's name, or a model's file, which is then served for the command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from boxwright_client.errors import BoxwrightError
from boxwright_tools.cli.client_flags import USUAL_URL, Connection
from boxwright_tools.console import MultilineError, log

if TYPE_CHECKING:
    from boxwright_client import Client

_FILE_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".pt", ".pth")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A served model's name, or a model's file, which needs no server.",
        show_default=False,
    ),
]


class ResolvedModel(NamedTuple):
    """It can be pickled, so worker processes can `connect` too."""

    name: str
    connection: Connection
    shared_memory: bool

    def connect(self) -> "Client":
        return self.connection.connect(self.shared_memory)


@contextmanager
def resolved_model(
    model: str, connection: Connection, shared_memory: bool = False
) -> Iterator[ResolvedModel]:
    """A file is served for as long as the block lasts."""
    if _is_source(model, connection.url):
        with _served_source(model, connection.url) as (private_url, name):
            yield ResolvedModel(name, Connection(private_url, connection.timeout), shared_memory=False)
    else:
        yield ResolvedModel(model, connection, shared_memory)


def _is_source(model: str, url: str) -> bool:
    """A bare word is a name even if a folder has it too, as often happens. A name never has a slash."""
    if "/" in model or model in (".", ".."):
        return True
    # A served model may be called yolo.onnx, but a mistyped file is likelier unless a server is named.
    return model.lower().endswith(_FILE_SUFFIXES) and (Path(model).is_file() or url == USUAL_URL)


@contextmanager
def _served_source(source: str, url: str) -> Iterator[tuple[str, str]]:
    """Gives the private server's address and the model's name."""
    from boxwright_tools.private.server import served_privately

    if url != USUAL_URL:
        log.print(f"{source} is not a served model's name, so it runs on this machine.")
    with ExitStack() as stack:
        try:
            address = stack.enter_context(served_privately(source))
        except BoxwrightError as error:
            if " --" not in str(error):
                raise
            lines = error.args if isinstance(error, MultilineError) else [str(error)]
            advice = "Give such options to `boxwright build`, and then run `boxwright serve`."
            raise MultilineError(*lines, advice) from error
        yield address
