"""Calls that are made at the same time share requests, and each still has its own outcome."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import pytest

from boxwright_client import (
    AsyncClient,
    Client,
    InvalidInputError,
    RequestTimeoutError,
    frame_memory,
    shared_requests,
)
from tests.clients.relay import relay
from tests.clients.scenes import encoded, numbered_box, numbered_file, numbered_frame
from tests.clients.test_waiting import Stall
from tests.support.waiting import wait_until

MAX_BATCH = 8


@pytest.fixture
def only_full_requests(monkeypatch):
    """So that which calls share one does not depend on the machine's speed."""
    monkeypatch.setattr(shared_requests, "_REQUESTS_AT_ONCE", 0)
    monkeypatch.setattr(shared_requests, "_LONGEST_WAIT_S", 60)


@contextmanager
def counted(server):
    requests = []
    with relay(server, requests.append) as address:
        yield f"http://{address}", requests


def from_threads(url, calls, **options):
    with Client(url, **options) as client, ThreadPoolExecutor(len(calls)) as threads:
        client.describe("blobs")
        futures = [threads.submit(client.detect, "blobs", picture, **more) for picture, more in calls]
        return [future.exception() or future.result() for future in futures]


def from_tasks(url, calls, **options):
    async def gather():
        async with AsyncClient(url, **options) as client:
            await client.describe("blobs")
            tasks = [client.detect("blobs", picture, **more) for picture, more in calls]
            return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(gather())


both_clients = pytest.mark.parametrize("at_once", [from_threads, from_tasks])


@both_clients
def test_only_calls_of_one_kind_share_a_request(server, at_once, only_full_requests, tmp_path):
    calls = []
    for number in range(MAX_BATCH):
        (path := tmp_path / f"{number}.png").write_bytes(numbered_file(number))
        pictures = path, numbered_frame(number), encoded(numbered_frame(number), "BMP")
        calls += [(each, {}) for each in pictures] + [(numbered_file(number), {"classes": "blue"})]
    with counted(server) as (url, requests):
        boxes = [found.boxes.tolist() for found in at_once(url, calls)]
    assert boxes == [each for n in range(MAX_BATCH) for each in [[numbered_box(n)]] * 3 + [[]]]
    assert len(requests) == 4


@both_clients
def test_a_bad_picture_fails_alone(url, at_once, only_full_requests):
    bad = {0: numbered_file(0)[:20], 5: numbered_file(5)[:90]}
    outcomes = at_once(url, [(bad.get(n, numbered_file(n)), {}) for n in range(MAX_BATCH)])
    assert all(isinstance(outcomes[n], InvalidInputError) for n in bad)
    assert outcomes[0] is not outcomes[5]
    assert all(outcomes[n].boxes.tolist() == [numbered_box(n)] for n in range(MAX_BATCH) if n not in bad)


@both_clients
def test_each_call_gets_its_own_timeout_error(server, at_once, only_full_requests):
    with relay(server, Stall()) as address:
        errors = at_once(f"http://{address}", [(numbered_file(0), {})] * MAX_BATCH, timeout_s=1)
    assert set(map(type, errors)) == {RequestTimeoutError} and len(set(errors)) == MAX_BATCH


@both_clients
def test_a_lone_call_waits_for_nothing_and_the_end_of_a_request_starts_the_next(url, at_once, monkeypatch):
    monkeypatch.setattr(shared_requests, "_REQUESTS_AT_ONCE", 1)
    monkeypatch.setattr(shared_requests, "_LONGEST_WAIT_S", 600)
    for count in (1, 3, 21):
        outcomes = at_once(url, [(numbered_file(n), {}) for n in range(count)])
        assert [found.boxes.tolist() for found in outcomes] == [[numbered_box(n)] for n in range(count)]


def test_slow_requests_do_not_hold_back_later_calls(server):
    arrived, may_go = SimpleQueue(), threading.Event()

    def hold(request):
        arrived.put(request)
        may_go.wait(60)

    with relay(server, hold) as address, Client(f"http://{address}") as client, ThreadPoolExecutor(6) as pool:
        calls = []
        for number in range(6):
            calls.append(pool.submit(client.detect, "blobs", numbered_file(number)))
            arrived.get(timeout=30)
        may_go.set()
        assert [call.result().boxes.tolist() for call in calls] == [[numbered_box(n)] for n in range(6)]


