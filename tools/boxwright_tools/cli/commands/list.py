import json
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli import client_flags
from boxwright_tools.cli.common_flags import DEFAULT_REPO
from boxwright_tools.console import log, markdown_table, out


def command(
    context: typer.Context,
    repo: Annotated[
        Path | None, typer.Option(help=f"List this repository. Default: {DEFAULT_REPO}, if there is no URL.")
    ] = None,
    url: Annotated[str | None, client_flags.url_option("List what this server has loaded.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    timeout: client_flags.Timeout = 10,
    tls_ca: client_flags.TlsCa = None,
    tls_cert: client_flags.TlsCert = None,
    tls_key: client_flags.TlsKey = None,
) -> None:
    """List the models of a repository, or of a running server."""
    from boxwright_client.server_urls import without_login
    from boxwright_tools.server import listing

    source = context.get_parameter_source("url")
    if repo and source and source.name == "COMMANDLINE":
        raise typer.BadParameter("give --repo or --url, not both")
    if url and not repo:
        place = without_login(url)
        rows = listing.server_rows(
            url, client_flags.Connection(url, timeout, tls_ca, tls_cert, tls_key).tls, timeout
        )
    else:
        place, rows = str(repo or DEFAULT_REPO), listing.repository_rows(repo or DEFAULT_REPO)
    if as_json:
        out.print(json.dumps(rows))
    elif rows:
        out.print(markdown_table([listing.cells(row) for row in rows]))
    else:
        log.print(f"{place} has no model")
    for row in rows:
        if "error" in row:
            log.print(f"warning: {row['error']}")
