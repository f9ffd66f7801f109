from pathlib import Path
from typing import Annotated

import typer

from boxwright_tools.cli import client_flags, gateway_flags
from boxwright_tools.cli.common_flags import DEFAULT_STATE, Port, State, local_path
from boxwright_tools.web import settings


@client_flags.with_connection_flags
def command(
    file: Annotated[
        Path,
        typer.Argument(parser=local_path, metavar="[FILE]", help="The YAML file. A missing one is started."),
    ] = Path("cameras.yaml"),
    state: State = DEFAULT_STATE,
    host: gateway_flags.Host = settings.DEFAULT_HOST,
    port: Port = settings.DEFAULT_PORT,
    allow_origin: gateway_flags.AllowOrigin = None,
    allow_host: gateway_flags.AllowHost = None,
    *,
    connection: client_flags.Connection,
) -> None:
    """Watch cameras: count, keep a history, send alerts by MQTT and webhooks, and serve a page.

    Callers need BOXWRIGHT_API_KEY. If that is not set, it makes a key, and prints a link that holds it.
    """
    import paho  # noqa: F401 (first, so that a missing extra is reported as `watch`, and not as `web`)

    from boxwright_tools.cameras.command import run_watch
    from boxwright_tools.web.http_server import listen

    access = gateway_flags.access_settings(host, allow_host, allow_origin)
    connection.connect().close()  # checks the flags
    with listen(host, port) as listener:
        run_watch(file, state, listener, access, connection.url, connection.timeout, connection.tls)
