"""One declaration of a request's parameters serves the clients' keywords, the wire and the flags."""

import pytest
import typer

from boxwright_client import Client
from boxwright_client.contract import PARAMETER_RULES, ParameterKeywords, Parameters, parse_parameters
from boxwright_tools.cli.app import make_app


def test_type_checkers_know_every_parameter():
    assert list(ParameterKeywords.__annotations__) == list(PARAMETER_RULES)


@pytest.mark.parametrize("name", ["score_treshold", "timeout", "chosen", "class_scores"])
def test_a_keyword_that_is_no_parameter_is_refused_with_those_that_are(server, name):
    with Client(server.grpc_url) as client, pytest.raises(TypeError, match=f"'{name}'.* score_threshold, "):
        client.detect("blobs", b"", **{name: 1})


@pytest.mark.parametrize(
    ("given", "most"),
    [({}, 1000), ({"tile_size": 64}, 10_000), ({"tile_size": 64, "max_detections": 1000}, 1000)],
)
def test_the_wire_carries_what_was_chosen_and_no_default(given, most):
    parameters = parse_parameters(given)
    assert (parameters.max_detections, parameters.to_wire()) == (most, given)


def test_a_value_that_is_set_in_code_reaches_the_server():
    changed = parse_parameters({"iou_threshold": 0.7})._replace(score_threshold=0.1)
    assert changed.to_wire() == {"score_threshold": 0.1, "iou_threshold": 0.7}
    assert parse_parameters(Parameters(tile_size=64).to_wire()).max_detections == Parameters().max_detections


def test_other_defaults_replace_only_what_was_not_chosen():
    given = parse_parameters({"score_threshold": 0.25, "tile_size": 64})
    parameters = given.with_defaults(score_threshold=0.001, max_detections=1000)
    assert parameters.to_wire() == {"score_threshold": 0.25, "max_detections": 1000, "tile_size": 64}


@pytest.mark.parametrize("command", ["detect", "eval"])
def test_a_command_has_a_flag_for_every_parameter(command):
    flags = {each.name: each.opts for each in typer.main.get_command(make_app()).commands[command].params}
    assert flags.keys() >= PARAMETER_RULES.keys()
    assert (flags["score_threshold"], flags["max_detections"]) == (["--score"], ["--max-detections"])
