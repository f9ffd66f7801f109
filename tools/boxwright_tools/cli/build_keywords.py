"""`build`'s flags as Python keywords. They go through its own parser, so the two cannot come to differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import typer

from boxwright_client.errors import InvalidInputError
from boxwright_tools.cli.commands.build import BuildRequest, read_request

# They choose where a model goes, or make one that takes no pictures.
_LEFT_OUT = ("--repo", "--native", "--tensors")
_SEPARATORS = {"--size": "x", "--keypoints": "x", "--value-range": ":"}
_LABEL_FILES = ("--labels", "--then-labels")


def request_from_keywords(source: str, keywords: Mapping[str, object]) -> BuildRequest:
    app = typer.Typer(add_completion=False)
    app.command()(read_request)
    command = typer.main.get_command(app)
    options = {
        flag[2:].replace("-", "_"): option
        for option in command.params
        if (flag := option.opts[0]).startswith("--") and flag not in _LEFT_OUT
    }
    if unknown := keywords.keys() - options.keys():
        known = ", ".join(options)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; a build's options are {known}")
    words = [word for name, value in keywords.items() for word in _words(options[name], value)]
    try:
        with command.make_context("build", [*words, "--", source]) as context:
            request: BuildRequest = command.invoke(context)
    except typer.BadParameter as error:
        raise InvalidInputError(error.format_message()) from error
    return request


def _words(option: Any, value: object) -> Iterator[str]:
    flag = option.opts[0]
    if value is None:
        return
    if option.is_flag:
        yield from [flag] if value else option.secondary_opts
    elif isinstance(value, Mapping):
        yield from (f"{flag}={key}={each}" for key, each in value.items())
    elif not isinstance(value, list | tuple):
        yield f"{flag}={value}"
    elif flag in _LABEL_FILES:
        raise InvalidInputError(f"{option.name} takes a file: write the names into one, a line for each")
    elif option.multiple:
        yield from (f"{flag}={each}" for each in value)
    else:
        yield f"{flag}={_SEPARATORS.get(flag, ',').join(map(str, value))}"
