"""The Python clients and the gateway, before a model that holds little waiting work."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxwright_client import AsyncClient, Client, OverloadedError
from tests.clients.scenes import encoded
from tests.support.graphs import blob_picture
from tests.web.gateways import running_gateway

MODEL, CALLERS = "short_queue", 16
# Slow enough to decode that requests pile up.
PICTURE = encoded(blob_picture(1200, 1200, ((300, 300, 900, 900), (255, 0, 0))))


@pytest.fixture(params=["grpc", "http"])
def url(request, shared_server):
    return shared_server.grpc_url if request.param == "grpc" else f"http://{shared_server.http_url}"


def outcomes_of_a_burst(url, **options):
    async def burst():
        async with AsyncClient(url, **options) as client:
            calls = [client.detect(MODEL, PICTURE) for _ in range(CALLERS)]
            return await asyncio.gather(*calls, return_exceptions=True)

    return {type(outcome).__name__ for outcome in asyncio.run(burst())}


def test_a_burst_that_overloads_the_model_is_waited_out(url):
    assert outcomes_of_a_burst(url, retry_overload=False) == {"Detections", OverloadedError.__name__}
    assert outcomes_of_a_burst(url) == {"Detections"}


def test_detect_many_gets_every_answer(url):
    with Client(url) as client:
        assert [found.labels for found in client.detect_many(MODEL, [PICTURE] * 16)] == [["red"]] * 16


def test_the_gateway_passes_an_overload_on(shared_server):
    with running_gateway(shared_server.grpc_url) as gateway, ThreadPoolExecutor(CALLERS) as callers:
        replies = list(callers.map(lambda _: gateway.post(f"detect/{MODEL}", PICTURE), range(CALLERS)))
    assert {(each.status, each.headers.get("Retry-After")) for each in replies} == {(200, None), (503, "1")}
    assert all("overloaded" in each.json()["error"] for each in replies if each.status == 503)
