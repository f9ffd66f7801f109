from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cli import client_flags, gateway_flags
from boxwright_tools.cli.common_flags import Port
from boxwright_tools.cli.model_argument import resolved_model
from boxwright_tools.web import settings


@client_flags.with_connection_flags
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="[MODEL]",
            help="A model's file, which needs no server, or the served model that the page starts with.",
            show_default=False,
        ),
    ] = "",
    host: gateway_flags.Host = settings.DEFAULT_HOST,
    port: Port = settings.DEFAULT_PORT,
    allow_origin: gateway_flags.AllowOrigin = None,
    allow_host: gateway_flags.AllowHost = None,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="A larger upload gets 413.")
    ] = settings.DEFAULT_MAX_BODY_BYTES,
    font: Annotated[
        Path | None, typer.Option(help="For drawn answers: a font file that has the labels' script.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, max=settings.MOST_UPLOADS, help="Processes.", show_default="a third of the cores, up to 5"
        ),
    ] = None,
    *,
    connection: client_flags.Connection,
) -> None:
    """Try a server's models, or a model's file, in a browser, and call them with plain uploads.

    curl -F image=@street.jpg localhost:8080/detect/NAME

    If BOXWRIGHT_API_KEY is set, callers must send it as "Authorization: Bearer KEY".
    """
    from boxwright_tools.web import http_server

    access = gateway_flags.access_settings(host, allow_host, allow_origin)
    workers = workers or settings.default_workers()
    chosen = replace(access, max_body_bytes=max_body_bytes, font=font, workers=workers)
    with (
        http_server.listen(host, port) as listener,
        resolved_model(model, connection) as served,
        client_flags.as_bad_parameter(InvalidInputError),
    ):
        connect = partial(
            http_server.connect, served.connection.url, connection.timeout, served.connection.tls
        )
        http_server.serve(listener, connect, chosen, f"?model={quote(served.name)}" if model else "")
