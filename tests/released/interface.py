"""Reads `snapshot.yaml`, and says how a command or a function has stopped accepting what is listed there."""

import ast
import inspect
import re
from enum import Enum
from inspect import Parameter
from operator import attrgetter
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

SNAPSHOT = yaml.safe_load(Path(__file__).with_name("snapshot.yaml").read_text())

_WORD = re.compile(r"(?P<names>[^=.!]+)(?P<value>=(?P<choices>[^.!]*))?(?P<many>\.\.\.)?(?P<required>!)?")


def choices_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [member.value for member in annotation]
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_of(inner)]


def command_breaks(command, released):
    declared = inspect.signature(command.callback, eval_str=True).parameters
    arguments = (param for param in command.params if param.param_type_name == "argument")
    needed = {param.name for param in command.params if param.required}
    for word in map(_WORD.fullmatch, released.split()):
        if word["names"].startswith("-"):
            names = set(word["names"].split("/"))
            param = next((p for p in command.params if names <= {*p.opts, *p.secondary_opts}), None)
        else:
            param = next(arguments, None)
        if param is None:
            yield f"{word['names']} is gone"
            continue
        if word["required"]:
            needed.discard(param.name)
        if param.param_type_name == "option" and param.is_flag == bool(word["value"]):
            yield f"{word['names']} has changed in whether it takes a value"
        if word["many"] and not (param.multiple or param.nargs == -1):
            yield f"{word['names']} can no longer be repeated"
        choices = choices_of(declared[param.name].annotation)
        if word["choices"] and (lost := set(word["choices"].split("|")) - set(choices)):
            yield f"{word['names']} no longer takes {sorted(lost)}"
    yield from (f"{name} is now required" for name in sorted(needed))


def signature_breaks(parameters, released):
    """`released` is as in the snapshot, without its brackets."""
    then = ast.parse(f"def _({released.replace('=', '=0')}): ...").body[0].args
    now = {parameter.name: parameter for parameter in parameters}
    positional = [argument.arg for argument in then.args]
    keywords = [argument.arg for argument in then.kwonlyargs]
    optional = set(positional[len(positional) - len(then.defaults) :])
    optional.update(name for name, default in zip(keywords, then.kw_defaults, strict=True) if default)
    required = {*positional, *keywords} - optional

    in_order = [name for name, parameter in now.items() if parameter.kind == Parameter.POSITIONAL_OR_KEYWORD]
    if in_order[: len(positional)] != positional:
        yield f"the positional parameters are now {in_order}"
    yield from (f"{name} is gone" for name in keywords if name not in now)
    variadic = {Parameter.VAR_POSITIONAL: then.vararg, Parameter.VAR_KEYWORD: then.kwarg}
    kinds = {parameter.kind for parameter in now.values()}
    yield from (f"{old.arg} is gone" for kind, old in variadic.items() if old and kind not in kinds)
    for name, parameter in now.items():
        if parameter.default is Parameter.empty and parameter.kind not in variadic and name not in required:
            yield f"{name} is now required"


def name_breaks(owner, entries):
    """`owner` is a module, or an object that a call returned."""
    for entry in entries:
        path, bracket, released = entry.removesuffix(")").partition("(")
        try:
            found = attrgetter(path)(owner)
        except AttributeError:
            yield f"{path} is gone"
            continue
        if bracket:
            parameters = [p for p in inspect.signature(found).parameters.values() if p.name != "self"]
            yield from (f"{path}: {problem}" for problem in signature_breaks(parameters, released))
