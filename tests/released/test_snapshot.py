"""What the manual has shown is still there. `test_served_names.py` checks the names that need a server."""

import importlib
import inspect
import pathlib
import re
from importlib.metadata import metadata

import pytest

from tests.released.interface import SNAPSHOT, command_breaks, name_breaks, signature_breaks
from tests.support.commands import subcommands
from tests.support.programs import CHECKOUT


@pytest.mark.parametrize("name", SNAPSHOT["commands"])
def test_a_command_takes_what_it_took(name):
    assert list(command_breaks(subcommands()[name], SNAPSHOT["commands"][name])) == []


@pytest.mark.parametrize("path", SNAPSHOT["python"])
def test_a_module_offers_what_it_offered(path):
    assert list(name_breaks(importlib.import_module(path), SNAPSHOT["python"][path])) == []


def test_the_extras_keep_their_names():
    assert set(SNAPSHOT["extras"]) <= set(metadata("boxwright").get_all("Provides-Extra"))


@pytest.mark.parametrize("folder", SNAPSHOT["variables"])
def test_environment_variables_keep_their_names(folder):
    files = [path for pattern in ("*.py", "compose.yaml") for path in (CHECKOUT / folder).rglob(pattern)]
    text = "".join(path.read_text("utf-8") for path in files)
    assert set(SNAPSHOT["variables"][folder]) <= set(re.findall(r'(?:"|\${)([A-Z_0-9]+)[":]', text))


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda a, b=0, *, c=0: None, False),
        (lambda a=0, b=0, new=0, *, newer=0, c=0: None, False),
        (lambda a, b=0, c=0: None, False),
        (lambda a, *, c=0: None, True),
        (lambda a, b=0: None, True),
        (lambda a, renamed=0, *, c=0: None, True),
        (lambda b=0, a=0, *, c=0: None, True),
        (lambda a, new=0, b=0, *, c=0: None, True),
        (lambda a, *, b=0, c=0: None, True),
        (lambda a, b, *, c=0: None, True),
        (lambda a, b=0, *, c=0, new: None, True),
    ],
)
def test_a_function_may_gain_only_what_old_callers_do_not_notice(function, breaks):
    parameters = inspect.signature(function).parameters.values()
    assert any(signature_breaks(parameters, "a, b=, *, c=")) == breaks


@pytest.mark.parametrize("entry", ["Other", "Path.other", "Path.other()", "Path.with_name(other)"])
def test_a_lost_name_is_noticed(entry):
    assert any(name_breaks(pathlib, [entry]))


@pytest.mark.parametrize(
    ("released", "breaks"),
    [
        ("SOURCE! --family=detr", False),
        ("SOURCE! --gone=", True),
        ("SOURCE! --size", True),
        ("SOURCE! --size=...", True),
        ("SOURCE! --family=gone", True),
        ("SOURCE", True),
        ("NAME! SOURCE!", True),
    ],
)
def test_a_command_may_gain_only_what_old_scripts_do_not_notice(released, breaks):
    assert any(command_breaks(subcommands()["inspect"], released)) == breaks
