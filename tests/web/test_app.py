import asyncio
import json
import socket
import subprocess
import sys
import threading

import pytest
from fastapi import APIRouter, HTTPException, Request
from opentelemetry import metrics, trace

from boxwright_tools.web.detection import _while_wanted
from tests.web.gateways import photo, running_gateway

KEY = {"X-API-Key": "s3cret"}
FRIEND = "https://app.example"

# Runs the contract's source with two more fields, as if someone had added them, and then asks the gateway.
WITH_NEW_PARAMETERS = """
import inspect, json, typing
from boxwright_client import contract
for clear in typing._cleanups:  # or Python 3.10 reuses the annotations of the first run
    clear()
fields = '''
    margin: Annotated[int, ParameterRule("Pixels to add.", (0, 9))] = 2
    flip: Annotated[bool, ParameterRule("Mirror it.")] = False
    chosen: '''
exec(inspect.getsource(contract).replace("\\n    chosen: ", fields), vars(contract))
from boxwright_tools.web.query import described_parameters, read_query
try:
    read_query(b"margin=10", "")
except contract.InvalidInputError as error:
    read = read_query(b"margin=7&flip=true", "").parameters.to_wire()
    print(json.dumps([read, str(error), described_parameters()]))
"""


def test_a_new_parameter_needs_only_its_declaration():
    printed = subprocess.check_output([sys.executable, "-c", WITH_NEW_PARAMETERS])
    read, refusal, described = json.loads(printed)
    assert read == {"margin": 7, "flip": True}
    assert refusal == "margin must be a whole number from 0 to 9, not 10"
    (margin,) = [each for each in described if each["name"] == "margin"]
    assert margin["description"] == "Pixels to add."
    assert margin["schema"] == {"type": "integer", "default": 2, "minimum": 0, "maximum": 9}


def test_the_description_gives_defaults_and_only_statuses_that_are_sent(gateway):
    detect = gateway.get("openapi.json").json()["paths"]["/detect/{name}"]["post"]
    defaults = {each["name"]: each["schema"].get("default") for each in detect["parameters"]}
    assert defaults.items() >= {"score_threshold": 0.25, "iou_threshold": 0.7, "masks": True}.items()
    assert "400" in detect["responses"]
    assert "422" not in detect["responses"]


@pytest.mark.parametrize("path", ["", "docs", "health", "models", "page/setup.json"])
def test_what_can_be_got_answers_head_too(gateway, path):
    assert gateway.get(path, "HEAD").status == 200


def test_no_page_loads_from_elsewhere(gateway):
    assert b"//" not in gateway.get("docs").data
    assert gateway.get("redoc").status == 404


def test_a_further_router_shares_the_key_the_errors_and_the_description(web_server):
    router = APIRouter()

    @router.delete("/things/{number}")
    async def remove(number: int):
        raise HTTPException(404, f"there is no thing {number}")

    settings = {"api_key": "s3cret", "origins": (FRIEND,)}
    with running_gateway(web_server.grpc_url, routers=[router], **settings) as gateway:
        assert gateway.get("things/1", "DELETE").status == 401
        assert gateway.get("things/1", "DELETE", headers=KEY).json() == {"error": "there is no thing 1"}
        wrong = gateway.get("things/one", "DELETE", headers=KEY)
        assert (wrong.status, wrong.json()["error"].partition(":")[0]) == (400, "number")
        asking = {"Origin": FRIEND, "Access-Control-Request-Method": "DELETE"}
        assert gateway.get("things/1", "OPTIONS", headers=asking).status == 200
        assert gateway.get("openapi.json").json()["paths"]["/things/{number}"]["delete"]["security"]


def test_a_caller_that_hangs_up_cancels_its_work(web_server):
    router, started, cancelled = APIRouter(), threading.Event(), threading.Event()

    async def work():
        started.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    @router.get("/slow")
    async def slow(request: Request):
        return await _while_wanted(request, work())

    with running_gateway(web_server.grpc_url, routers=[router]) as gateway:
        with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
            connection.sendall(b"GET /slow HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert started.wait(20)
            assert not cancelled.is_set()
        assert cancelled.wait(20)


def test_nothing_is_reported_to_the_environments_telemetry(web_server, monkeypatch):
    asked = []

    class Tracers(trace.NoOpTracerProvider):
        def get_tracer(self, *arguments, **options):
            asked.append("tracer")
            return super().get_tracer(*arguments, **options)

    class Meters(metrics.NoOpMeterProvider):
        def get_meter(self, *arguments, **options):
            asked.append("meter")
            return super().get_meter(*arguments, **options)

    monkeypatch.setattr(trace, "get_tracer_provider", Tracers)
    monkeypatch.setattr(metrics, "get_meter_provider", Meters)
    with running_gateway(web_server.grpc_url) as gateway:
        assert gateway.post("detect/masks", photo()).status == 200
    assert asked == []
