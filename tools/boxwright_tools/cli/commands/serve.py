import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli.common_flags import DEFAULT_REPO, Port, Repo
from boxwright_tools.console import log, out, printable


def _pem(help: str) -> object:
    return typer.Option(exists=True, dir_okay=False, help=help, rich_help_panel="Security")


def _say(line: str) -> None:
    """Logs a line with no buffer, so that a full disk or a closed pipe loses only that line."""
    with suppress(OSError):
        os.write(2, f"{printable(line)}\n".encode(errors="backslashreplace"))


def command(
    repo: Repo = DEFAULT_REPO,
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for every one.")] = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
    print_command: Annotated[
        bool, typer.Option("--print-command", help="Print a plain tritonserver command, and start nothing.")
    ] = False,
    tls_cert: Annotated[Path | None, _pem("Serve gRPC over TLS, and keep HTTP to this machine.")] = None,
    tls_key: Annotated[Path | None, _pem("The certificate's private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, _pem("Admit only clients whose certificate this CA signed.")
    ] = None,
    allow_shared_memory: Annotated[
        bool,
        typer.Option(
            "--allow-shared-memory", help="Let clients register shared memory.", rich_help_panel="Security"
        ),
    ] = False,
    hang_timeout: Annotated[
        float, typer.Option(min=1, help="Give up on a load that does no work for this many seconds.")
    ] = 120,
    drain_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds that requests get to finish at SIGTERM or Ctrl-C.")
    ] = 25,
    triton_arg: Annotated[
        list[str] | None, typer.Option(help="Pass an option to tritonserver, as in --triton-arg=--id=a.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's whole log.")] = False,
    max_http_bytes: Annotated[
        int | None,
        typer.Option(
            min=1 << 20,
            max=(1 << 31) - 1,
            help="Refuse a larger HTTP body. By default it follows the models' limits.",
            rich_help_panel="Security",
        ),
    ] = None,
) -> None:
    """Serve a repository on Triton, follow its new versions, and recover from faults."""
    from boxwright_tools.server.arguments import plain_command
    from boxwright_tools.server.diagnostics import serving_warnings
    from boxwright_tools.server.settings import ServerSettings, ServerTls
    from boxwright_tools.server.supervisor import Server

    if (tls_cert or tls_key or tls_client_ca) and not (tls_cert and tls_key):
        raise typer.BadParameter("TLS needs both --tls-cert and --tls-key")
    settings = ServerSettings(
        repo=repo,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        metrics_port=metrics_port,
        tls=ServerTls(tls_cert, tls_key, tls_client_ca) if tls_cert and tls_key else None,
        allow_shared_memory=allow_shared_memory,
        verbose=verbose,
        hang_timeout_s=hang_timeout,
        drain_timeout_s=drain_timeout,
        triton_args=tuple(triton_arg or ()),
        max_http_bytes=max_http_bytes,
    )
    say = log.print if print_command else _say
    for warning in serving_warnings(settings, supervised=not print_command):
        say(f"warning: {warning}")
    if print_command:
        out.print(plain_command(settings))
        return
    server = Server(settings, say)
    server.stop_on_signals()
    server.run()
