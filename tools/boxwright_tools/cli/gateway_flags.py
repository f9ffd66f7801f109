"""The flags that say who may reach the gateway, for `web` and `watch`. Light enough for `--help`."""

from typing import Annotated

import typer

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cli.client_flags import as_bad_parameter
from boxwright_tools.web import settings

Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")]
AllowOrigin = Annotated[
    list[str] | None,
    typer.Option(metavar="ORIGIN", help="A site whose pages may call the gateway, or *. Repeatable."),
]
AllowHost = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="A name to answer to, besides localhost and IP addresses, or *. Repeatable."
    ),
]


def access_settings(
    host: str, hosts: list[str] | None, origins: list[str] | None
) -> settings.GatewaySettings:
    key = settings.api_key_from_environment()
    names = [*(hosts or ()), *([host] if host and ":" not in host else [])]
    with as_bad_parameter(InvalidInputError):
        return settings.GatewaySettings(
            key, tuple(map(settings.checked_host, names)), tuple(map(settings.checked_origin, origins or ()))
        )