@pytest.mark.parametrize("cancelled", [MAX_BATCH - 1, MAX_BATCH])
def test_a_request_is_cancelled_only_with_its_last_task(server, only_full_requests, cancelled):
    stall, arrived, may_go = Stall(), threading.Event(), threading.Event()

    def hold(request):
        arrived.set()
        stall(request) if cancelled == MAX_BATCH else may_go.wait(60)

    async def cancel_some(url):
        async with AsyncClient(url) as client:
            await client.describe("blobs")
            tasks = [asyncio.create_task(client.detect("blobs", numbered_file(n))) for n in range(MAX_BATCH)]
            assert await asyncio.to_thread(arrived.wait, 30)
            for task in tasks[:cancelled]:
                task.cancel()
            await asyncio.wait(tasks[:cancelled])
            may_go.set()
            if cancelled == MAX_BATCH:
                assert await asyncio.to_thread(stall.hung_up.wait, 20)
            return [(await task).boxes.tolist() for task in tasks[cancelled:]]

    with relay(server, hold) as address:
        boxes = asyncio.run(cancel_some(f"http://{address}"))
    assert boxes == [[numbered_box(n)] for n in range(cancelled, MAX_BATCH)]


def test_an_interrupted_thread_does_not_take_the_others_answers_with_it(server, only_full_requests):
    with Client(server.grpc_url) as client, ThreadPoolExecutor(MAX_BATCH) as threads:
        client.describe("blobs")
        transport = client._session.transport

        def interrupt(*_):
            del transport.infer
            raise KeyboardInterrupt

        transport.infer = interrupt
        calls = [threads.submit(client.detect, "blobs", numbered_file(n)) for n in range(MAX_BATCH)]
        wait_until(lambda: all(call.done() for call in calls))
    answered = {n: call.result().boxes.tolist() for n, call in enumerate(calls) if not call.exception()}
    assert len(answered) == MAX_BATCH - 1 and all(boxes == [numbered_box(n)] for n, boxes in answered.items())


@both_clients
@pytest.mark.parametrize("server_can_read", [True, False])
def test_jpegs_that_share_a_request_travel_only_if_they_cannot_be_lent(
    server, url, at_once, only_full_requests, monkeypatch, server_can_read
):
    if not server_can_read:
        monkeypatch.setattr(frame_memory, "memory_name", lambda _: "of-another-release")
    files = [encoded(numbered_frame(number), "JPEG") for number in range(MAX_BATCH)]
    with Client(url) as client:
        wanted = [found.to_dicts() for found in client.detect_many("blobs", files)]
    with counted(server) as (address, requests):
        assert [found.to_dicts() for found in at_once(address, [(file, {}) for file in files])] == wanted
    travelled = [int(request.headers["Content-Length"]) > sum(map(len, files)) for request in requests]
    assert all(wanted) and travelled == ([False] if server_can_read else [False, True])


def test_a_bad_jpeg_that_was_lent_fails_alone(url, only_full_requests):
    good = encoded(numbered_frame(1), "JPEG")
    bad, *others = from_threads(url, [(good[:20], {})] + [(good, {})] * (MAX_BATCH - 1))
    assert isinstance(bad, InvalidInputError) and "memory" not in str(bad)
    assert [len(found) for found in others] == [1] * (MAX_BATCH - 1)


def test_tasks_that_call_together_are_spread_over_the_requests_that_may_go(server, monkeypatch):
    monkeypatch.setattr(shared_requests, "_MOST_ONCE_IT_MAY_GO", 2)
    with counted(server) as (url, requests):
        outcomes = from_tasks(url, [(numbered_file(n), {}) for n in range(6)])
    assert [found.boxes.tolist() for found in outcomes] == [[numbered_box(n)] for n in range(6)]
    assert len(requests) >= 3
