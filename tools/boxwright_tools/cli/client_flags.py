"""The flags with which commands reach a server and set a request's parameters. Light enough for `--help`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from boxwright_client.contract import PARAMETER_RULES, parse_parameters
from boxwright_client.errors import InvalidInputError
from boxwright_client.transport import Tls
from boxwright_tools.console import UsageError, printable

if TYPE_CHECKING:
    from boxwright_client.client import Client

_PANEL = "Connection"
# A request parameter's flag is its name with hyphens, and shows its type, unless it is listed here.
_FLAG_NAMES = {"score_threshold": "score", "iou_threshold": "iou", "tile_size": "tile"}
_METAVARS = {"classes": "LABEL[=SCORE],...", "tile_size": "PIXELS"}

_Command = Callable[..., None]


def url_option(help: str) -> object:
    return typer.Option(help=help, envvar="BOXWRIGHT_URL", rich_help_panel=_PANEL)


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


def with_parameter_flags(**wording: dict[str, str]) -> Callable[[_Command], _Command]:
    """Gives a command a flag for each request parameter, and passes them to it as `parameters`.

    `wording` has a command's own `help` or `show_default` for some of them.
    """

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in PARAMETER_RULES}
            given |= {name: ",".join(value) for name, value in given.items() if isinstance(value, list)}
            with as_bad_parameter(InvalidInputError):
                parameters = parse_parameters(given)
            command(**arguments, parameters=parameters)

        signature = inspect.signature(command)
        declared, at = list(signature.parameters.values()), list(signature.parameters).index("parameters")
        declared[at : at + 1] = [_flag(name, wording.get(name, {})) for name in PARAMETER_RULES]
        vars(with_flags)["__signature__"] = signature.replace(parameters=declared)  # which Typer reads
        return with_flags

    return decorate


def _flag(name: str, wording: dict[str, str]) -> inspect.Parameter:
    """Its value is None unless it is given."""
    rule = PARAMETER_RULES[name]
    settings: dict[str, Any] = {
        "help": rule.description + (" Repeatable." if rule.parse_list else ""),
        "show_default": rule.usual_value is not None and str(rule.usual_value),
        "metavar": _METAVARS.get(name),
        **wording,
    }
    if rule.limits:
        allowed = rule.limits if rule.default is None else (*rule.limits, rule.default)
        settings |= {"min": min(allowed), "max": max(allowed)}
    option = typer.Option("--" + _FLAG_NAMES.get(name, name.replace("_", "-")), **settings)
    kind: Any = list[str] if rule.parse_list else rule.kind
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def tls_of(files: TlsFiles) -> Tls | None:
    with as_bad_parameter(InvalidInputError):
        return Tls(*files) if any(files) else None


def connect(url: str, timeout_s: float, tls_files: TlsFiles, shared_memory: bool = False) -> "Client":
    from boxwright_client import Client

    with as_bad_parameter(InvalidInputError):
        return Client(url, timeout_s=timeout_s, tls=tls_of(tls_files), shared_memory=shared_memory)
