"""The flags with which commands reach a server and set a request's parameters. Light enough for `--help`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from boxwright_client.contract import PARAMETER_RULES, parse_parameters
from boxwright_client.errors import InvalidInputError
from boxwright_client.transport import Tls
from boxwright_tools.console import UsageError, printable

if TYPE_CHECKING:
    from boxwright_client.client import Client

USUAL_URL = "localhost:8001"
_PANEL = "Connection"
# A request parameter's flag is its name with hyphens, and shows its type, unless it is listed here.
_FLAG_NAMES = {"score_threshold": "score", "iou_threshold": "iou", "tile_size": "tile"}
_METAVARS = {"classes": "LABEL[=SCORE],...", "tile_size": "PIXELS"}

_Command = Callable[..., None]


def url_option(help: str) -> object:
    return typer.Option(help=help, envvar="BOXWRIGHT_URL", rich_help_panel=_PANEL)


Timeout = Annotated[float, typer.Option(help="Seconds to wait for each answer.", rich_help_panel=_PANEL)]
TlsCa = Annotated[
    Path | None, typer.Option(help="Use TLS, trusting this PEM certificate.", rich_help_panel=_PANEL)
]
TlsCert = Annotated[
    Path | None, typer.Option(help="This client's PEM certificate, for mutual TLS.", rich_help_panel=_PANEL)
]
TlsKey = Annotated[Path | None, typer.Option(help="The key of --tls-cert.", rich_help_panel=_PANEL)]


class Connection(NamedTuple):
    """Its fields are the flags. It can be pickled, so worker processes can `connect` too."""

    url: Annotated[str, url_option("HOST:PORT for gRPC, or a grpcs://, http:// or https:// URL.")] = USUAL_URL
    timeout: Timeout = 60
    tls_ca: TlsCa = None
    tls_cert: TlsCert = None
    tls_key: TlsKey = None

    @property
    def tls(self) -> Tls | None:
        files = self.tls_ca, self.tls_cert, self.tls_key
        with as_bad_parameter(InvalidInputError):
            return Tls(*files) if any(files) else None

    def connect(self, shared_memory: bool = False) -> "Client":
        from boxwright_client import Client

        with as_bad_parameter(InvalidInputError):
            return Client(self.url, timeout_s=self.timeout, tls=self.tls, shared_memory=shared_memory)


@contextmanager
def as_bad_parameter(kind: type[Exception] = UsageError) -> Iterator[None]:
    """So that the command prints its usage, and exits with 2."""
    try:
        yield
    except kind as error:
        flag = error.flag if isinstance(error, UsageError) else None
        raise typer.BadParameter(printable(str(error)), param_hint=flag) from error


def with_connection_flags(command: _Command) -> _Command:
    """Gives a command the flags of `Connection`, and passes them to it as `connection`."""
    fields = inspect.signature(Connection).parameters.values()
    flags = [field.replace(kind=inspect.Parameter.KEYWORD_ONLY) for field in fields]
    return _with_flags(command, "connection", flags, lambda given: Connection(**given))


def with_parameter_flags(**wording: dict[str, str]) -> Callable[[_Command], _Command]:
    """Gives a command a flag for each request parameter, and passes them to it as `parameters`.

    `wording` has a command's own `help` or `show_default` for some of them.
    """

    def parsed(given: dict[str, Any]) -> object:
        given |= {name: ",".join(value) for name, value in given.items() if isinstance(value, list)}
        with as_bad_parameter(InvalidInputError):
            return parse_parameters(given)

    flags = [_flag(name, wording.get(name, {})) for name in PARAMETER_RULES]
    return lambda command: _with_flags(command, "parameters", flags, parsed)


def _with_flags(
    command: _Command, name: str, flags: list[inspect.Parameter], combine: Callable[[dict[str, Any]], object]
) -> _Command:
    """The flags take the place of the parameter `name`, which gets what `combine` makes of their values."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        combined = combine({flag.name: arguments.pop(flag.name) for flag in flags})
        command(**arguments, **{name: combined})

    signature = inspect.signature(command)
    declared, at = list(signature.parameters.values()), list(signature.parameters).index(name)
    declared[at : at + 1] = flags
    vars(with_flags)["__signature__"] = signature.replace(parameters=declared)  # which Typer reads
    return with_flags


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
