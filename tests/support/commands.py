"""Checks a `boxwright` command line against the real subcommands, without running it."""

import functools

import typer

from boxwright_tools.cli import make_app


@functools.cache
def subcommands():
    return typer.main.get_command(make_app()).commands


def parse_command(arguments):
    """The subcommand's parameters by name. An unknown subcommand or flag raises; files need not exist."""
    name, *rest = arguments
    command = subcommands()[name]
    context = command.context_class(command)
    given, extra, _ = command.make_parser(context).parse_args(rest)
    assert not extra, f"boxwright {name} takes no {extra}"
    return {option.name: given.get(option.name) or option.default for option in command.params}
